"""Choose how finely blocks are split."""

from collections.abc import Callable

from lowvram_init.model.kinds import Granularity
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.phase_layout import transit_bytes
from lowvram_init.planning.plan import Plan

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
        if plan.fits and not plan.smaller_than_usual:
            break
        other = plan_with(finer_one)
        if other.shortfall < plan.shortfall:
            granularity, plan = finer_one, other
    return granularity, plan


def _is_bulky(plan: Plan) -> bool:
    buffers = transit_bytes(item.nbytes for item in plan.places if item.kind.streams)
    return buffers * _MOST_IN_TRANSIT > sum(item.nbytes for item in plan.places)
