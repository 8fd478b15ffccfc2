"""Budgets and sizes in, a place for every group out. Pure: no I/O and no tensors."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowvram_init.model.groups import Kind
from lowvram_init.model.model import Role
from lowvram_init.planning.activations import ActivationEstimator, Request
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.savers import Saver, ladder
from lowvram_init.system.sizes import MIB

_PAGES = 24 * MIB  # the allocator reserves 20 MiB at a time for large tensors, and 2 MiB for small ones
_RESERVE_STEP = 16 * MIB


class Place(enum.Enum):
    """Where a group's weights are between requests."""

    CARD = "card"
    HOST = "host"
    FILE = "file"  # mapped, as far as the stored bytes are the final ones; the rest on the host


class Mode(enum.Enum):
    """Who places the weights, and how."""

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
    best_mapped: bool = False
    format: str = ""
    quantized: bool = False
    runs_beside: bool = False


@dataclass(frozen=True)
class Plan:
    """A place for every group, and what that takes of each budget."""

    mode: Mode
    budget: Budget
    places: Mapping[GroupSize, Place]
    request: Request | None = None
    activation_bytes: int = 0  # an estimate
    savers: tuple[Saver, ...] = ()
    device_bytes: int = 0  # weights at their peak, those in transit included
    least_card: int = 0  # the smallest budget that could serve `request`
    eviction_order: Sequence[GroupSize] = ()  # the groups that can leave the card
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
        return self.bytes_in(Place.HOST) + sum(saver.host_bytes(self.request) for saver in self.savers if self.request)

    @property
    def step_bytes(self) -> int:
        """What crosses the bus in each denoising step. Of the main DiTs, only one runs in a step."""
        if self.mode is Mode.CPU_OFFLOAD or self.budget.card is None:
            return 0
        streamed = [item for item in self.places if item.role is Role.DIT and self.places[item] is not Place.CARD]
        beside = sum(item.nbytes for item in streamed if item.runs_beside)
        return beside + max(_by_component(item for item in streamed if not item.runs_beside))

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


def transit_bytes(streamed: Iterable[int]) -> int:
    """Two buffers: one for the group that runs, one for the next."""
    return 2 * max(streamed, default=0)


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


class _Layout(NamedTuple):
    order: Sequence[GroupSize]
    offloaded: int  # this many of `order` are off the card
    device_bytes: int


def _layouts(items: Sequence[GroupSize], mode: Mode) -> Iterator[_Layout]:
    """The ways to place the weights, best first."""
    resident = sum(item.nbytes for item in items)
    if mode is Mode.CPU_OFFLOAD:
        off = [item for item in items if item.role in (Role.DIT, Role.ENCODER)]
        encoders = sum(item.nbytes for item in off if item.role is Role.ENCODER)
        yield _Layout(off, len(off), resident - sum(item.nbytes for item in off) + max(encoders, *_by_component(off)))
    elif mode is Mode.LAYERWISE_OFFLOAD:
        off = [item for item in items if item.kind is Kind.BLOCK]
        transit = sum(transit_bytes(item.nbytes for item in off if item.role is role) for role in Role)
        yield _Layout(off, len(off), resident - sum(item.nbytes for item in off) + transit)
    else:
        order, transit = _eviction_order(items) if mode is Mode.FIT else [], 0
        yield _Layout(order, 0, resident)
        for count, item in enumerate(order, 1):
            resident -= item.nbytes
            transit = transit if item.kind is Kind.TABLE else max(transit, transit_bytes([item.nbytes]))
            yield _Layout(order, count, resident + transit)


def _with_slack(need: int) -> int:
    """Allocators round up, and libraries keep workspaces."""
    return need + min(need // 50, 256 * MIB)


def make_plan(
    items: Sequence[GroupSize],
    budget: Budget,
    mode: Mode = Mode.FIT,
    estimator: ActivationEstimator | None = None,
    request: Request | None = None,
    savers: Sequence[Saver] = (),
) -> Plan:
    """With no `request`, plan for the largest usual one that fits. With no `estimator`, for weights alone."""
    on_host = Plan(mode, budget, dict.fromkeys(items, Place.HOST))
    if budget.card is None:
        return _with_files_mapped(on_host)
    layouts = list(_layouts(items, mode))

    def taking(spare: int) -> Plan:
        plan = dataclasses.replace(on_host, budget=budget.widened(spare))
        if estimator is None:
            return _placed(dataclasses.replace(plan, least_card=_leanest(layouts).device_bytes), layouts)
        return _placed(_with_request(plan, layouts, estimator, request, savers), layouts)

    # The reserve shrinks, by as little as will do, before a load is refused or planned for a smaller request.
    widest = taking(budget.spare)
    for spare in range(0, budget.spare, _RESERVE_STEP):
        plan = taking(spare)
        if plan.fits and plan.request == widest.request and plan.least_card + _PAGES <= budget.card + spare:
            return plan
    return widest


def _leanest(layouts: Sequence[_Layout]) -> _Layout:
    return min(layouts, key=lambda layout: layout.device_bytes)


def _with_request(
    plan: Plan,
    layouts: Sequence[_Layout],
    estimator: ActivationEstimator,
    asked: Request | None,
    savers: Sequence[Saver],
) -> Plan:
    """The first request that fits. Savers come in only where even the leanest layout leaves too little room."""
    requests, weights = [asked] if asked else estimator.usual_requests(), _leanest(layouts).device_bytes
    for request in requests:
        for step in ladder(savers, request, plan.budget.host):
            need = estimator.activation_bytes(request, step)
            option = dataclasses.replace(
                plan,
                request=request,
                savers=step,
                activation_bytes=need,
                least_card=_with_slack(weights + need),
                smaller_than_usual=request is not requests[0],
            )
            if option.fits_card:
                return option
    return option


def _placed(plan: Plan, layouts: Sequence[_Layout]) -> Plan:
    """With as much on the card as leaves room for the request."""

    def fits(layout: _Layout) -> bool:
        need = layout.device_bytes + plan.activation_bytes
        return max(_with_slack(need), need + _PAGES) <= (plan.budget.card or 0)

    layout = next(filter(fits, layouts), _leanest(layouts))
    places = dict.fromkeys(plan.places, Place.CARD) | dict.fromkeys(layout.order[: layout.offloaded], Place.HOST)
    order = layout.order if plan.mode is Mode.FIT else ()
    return _with_files_mapped(
        dataclasses.replace(plan, places=places, device_bytes=layout.device_bytes, eviction_order=order)
    )


def _with_files_mapped(plan: Plan) -> Plan:
    """Some files are made to be mapped. Others are mapped only as far as the host is too small."""
    if plan.mode is Mode.LAYERWISE_OFFLOAD:  # it copies every block
        return plan
    places, excess = dict(plan.places), plan.host_bytes - plan.budget.host
    for item in sorted(places, key=lambda item: (not item.best_mapped, item.role is Role.DIT)):
        if places[item] is Place.HOST and item.mappable and (item.best_mapped or excess > 0):
            places[item] = Place.FILE
            excess -= item.mappable
    return dataclasses.replace(plan, places=places)
