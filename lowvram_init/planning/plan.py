"""Budgets and sizes in, a place for every group out. Pure: no I/O and no tensors.

More memory is never worse. The requests, savers and layouts to choose from do not depend on the budgets, which only
rule some of them out, and the best of the rest is taken. So a larger card or host can only add better choices.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import PAGES, Budget
from lowvram_init.planning.layouts import Layout, Mode, find_layouts, leanest
from lowvram_init.planning.phase_layout import ComponentPhase, GroupSize, find_phases, lay_out
from lowvram_init.planning.request import Phase, PhaseBytes, Request
from lowvram_init.planning.savers import Effect, Saver, choose, reduced
from lowvram_init.system.sizes import MIB

_MOST_SLACK = 256 * MIB
_NOTHING = PhaseBytes()


class Place(enum.Enum):
    """Where a group's weights are between requests."""

    CARD = "card"
    HOST = "host"
    FILE = "file"  # mapped, as far as the stored bytes are the final ones; the rest on the host


@dataclass(frozen=True)
class Plan:
    """A place for every group, and what each phase of a request takes of the budgets.

    A group that is off the card comes back in one of two ways. It is `onloaded` for as long as its component runs, or
    it is streamed through two buffers each time that it is called. A plan that does not fit is the one that comes
    nearest, so that a refusal can say what is needed.
    """

    mode: Mode
    budget: Budget
    places: Mapping[GroupSize, Place]
    request: Request | None = None
    savers: tuple[Saver, ...] = ()
    activations: PhaseBytes = _NOTHING  # estimates
    weights: PhaseBytes = _NOTHING  # on the card, those in transit included
    onloaded: frozenset[GroupSize] = frozenset()  # offloaded groups that are on the card while their component runs
    spill: int = 0  # what the savers move off the card
    least_card: int = 0  # the smallest budget that could serve `request`
    offload_order: Sequence[GroupSize] = ()  # the groups that can leave the card
    smaller_than_usual: bool = False
    step_bytes: int = 0  # the weights that cross the bus in each denoising step, in which only one main DiT runs

    def bytes_in(self, place: Place, items: Iterable[GroupSize] | None = None) -> int:
        total = 0
        for item in self.places if items is None else items:
            home = self.places[item]
            mapped = item.mappable if home is Place.FILE else 0
            if place is Place.FILE:
                total += mapped
            elif place is home or (place is Place.HOST and home is Place.FILE):
                total += item.nbytes - mapped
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
        room = max(0, self.budget.host - self.bytes_in(Place.HOST))
        return max(0, self.spill - room)

    @property
    def overflow_bytes(self) -> int:
        """What is read from disk in each request, only because the host is short."""
        mapped = (item for item, place in self.places.items() if place is Place.FILE and not item.best_mapped)
        return self.disk_bytes + sum(item.mappable for item in mapped if item.kind is not Kind.TABLE)

    @property
    def once_bytes(self) -> int:
        """The weights that cross the bus once in a request."""
        if self.budget.card is None:
            return 0
        once = (item for item in self._offloaded() if item.role is not Role.DIT or item in self.onloaded)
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
        pixels = 0
        if self.fits and self.request:
            pixels = self.request.width * self.request.height * self.request.frames
        return not self.fits, not self.fits_card, -pixels

    @property
    def cost(self) -> tuple[object, ...]:
        """Lower is better, among plans for one budget. Each term counts only where those before it are equal."""
        return self.shortfall, -self.budget.reserve, _harshness(self), self.step_bytes, self.once_bytes

    def _offloaded(self) -> list[GroupSize]:
        return [item for item, place in self.places.items() if place is not Place.CARD]


