"""Budgets and sizes in, a place for every group out. Pure: no I/O and no tensors."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import PAGES, Budget
from lowvram_init.planning.layouts import Layout, Mode, by_component, find_layouts
from lowvram_init.planning.request import Phase, PhaseBytes, Request
from lowvram_init.planning.savers import Effect, Saver, choose, reduced
from lowvram_init.planning.turns import GroupSize, find_turns, lay_out
from lowvram_init.system.sizes import MIB

_MOST_SLACK = 256 * MIB
_RESERVE_STEP = 16 * MIB
_USUAL_STEPS = 20
_NOTHING = PhaseBytes()


class Place(enum.Enum):
    """Where a group's weights are between requests."""

    CARD = "card"
    HOST = "host"
    FILE = "file"  # mapped, as far as the stored bytes are the final ones; the rest on the host


@dataclass(frozen=True)
class Plan:
    """A place for every group, and what each phase of a request takes of the budgets."""

    mode: Mode
    budget: Budget
    places: Mapping[GroupSize, Place]
    request: Request | None = None
    savers: tuple[Saver, ...] = ()
    activations: PhaseBytes = _NOTHING  # estimates
    weights: PhaseBytes = _NOTHING  # on the card, those in transit included
    restored: frozenset[GroupSize] = frozenset()  # offloaded groups that are on the card for their component's turn
    spill: int = 0  # what the savers move off the card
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
    def resident_bytes(self) -> int:
        """On the card between requests."""
        return self.bytes_in(Place.CARD)

    @property
    def activation_bytes(self) -> int:
        return max(self.activations)

    @property
    def device_bytes(self) -> int:
        return max(self.weights)

    @property
    def tightest(self) -> Phase:
        return max(Phase, key=lambda phase: self.weights[phase] + self.activations[phase])

    @property
    def host_bytes(self) -> int:
        return self.bytes_in(Place.HOST) + self.spill - self.disk_bytes

    @property
    def disk_bytes(self) -> int:
        """The part of the spill that the host has no room for."""
        return self.spill and min(self.spill, max(0, self.bytes_in(Place.HOST) + self.spill - self.budget.host))

    @property
    def overflow_bytes(self) -> int:
        """What is read from disk in each request, only because the host is short."""
        mapped = (item for item, place in self.places.items() if place is Place.FILE and not item.best_mapped)
        return self.disk_bytes + sum(item.mappable for item in mapped if item.kind is not Kind.TABLE)

    @property
    def step_bytes(self) -> int:
        """The weights that cross the bus in each denoising step. Of the main DiTs, only one runs in a step."""
        if self.budget.card is None:
            return 0
        streamed = [item for item in self._offloaded() if item.role is Role.DIT and item not in self.restored]
        beside = sum(item.nbytes for item in streamed if item.runs_beside)
        return beside + max(by_component(item for item in streamed if not item.runs_beside))

    @property
    def once_bytes(self) -> int:
        """And those that cross it once in a request."""
        if self.budget.card is None:
            return 0
        once = (item for item in self._offloaded() if item.role is not Role.DIT or item in self.restored)
        return sum(item.nbytes for item in once if item.kind is not Kind.TABLE)

    @property
    def effect(self) -> Effect:
        return max((saver.effect for saver in self.savers), default=Effect.NONE)

    @property
    def fits_card(self) -> bool:
        return self.budget.card is None or self.least_card <= self.budget.card

    @property
    def fits_host(self) -> bool:
        return self.bytes_in(Place.HOST) <= self.budget.host

    @property
    def fits(self) -> bool:
        return self.fits_card and self.fits_host

    @property
    def shortfall(self) -> tuple[bool, bool, int]:
        """Lower is better: whether it fails to fit, and then how small a request it serves."""
        request = self.request if self.fits else None
        return not self.fits, not self.fits_card, -(request.width * request.height * request.frames if request else 0)

    def _offloaded(self) -> list[GroupSize]:
        return [item for item, place in self.places.items() if place is not Place.CARD]


