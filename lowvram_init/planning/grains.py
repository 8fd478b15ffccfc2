"""Choose how finely blocks are split."""

from collections.abc import Callable

from lowvram_init.model.kinds import Grain
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.planning.turns import transit_bytes

_MOST_IN_TRANSIT = 4  # the buffers may take one part in this many of the card


def choose_grain(plan_with: Callable[[Grain], Plan]) -> tuple[Grain, Plan]:
    """Inner blocks where the outer ones are large against the budget, and layers only to avoid a refusal."""
    grain, plan = Grain.BLOCKS, plan_with(Grain.BLOCKS)
    if plan.mode is Mode.WHOLE or (card := plan.budget.card) is None:
        return grain, plan
    for finer in (Grain.INNER_BLOCKS, Grain.LAYERS):
        is_bulky = finer is Grain.INNER_BLOCKS and _buffer_bytes(plan) > card // _MOST_IN_TRANSIT
        if not is_bulky and plan.fits and not plan.smaller_than_usual:
            continue
        other = plan_with(finer)
        is_leaner = is_bulky and _buffer_bytes(other) < _buffer_bytes(plan)
        if other.shortfall < plan.shortfall or (is_leaner and other.shortfall == plan.shortfall):
            grain, plan = finer, other
    return grain, plan


def _buffer_bytes(plan: Plan) -> int:
    return transit_bytes(i.nbytes for i, place in plan.places.items() if i.kind.streams and place is not Place.CARD)