def _with_slack(need: int) -> int:
    """Allocators round up, and libraries keep workspaces."""
    return need + min(need // 50, _MOST_SLACK)


def _without_slack(card: int) -> int:
    return max((card * 50 + 49) // 51, card - _MOST_SLACK)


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
    layouts = [layout for order in find_layouts(items, mode) for layout in order]
    if estimator is None:
        needs = [_Need(on_host)]
    else:
        requests = requests or estimator.usual_requests()
        needs = [_Need(on_host, estimator, request, savers, request is not requests[0]) for request in requests]

    # The host comes first, since a request or a saver that needs more offloaded than it can hold is no choice at all.
    held = [layout for layout in layouts if layout.host <= budget.host]
    lean = leanest(held)
    for need in needs if held else ():
        least = need.least(lean)
        if least.least_card <= budget.card + budget.spare:
            # The reserve shrinks, by as little as will do, before a load is refused or planned for a smaller request.
            taken = min(budget.spare, max(0, least.least_card + PAGES - budget.card))
            return _with_best_layout(need.mildest(least, lean, budget.widened(taken)), held)
    return _refused(needs, layouts, budget.widened(budget.spare))


class _Need(NamedTuple):
    """What one request needs of the card under each set of savers. Its plans have no layout yet."""

    blank: Plan
    estimator: ActivationEstimator | None = None
    request: Request | None = None
    savers: Sequence[Saver] = ()
    smaller_than_usual: bool = False

    def least(self, layouts: Sequence[Layout]) -> Plan:
        """With every saver that helps, at full strength."""
        return self._within(_NOTHING, layouts)

    def mildest(self, least: Plan, layouts: Sequence[Layout], budget: Budget) -> Plan:
        """Savers come in only where even the leanest of the `layouts` leaves too little room."""
        card = budget.card or 0
        plans = [least]
        for layout in layouts:
            room = PhaseBytes(*(_without_slack(card) - size for size in layout.weights))
            plans.append(self._within(room, layouts))
        mildest = min((plan for plan in plans if plan.least_card <= card), key=_harshness)
        return dataclasses.replace(mildest, budget=budget)

    def _within(self, room: PhaseBytes, layouts: Sequence[Layout]) -> Plan:
        plan = self.blank
        if self.estimator is not None and self.request is not None:
            activations = self.estimator.activations(self.request)
            chosen = choose(self.savers, activations, self.request, room)
            plan = dataclasses.replace(
                plan,
                request=self.request,
                savers=chosen,
                activations=reduced(activations, self.request, chosen).phases,
                spill=sum(saver.host_bytes(activations) for saver in chosen),
                smaller_than_usual=self.smaller_than_usual,
            )
        return dataclasses.replace(plan, least_card=min(_card_needed(plan, layout) for layout in layouts))


def _harshness(plan: Plan) -> tuple[int, ...]:
    """The second term keeps tiles large, and the last prefers fewer savers in the steps."""
    return plan.effect, -plan.activations.decode, plan.spill, -plan.activations.denoise


def _card_needed(plan: Plan, layout: Layout) -> int:
    peak = layout.peak(plan.activations)
    return _with_slack(peak) if plan.request else peak


def _refused(needs: Sequence[_Need], layouts: Sequence[Layout], budget: Budget) -> Plan:
    """The first request that the card could serve, with the least on the host. Failing that, the least on the card."""
    lean = leanest(layouts)
    for need in needs:
        plan = dataclasses.replace(need.least(lean), budget=budget)
        if plan.fits_card:
            fitting = [layout for layout in layouts if _card_needed(plan, layout) <= (budget.card or 0)]
            return _placed(plan, min(fitting, key=lambda layout: layout.host))
    return _placed(plan, min(layouts, key=lambda layout: layout.peak(plan.activations)))


def _most(budget: Budget) -> int:
    return usable((budget.card or 0) - budget.gaps)


def _with_best_layout(plan: Plan, layouts: Sequence[Layout]) -> Plan:
    """Of the layouts that fit, the one that moves the fewest bytes in a step, and then the fewest in a request."""
    # The gaps and the allocator's last pages are filled only as far as no layout can do without them.
    limit = max(_most(plan.budget), min(layout.peak(plan.activations) for layout in layouts))
    fitting = [layout for layout in layouts if layout.peak(plan.activations) <= limit]
    phases = [running for running in find_phases(plan.places) if running.phase is Phase.DENOISE]
    total = sum(item.nbytes for item in plan.places)

    def moved(layout: Layout) -> tuple[int, int]:
        off = layout.offloaded
        room = _room(plan, total - sum(item.nbytes for item in off), Phase.DENOISE)
        step = max((lay_out(running, off, room).streamed_bytes for running in phases), default=0)
        return step, sum(item.nbytes for item in off if item.kind is not Kind.TABLE)

    return _placed(plan, min(_worth_trying(fitting, phases), key=moved))


def _worth_trying(layouts: Sequence[Layout], phases: Sequence[ComponentPhase]) -> Iterator[Layout]:
    """Offloading one more group is of use only if some denoiser runs without it. Otherwise it just comes back."""
    yield layouts[0]
    for before, layout in itertools.pairwise(layouts):
        is_next = layout.order is before.order and layout.offloaded_count == before.offloaded_count + 1
        if not is_next or any(
            layout.order[before.offloaded_count].component not in running.components for running in phases
        ):
            yield layout


def _room(plan: Plan, resident: int, phase: Phase) -> int:
    """What a phase may bring to the card."""
    if plan.mode is Mode.LAYERWISE_OFFLOAD:
        return 0
    return _most(plan.budget) - resident - plan.activations[phase]


def _placed(plan: Plan, layout: Layout) -> Plan:
    """What the layout does not offload stays on the card. The denoising phase gets as much more as fits."""
    places = dict.fromkeys(plan.places, Place.CARD) | dict.fromkeys(layout.offloaded, Place.HOST)
    resident = sum(item.nbytes for item, place in places.items() if place is Place.CARD)
    weights = PhaseBytes(resident, resident, resident)
    onloaded: set[GroupSize] = set()
    step_bytes = 0
    for running in find_phases(places):
        own = lay_out(running, layout.offloaded, _room(plan, resident, running.phase))
        onloaded.update(own.onloaded)
        weights = weights.changed(running.phase, max(weights[running.phase], resident + own.nbytes))
        if running.phase is Phase.DENOISE:
            step_bytes = max(step_bytes, own.streamed_bytes)
    plan = dataclasses.replace(
        plan,
        places=places,
        weights=weights,
        onloaded=frozenset(onloaded),
        offload_order=layout.order,
        step_bytes=step_bytes,
    )
    return _with_files_mapped(plan)


def _with_files_mapped(plan: Plan) -> Plan:
    """Some files are made to be mapped. Others are mapped only as far as the host is too small."""
    places = dict(plan.places)
    excess = plan.bytes_in(Place.HOST) + plan.spill - plan.budget.host
    for item in sorted(places, key=lambda item: (not item.best_mapped, item.role is Role.DIT)):
        if places[item] is Place.HOST and item.mappable and (item.best_mapped or excess > 0):
            places[item] = Place.FILE
            excess -= item.mappable
    return dataclasses.replace(plan, places=places)
