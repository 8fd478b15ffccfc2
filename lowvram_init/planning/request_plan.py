"""A request and the card's state in, that request's plan out. Pure: no I/O and no tensors.

Measured peaks decide how much memory is set aside. Savers follow the formula, so that history changes no pixel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from lowvram_init.errors import BudgetError
from lowvram_init.planning import explain
from lowvram_init.planning import savers as ladder
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.corrections import Corrections
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.plan import Plan, usable
from lowvram_init.planning.request import Phase, PhaseBytes, Request
from lowvram_init.planning.savers import Saver
from lowvram_init.system.sizes import MIB, mib

S = TypeVar("S", bound=Saver)
_FRAGMENTS = 1.1  # on a measured peak, for the gaps between its tensors
_OUTSIDE_STEP = 256 * MIB
WAVERING = 64 * MIB  # A desktop's share of the card changes by less.


class Limits(NamedTuple):
    """Caps on reserved memory, lowest first."""

    keeping_reserve: int  # It leaves the whole reserve free, whatever other programs have taken since the load.
    usual: int
    utmost: int  # It spends the reserve.
    unshared: int  # what `utmost` would be if no other program had come since the load
    growth: int = 0  # what has come free since the load, and is part of the others


@dataclass(frozen=True)
class CardState:
    """The budget of one moment."""

    limits: Limits
    used: int  # reserved memory that is not the request's
    gaps: int  # the part of that which no tensor uses
    idle_models: int  # what other models could offload
    weights: Sequence[tuple[int, PhaseBytes]]  # for each amount that could be offloaded, each phase's change in weights

    def free(self, limit: int) -> int:
        return limit - self.used

    def most(self, limit: int) -> PhaseBytes:
        """The activations that each phase could have, with every weight offloaded that can be."""
        free = self.free(limit) + self.idle_models
        return PhaseBytes(*(free - min(weights[phase] for _, weights in self.weights) for phase in Phase))


@dataclass(frozen=True)
class Demand(Generic[S]):
    """A request, its estimate with no savers, and the savers that the model offers."""

    request: Request
    activations: Activations
    savers: Sequence[S]

    def estimate(self, savers: Sequence[S]) -> PhaseBytes:
        return ladder.reduced(self.activations, self.request, savers).phases

    def savers_for(self, available: PhaseBytes) -> tuple[S, ...]:
        return ladder.choose(self.savers, self.activations, self.request, available)


@dataclass(frozen=True)
class RequestPlan(Generic[S]):
    """The memory that is set aside for each phase's activations, the savers, and the allocator's cap."""

    needs: PhaseBytes
    savers: tuple[S, ...]
    limit: int


def plan_request(
    demand: Demand[S],
    card: CardState,
    load: Plan,
    corrections: Corrections,
    learned: RequestPlan[S] | None = None,
    margin: float = 1,
) -> RequestPlan[S]:
    """`learned` is what the same request turned out to need earlier."""
    limits, is_planned = card.limits, demand.request == load.request
    most = card.most(limits.utmost)
    leanest = ladder.reduced(demand.activations, demand.request, demand.savers_for(PhaseBytes()))
    # This bound is safely under the truth, so a request can be refused without trying it.
    if (max(leanest.attention, leanest.feed_forward) + leanest.cache) // 4 > most.denoise:
        raise too_large(demand, card, load, Phase.DENOISE, limits.utmost)
    if learned is not None:
        savers, needs = learned.savers, learned.needs
    else:
        # This goes by allocated memory, as the load's plan does, so that gaps never decide whether pixels change.
        available = PhaseBytes(*(int(size / margin) for size in card.most(limits.usual + card.gaps)))
        if is_planned and load.savers and limits.growth <= WAVERING:
            # Milder savers than `plan` has named would use up its slack, and so the reserve.
            available = PhaseBytes(*map(min, available, load.activations))
        savers = demand.savers_for(available)
        estimate = demand.estimate(savers)
        needs = corrections.applied(estimate, _FRAGMENTS)
        if is_planned:  # `plan` has said what it does, so only a real need changes that.
            needs = PhaseBytes(*map(max, corrections.applied(estimate), estimate))
        needs = PhaseBytes(*(int(need * margin) for need in needs))
    spare = max(0, min(most[phase] - needs[phase] for phase in Phase))
    caps = (limits.keeping_reserve, limits.usual, limits.utmost)
    limit = next(cap for cap in caps if limits.utmost - cap <= spare)
    if limit > limits.usual and learned is None and margin == 1 and _has_savers_left(demand, savers, needs, card):
        limit = limits.usual  # If that is really too little, the retry takes those savers before the reserve.
    slack = 0 if learned is not None or is_planned else limit - usable(limit)  # The load's plan has left its own.
    return RequestPlan(PhaseBytes(*(need + slack for need in needs)), savers, limit)


def _has_savers_left(demand: Demand[S], savers: Sequence[S], needs: PhaseBytes, card: CardState) -> bool:
    """Whether each phase that seems to need the reserve could have a stronger saver instead."""
    most = card.most(card.limits.usual)
    short = (phase for phase in Phase if needs[phase] > most[phase])
    return all(ladder.stronger(savers, demand.savers, demand.activations, demand.request, phase) for phase in short)


def weights_to_offload(card: CardState, needs: PhaseBytes, limit: int) -> tuple[int, int]:
    """The bytes that the tightest phase lacks, and how much of its own weights the pipeline should offload for them."""

    def missing(weights: PhaseBytes) -> list[int]:
        return [max(0, needs[phase] + weights[phase] - card.free(limit)) for phase in Phase]

    size, _ = min(card.weights, key=lambda option: sum(missing(option[1])))
    return max(missing(card.weights[0][1])), size


def onload_budgets(plan: RequestPlan[S], request: Request, card: CardState, load: Plan, displaced: int) -> PhaseBytes:
    """What each phase may onload. `displaced` bytes of the load's resident weights are off the card."""
    if load.mode is Mode.LAYERWISE_OFFLOAD:
        return PhaseBytes()
    free = card.free(plan.limit)
    spare = PhaseBytes(*(free - need for need in plan.needs))
    if request != load.request:
        return spare
    growth = usable(card.limits.growth) if card.limits.growth > WAVERING else 0
    beyond = displaced + growth - load.resident_bytes
    return PhaseBytes(*(min(size, planned + beyond) for size, planned in zip(spare, load.weights, strict=True)))


