"""Choose the offloaded groups that get pinned memory."""

from collections.abc import Mapping

from lowvram_init.model.kinds import Kind
from lowvram_init.offload.segments import Segment, pinned_segments
from lowvram_init.offload.state import OffloadGroup
from lowvram_init.planning.budget import PINNABLE
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.system import allocator
from lowvram_init.system.log import logger
from lowvram_init.system.sizes import mib


class Pinning:
    """Which of the host's groups are pinned. It is decided before they are read, so that they are read into place."""

    def __init__(self, plan: Plan, layouts: Mapping[GroupSize, int]) -> None:
        """`layouts` has the size of each group that can be read into its segments. The others are repacked later."""
        # The DiT first: it moves in every step.
        self._wanted = [
            item
            for item in reversed(plan.offload_order)
            if plan.places[item] is Place.HOST and item.kind is not Kind.TABLE
        ]
        self.segments: dict[GroupSize, list[Segment]] = {}
        self._to_repack: list[GroupSize] = []
        self._obstacle: str | None = None
        promised = 0
        for item in self._wanted:
            self._obstacle = _obstacle_to_pinning(plan, promised, item)
            if self._obstacle is not None:
                break
            if item not in layouts:
                self._to_repack.append(item)
            elif (segments := pinned_segments(layouts[item])) is not None:
                self.segments[item] = segments
            else:
                break
            promised += item.nbytes

    def complete(self, groups: Mapping[GroupSize, OffloadGroup]) -> None:
        if not all(groups[item].pin() for item in self._to_repack):
            self._obstacle = None
        pinned = sum(item.nbytes for item in self._wanted if groups[item].pinned)
        if rest := sum(item.nbytes for item in self._wanted) - pinned:
            obstacle = self._obstacle or f"The system pins no more than {mib(pinned)}"
            logger.info("%s, so %s of weights stay in ordinary memory, and stream more slowly.", obstacle, mib(rest))


def _obstacle_to_pinning(plan: Plan, pinned: int, item: GroupSize) -> str | None:
    if not allocator.may_pin_weights():
        return "This is WSL, and VLLM_WSL2_ENABLE_PIN_MEMORY=1 is not set"
    # Repacking holds the group twice for a moment, as happens after a change to its weights too.
    if pinned + item.nbytes > PINNABLE * plan.budget.host or plan.bytes_in(Place.HOST) + item.nbytes > plan.budget.host:
        return f"The host's budget of {mib(plan.budget.host)} is too small to pin more than {mib(pinned)}"
    return None
