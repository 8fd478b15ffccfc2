"""Choose how finely blocks are split."""

import math
from collections.abc import Callable, Sequence

from lowvram_init.model.kinds import Granularity
from lowvram_init.planning.budget import PAGE, SMALL_PAGE
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.phase_layout import transit_bytes
from lowvram_init.planning.plan import Plan
from lowvram_init.planning.savers import S

_MOST_IN_TRANSIT = 4  # blocks are bulky if their buffers would take more than one part in this many of the weights


def choose_granularity(plan_with: Callable[[Granularity], Plan]) -> tuple[Granularity, Plan]:
    """Whole blocks, unless a finer split avoids a refusal or a smaller request.

    Bulky blocks, such as a UNet's, are also split into their inner ones wherever that gives a better plan. What is
    bulky does not depend on the budget, or a larger card would go back to the larger buffers and move more.
    """
    granularity, plan = Granularity.BLOCKS, plan_with(Granularity.BLOCKS)
    if plan.mode is Mode.WHOLE or plan.budget.card is None:
        return granularity, plan
    finer = [Granularity.INNER_BLOCKS, Granularity.LAYERS]
    if _is_bulky(plan):
        inner = plan_with(finer.pop(0))
        if inner.cost < plan.cost:
            granularity, plan = Granularity.INNER_BLOCKS, inner
    for finer_one in finer:
        if plan.fits and not plan.smaller_than_usual and not lacking_pages(plan):
            break
        other = plan_with(finer_one)
        if _lack(other) < _lack(plan):
            granularity, plan = finer_one, other
    return granularity, plan


def _lack(plan: Plan) -> tuple[object, ...]:
    """The last term makes a refusal name the least card that any split needs."""
    return plan.shortfall, lacking_pages(plan), 0 if plan.fits_card else plan.least_card


def savers_for(granularity: Granularity, savers: Sequence[S]) -> list[S]:
    return [saver for saver in savers if granularity is not Granularity.LAYERS or not saver.needs_whole_blocks]


def lacking_pages(plan: Plan) -> int:
    """The allocator reserves whole pages, so a plan that fits by its bytes may still leave a request too little."""
    if not plan.fits:
        return 0
    peak = max(weights + activations for weights, activations in zip(plan.weights, plan.activations, strict=True))
    return max(0, math.ceil((peak + SMALL_PAGE) / PAGE) - (plan.budget.card or 0) // PAGE)


def _is_bulky(plan: Plan) -> bool:
    buffers = transit_bytes(item.nbytes for item in plan.places if item.kind.streams)
    return buffers * _MOST_IN_TRANSIT > sum(item.nbytes for item in plan.places)