def with_fewer_weights(plan: RequestPlan[S], card: CardState, phase: Phase, onloaded: int) -> RequestPlan[S] | None:
    """Half as much again for `phase`, which had `onloaded` bytes of weights. None where nothing more can leave."""
    had = card.free(plan.limit) - onloaded
    need = min(card.most(plan.limit)[phase], had + max(had // 2, card.limits.usual // 16))
    if need <= max(had, plan.needs[phase]):
        return None
    return dataclasses.replace(plan, needs=plan.needs.changed(phase, need))


def with_all_memory(plan: RequestPlan[S], card: CardState, phase: Phase, limit: int) -> RequestPlan[S]:
    return RequestPlan(plan.needs.changed(phase, card.most(limit)[phase]), plan.savers, limit)


def with_the_same_pixels(plan: RequestPlan[S], card: CardState, phase: Phase, onloaded: int) -> RequestPlan[S] | None:
    """The next plan after `phase` ran out of memory, among those with the same savers and the usual limit."""
    larger = with_fewer_weights(plan, card, phase, onloaded)
    if larger is None and plan.limit < card.limits.usual:
        return with_all_memory(plan, card, phase, card.limits.usual)
    return larger


def with_more_savers(plan: RequestPlan[S], demand: Demand[S], card: CardState, phase: Phase) -> RequestPlan[S] | None:
    """The next plan once those are used up. The reserve is spent last, and None means that the request cannot fit."""
    stronger = ladder.stronger(plan.savers, demand.savers, demand.activations, demand.request, phase)
    if stronger is not None:
        return dataclasses.replace(plan, savers=stronger)
    if plan.limit < card.limits.utmost:
        return with_all_memory(plan, card, phase, card.limits.utmost)
    return None


def with_more_outside(plan: RequestPlan[S], card: CardState, phase: Phase) -> RequestPlan[S]:
    """A kernel's code or a library's handle found no memory, so the allocator must leave more, and not take it."""
    unneeded = max(0, card.most(plan.limit)[phase] - plan.needs[phase])
    return dataclasses.replace(plan, limit=plan.limit - min(_OUTSIDE_STEP, unneeded))


def too_large(demand: Demand[S], card: CardState, load: Plan, phase: Phase, limit: int) -> BudgetError:
    estimate = demand.estimate(demand.savers_for(PhaseBytes()))[phase]
    most = max(0, card.most(limit)[phase])
    taken = card.limits.unshared - card.limits.utmost
    cure = "Ask for a smaller size, fewer images or fewer reference images."
    if taken >= MIB and estimate <= most + taken:
        cure = f"Another program has taken {mib(taken)} of the card since the load. Close it."
    elif most < estimate <= most + load.budget.gaps:
        cure = explain.gaps_and_cure(load.budget)
    elif estimate <= most and phase is not Phase.DECODE:
        cure = f"That size should fit, so a long prompt is the likely cause: shorten it. Otherwise: {cure}"
    return BudgetError(
        f"A request for {demand.request} does not fit: to {phase}, it needs more than the {mib(most)} that are left of "
        f"the card's {mib(card.limits.unshared)} with every weight moved off that can be (an estimated "
        f"{mib(max(estimate, most))} or more). {cure}"
    )
