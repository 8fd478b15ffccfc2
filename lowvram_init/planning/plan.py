"""Budgets and sizes in, a place for every group out. Pure: no I/O and no tensors."""

from __future__ import annotations

import bisect
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lowvram_init.model.groups import Kind
from lowvram_init.model.model import Role
from lowvram_init.planning.activations import ActivationEstimator, Request
from lowvram_init.planning.budget import Budget
from lowvram_init.system.sizes import MIB

_PAGES = 24 * MIB  # the allocator reserves 20 MiB at a time for large tensors, and 2 MiB for small ones
_RESERVE_STEP = 16 * MIB


class Place(enum.Enum):
    CARD = "card"
    HOST = "host"
    FILE = "file"  # mapped, as far as the stored bytes are the final ones; the rest on the host


class Mode(enum.Enum):
    FIT = "fit"  # as much on the card as fits, and the rest streamed
    WHOLE = "whole"  # everything on the device
    CPU_OFFLOAD = "--enable-cpu-offload"
    LAYERWISE_OFFLOAD = "--enable-layerwise-offload"

    @property
    def is_upstream_offload(self) -> bool:
        return self in (Mode.CPU_OFFLOAD, Mode.LAYERWISE_OFFLOAD)


@dataclass(frozen=True, eq=False)
class GroupSize:
    """A group, as the plan sees it."""

    component: str
    role: Role
    kind: Kind
    nbytes: int
    mappable: int = 0
    exported: bool = False
    format: str = ""
    quantized: bool = False


@dataclass
class Plan:
    mode: Mode
    budget: Budget
    places: dict[GroupSize, Place]
    request: Request | None = None
    activation_bytes: int = 0  # an estimate
    tiled: bool = False
    device_bytes: int = 0  # weights at their peak, those in transit included
    least_card: int = 0  # the smallest budget that could serve `request`
    eviction_order: list[GroupSize] = field(
        default_factory=list
    )  # the groups that can leave the card, first to go first
    smaller_than_usual: bool = False

    def bytes_in(self, place: Place, items: Iterable[GroupSize] | None = None) -> int:
        total = 0
        for item in self.places if items is None else items:
            if self.places[item] is Place.FILE:
                total += {Place.FILE: item.mappable, Place.HOST: item.nbytes - item.mappable}.get(place, 0)
            elif self.places[item] is place:
                total += item.nbytes
        return total

    @property
    def host_bytes(self) -> int:
        return self.bytes_in(Place.HOST)

    @property
    def step_bytes(self) -> int:
        """What crosses the bus in each denoising step. Only one DiT runs in a step."""
        if self.mode is Mode.CPU_OFFLOAD or self.budget.card is None:
            return 0
        return max(_by_component(i for i in self.places if i.role is Role.DIT and self.places[i] is not Place.CARD))

    @property
    def fits_card(self) -> bool:
        return self.budget.card is None or self.least_card <= self.budget.card

    @property
    def fits_host(self) -> bool:
        return self.host_bytes <= self.budget.host

    @property
    def fits(self) -> bool:
        return self.fits_card and self.fits_host


def _by_component(items: Iterable[GroupSize]) -> list[int]:
    totals = {"": 0}
    for item in items:
        totals[item.component] = totals.get(item.component, 0) + item.nbytes
    return list(totals.values())


def transit_bytes(items: Iterable[GroupSize]) -> int:
    """Two buffers: one for the group that runs, one for the next."""
    return 2 * max((item.nbytes for item in items if item.kind is not Kind.TABLE), default=0)


def _spread(index: int) -> float:
    """Sorting by this keeps any prefix evenly spread, so that resident blocks hide the copies between them."""
    return int(f"{index:016b}"[::-1], 2) / 2**16


def _eviction_order(items: Sequence[GroupSize]) -> list[GroupSize]:
    """Tables cost nothing on the host, and an encoder runs once a request. A DiT block runs in every step."""
    seen: dict[str, int] = {}
    order = {}
    for item in items:
        if item.kind is not Kind.TRUNK:
            seen[item.component] = seen.get(item.component, -1) + 1
            order[item] = (item.kind is not Kind.TABLE, item.role is Role.DIT, -_spread(seen[item.component]))
    return sorted(order, key=order.__getitem__)


