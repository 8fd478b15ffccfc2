"""Choose how finely blocks are split."""

from collections.abc import Callable

from lowvram_init.model.kinds import Grain
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.plan import Plan
from lowvram_init.planning.turns import transit_bytes

_MOST_IN_TRANSIT = 4  # blocks are bulky if their buffers would take more than one part in this many of the weights


def choose_grain(plan_with: Callable[[Grain], Plan]) -> tuple[Grain, Plan]:
    """Whole blocks, unless a finer split avoids a refusal or a smaller request.

    Bulky blocks, such as a UNet's, are also split into their inner ones wherever that gives a better plan. What is
    bulky does not depend on the budget, or a larger card would go back to the larger buffers and move more.
    """
    grain, plan = Grain.BLOCKS, plan_with(Grain.BLOCKS)
    if plan.mode is Mode.WHOLE or plan.budget.card is None:
        return grain, plan
    finer = [Grain.INNER_BLOCKS, Grain.LAYERS]
    if _is_bulky(plan):
        inner = plan_with(finer.pop(0))
        if inner.cost < plan.cost:
            grain, plan = Grain.INNER_BLOCKS, inner
    for other_grain in finer:
        if plan.fits and not plan.smaller_than_usual:
            break
        other = plan_with(other_grain)
        if other.shortfall < plan.shortfall:
            grain, plan = other_grain, other
    return grain, plan


def _is_bulky(plan: Plan) -> bool:
    buffers = transit_bytes(item.nbytes for item in plan.places if item.kind.streams)
    return buffers * _MOST_IN_TRANSIT > sum(item.nbytes for item in plan.places)