def _with_slack(need: int) -> int:
    """Allocators round up, and libraries keep workspaces."""
    return need + min(need // 50, _MOST_SLACK)


def _without_slack(card: int) -> int:
    return max(card * 50 // 51, card - _MOST_SLACK)


def usable(card: int) -> int:
    """How much of a budget to fill where there is a choice."""
    return min(_without_slack(card), card - PAGES)


def make_plan(
    items: Sequence[GroupSize],
    budget: Budget,
    mode: Mode = Mode.FIT,
    estimator: ActivationEstimator | None = None,
    requests: Sequence[Request] = (),
    savers: Sequence[Saver] = (),
) -> Plan:
    """For the first of `requests` that fits, by default the usual ones. With no `estimator`, for weights alone."""
    on_host = Plan(mode, budget, dict.fromkeys(items, Place.HOST))
    if budget.card is None:
        return _with_files_mapped(on_host)
    orders = find_layouts(items, mode)

    def along(layouts: Sequence[Layout], spare: int) -> Plan:
        plan, leanest = dataclasses.replace(on_host, budget=budget.widened(spare)), _leanest(layouts).weights
        if estimator is None:
            return _placed(dataclasses.replace(plan, least_card=max(leanest)), layouts)
        return _placed(_with_request(plan, leanest, estimator, requests or estimator.usual_requests(), savers), layouts)

    def taking(spare: int) -> Plan:
        return min((along(layouts, spare) for layouts in orders), key=_cost)

    widest = taking(budget.spare)
    if budget.gaps and not widest.fits_host:  # weights may fit into them after all
        return make_plan(items, dataclasses.replace(budget, gaps=0), mode, estimator, requests, savers)
    # The reserve shrinks, by as little as will do, before a load is refused or planned for a smaller request.
    for spare in range(0, budget.spare if widest.fits else 0, _RESERVE_STEP):
        plan = taking(spare)
        if plan.fits and plan.request == widest.request and plan.least_card + PAGES <= budget.card + spare:
            return plan
    return widest


def _cost(plan: Plan) -> tuple[object, ...]:
    if not plan.fits:
        return plan.shortfall, plan.bytes_in(Place.HOST) if plan.fits_card else plan.least_card
    moved = _USUAL_STEPS * (plan.step_bytes + plan.spill) + plan.once_bytes
    return plan.shortfall, plan.effect, -plan.activations.decode, moved  # the third keeps tiles large


def _leanest(layouts: Sequence[Layout]) -> Layout:
    return min(layouts, key=lambda layout: sum(layout.weights))


def _with_request(
    plan: Plan,
    weights: PhaseBytes,
    estimator: ActivationEstimator,
    requests: Sequence[Request],
    savers: Sequence[Saver],
) -> Plan:
    """The first request that fits. Savers come in only where even the leanest `weights` leave too little room."""
    room = PhaseBytes(*(_without_slack(plan.budget.card or 0) - size for size in weights))
    for request in requests:
        activations = estimator.activations(request)
        chosen = choose(savers, activations, request, room)
        needs = reduced(activations, request, chosen).phases
        option = dataclasses.replace(
            plan,
            request=request,
            savers=chosen,
            activations=needs,
            spill=sum(saver.host_bytes(activations) for saver in chosen),
            least_card=_with_slack(_peak(weights, needs)),
            smaller_than_usual=request is not requests[0],
        )
        if option.fits_card:
            break
    return option


def _peak(weights: PhaseBytes, activations: PhaseBytes) -> int:
    return max(weights[phase] + activations[phase] for phase in Phase)


def _placed(plan: Plan, layouts: Sequence[Layout]) -> Plan:
    """What every phase has room for stays on the card. The denoiser's turn gets as much more as fits."""
    most = usable((plan.budget.card or 0) - plan.budget.gaps)
    layout = min(layouts, key=lambda layout: max(most, _peak(layout.weights, plan.activations)))
    places = dict.fromkeys(plan.places, Place.CARD) | dict.fromkeys(layout.offloaded, Place.HOST)
    plan = dataclasses.replace(plan, places=places, weights=layout.weights)
    if plan.mode is not Mode.WHOLE:
        resident, restored = plan.bytes_in(Place.CARD), set()
        weights = PhaseBytes(resident, resident, resident)
        for turn in find_turns(places):
            room = 0 if plan.mode is Mode.LAYERWISE_OFFLOAD else most - resident - plan.activations[turn.phase]
            own = lay_out(turn, layout.offloaded, room)
            restored.update(own.restored)
            weights = weights.changed(turn.phase, max(weights[turn.phase], resident + own.nbytes))
        plan = dataclasses.replace(plan, weights=weights, restored=frozenset(restored), eviction_order=layout.order)
    return _with_files_mapped(plan)


def _with_files_mapped(plan: Plan) -> Plan:
    """Some files are made to be mapped. Others are mapped only as far as the host is too small."""
    places, excess = dict(plan.places), plan.bytes_in(Place.HOST) + plan.spill - plan.budget.host
    for item in sorted(places, key=lambda item: (not item.best_mapped, item.role is Role.DIT)):
        if places[item] is Place.HOST and item.mappable and (item.best_mapped or excess > 0):
            places[item] = Place.FILE
            excess -= item.mappable
    return dataclasses.replace(plan, places=places)