def _layouts(items: Sequence[GroupSize], mode: Mode) -> list[tuple[list[GroupSize], int]]:
    """The ways to place the weights, best first: what is off the card, and the peak of what is on it."""
    total = sum(item.nbytes for item in items)
    if mode is Mode.FIT:
        order = _eviction_order(items)
        choices = [order[:count] for count in range(len(order) + 1)]
        return [(off, total - sum(item.nbytes for item in off) + transit_bytes(off)) for off in choices]
    off, visiting = [], 0
    if mode is Mode.CPU_OFFLOAD:
        off = [item for item in items if item.role in (Role.DIT, Role.ENCODER)]
        encoders = sum(item.nbytes for item in off if item.role is Role.ENCODER)
        visiting = max(encoders, *_by_component(off))
    elif mode is Mode.LAYERWISE_OFFLOAD:
        off = [item for item in items if item.kind is Kind.BLOCK]
        visiting = sum(transit_bytes(item for item in off if item.role is role) for role in (Role.DIT, Role.ENCODER))
    return [(off, total - sum(item.nbytes for item in off) + visiting)]


def _with_slack(need: int) -> int:
    """Allocators round up, and libraries keep workspaces."""
    return need + min(need // 50, 256 * MIB)


def make_plan(
    items: Sequence[GroupSize],
    budget: Budget,
    mode: Mode = Mode.FIT,
    estimator: ActivationEstimator | None = None,
    request: Request | None = None,
    always_tiled: bool = False,
) -> Plan:
    """With no `request`, plan for the largest usual one that fits. With no `estimator`, for weights alone."""

    def taking(spare: int) -> Plan:
        return _plan_within(items, budget.widened(spare), mode, estimator, request, always_tiled)

    def is_enough(spare: int) -> bool:
        plan = taking(spare)
        return plan.fits and plan.request == widest.request and plan.least_card + _PAGES <= (plan.budget.card or 0)

    # The reserve shrinks, by as little as will do, before a load is refused or planned for a smaller request.
    widest = taking(budget.spare)
    steps = range(0, budget.spare, _RESERVE_STEP)
    first = bisect.bisect_left(steps, True, key=is_enough)
    return taking(steps[first]) if first < len(steps) else widest


def _plan_within(
    items: Sequence[GroupSize],
    budget: Budget,
    mode: Mode,
    estimator: ActivationEstimator | None,
    request: Request | None,
    always_tiled: bool,
) -> Plan:
    plan = Plan(mode, budget, dict.fromkeys(items, Place.HOST))
    if budget.card is not None:
        layouts = _layouts(items, mode)
        leanest = min(layouts, key=lambda layout: layout[1])
        if estimator is None:
            plan.least_card, (off, plan.device_bytes) = leanest[1], leanest
        else:
            _choose_request(plan, estimator, request, always_tiled, leanest[1])
            needs = ((layout, layout[1] + plan.activation_bytes) for layout in layouts)
            fitting = (layout for layout, need in needs if max(_with_slack(need), need + _PAGES) <= budget.card)
            off, plan.device_bytes = next(fitting, leanest)
        plan.places = dict.fromkeys(items, Place.CARD) | dict.fromkeys(off, Place.HOST)
        plan.eviction_order = _eviction_order(items) if mode is Mode.FIT else []
    _map_from_files(plan)
    return plan


def _choose_request(
    plan: Plan, estimator: ActivationEstimator, asked: Request | None, always_tiled: bool, weights: int
) -> None:
    """Tiling changes pixels, so it comes in only where even the leanest layout leaves too little room."""
    requests = [asked] if asked else estimator.usual_requests()
    tilings = [True] if always_tiled else [False, True] if estimator.can_tile else [False]
    for request in requests:
        for tiled in tilings:
            plan.request, plan.tiled, plan.activation_bytes = request, tiled, estimator.activation_bytes(request, tiled)
            plan.least_card = _with_slack(weights + plan.activation_bytes)
            plan.smaller_than_usual = request is not requests[0]
            if plan.fits_card:
                return


def _map_from_files(plan: Plan) -> None:
    """An export is made to be mapped. Other files are mapped only as far as the host is too small."""
    if plan.mode is Mode.LAYERWISE_OFFLOAD:  # it copies every block
        return
    excess = plan.host_bytes - plan.budget.host
    for item in sorted(plan.places, key=lambda item: (not item.exported, item.role is Role.DIT)):
        if plan.places[item] is Place.HOST and item.mappable and (item.exported or excess > 0):
            plan.places[item] = Place.FILE
            excess -= item.mappable
