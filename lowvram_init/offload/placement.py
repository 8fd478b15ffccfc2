"""Hand the loaded groups to those who move them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from lowvram_init.model.groups import WeightGroup
from lowvram_init.model.kinds import Kind, Role
from lowvram_init.model.model import Component, Weight
from lowvram_init.offload.placeholders import StandIns
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.savers.base import Workspace
from lowvram_init.offload.segments import Segment, pinned_segments
from lowvram_init.offload.spill import SpillStore
from lowvram_init.offload.state import HeldTensor, OffloadState, note_unchanged
from lowvram_init.offload.tenants import LOCK
from lowvram_init.offload.turns import Turns
from lowvram_init.planning.budget import PINNABLE
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.planning.turns import GroupSize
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
            for item in reversed(plan.eviction_order)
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

    def complete(self, groups: Mapping[GroupSize, OffloadState]) -> None:
        if not all(groups[item].pin() for item in self._to_repack):
            self._obstacle = None
        pinned = sum(item.nbytes for item in self._wanted if groups[item].pinned)
        if rest := sum(item.nbytes for item in self._wanted) - pinned:
            obstacle = self._obstacle or f"The system pins no more than {mib(pinned)}"
            logger.info("%s, so %s of weights stay in ordinary memory, and stream more slowly.", obstacle, mib(rest))


def settle(
    plan: Plan,
    items: Mapping[WeightGroup, GroupSize],
    device: torch.device,
    tensors: Mapping[Weight, list[HeldTensor]],
    pinning: Pinning,
) -> tuple[Residency, Turns]:
    groups: dict[GroupSize, OffloadState] = {}
    movable, stand_ins = set(plan.eviction_order), StandIns(device)
    for group, item in items.items():
        if item in movable:
            held = [tensor for weight in group.weights for tensor in tensors[weight]]
            name = f"{group.component.name}.{group.name}"
            pinned = pinning.segments.get(item, ())
            groups[item] = OffloadState(name, group.modules, held, device, group.kind, stand_ins, pinned)
    note_unchanged(groups.values())
    pinning.complete(groups)
    roles = {item.component: item.role for item in groups}
    residency = Residency(
        [[group for item, group in groups.items() if item.component == name] for name in roles],
        [groups[item] for item in plan.eviction_order],
        Prefetcher(device),
        host_spare=plan.budget.host - plan.bytes_in(Place.HOST),
        lock=LOCK,
        looping=[role is Role.DIT for role in roles.values()],
    )
    components = [c for c in dict.fromkeys(group.component for group in items) if c.role is not Role.OTHER]
    in_order = {item: groups[item] for item in plan.eviction_order}
    return residency, Turns(residency, list(plan.places), in_order, components, device)


def make_workspace(
    plan: Plan, components: Sequence[Component], residency: Residency, device: torch.device, folder: Path
) -> Workspace:
    def room() -> tuple[int, int]:
        pinned = sum(group.nbytes for group in residency.groups if group.pinned)
        pinnable = int(PINNABLE * plan.budget.host) - pinned if allocator.may_pin_weights() else 0
        return residency.host_spare, pinnable

    return Workspace(components, SpillStore(Prefetcher(device, residency.prefetcher.queues), room, folder))


def _obstacle_to_pinning(plan: Plan, pinned: int, item: GroupSize) -> str | None:
    if not allocator.may_pin_weights():
        return "This is WSL, and VLLM_WSL2_ENABLE_PIN_MEMORY=1 is not set"
    # Repacking holds the group twice for a moment, as happens after a change to its weights too.
    if pinned + item.nbytes > PINNABLE * plan.budget.host or plan.bytes_in(Place.HOST) + item.nbytes > plan.budget.host:
        return f"The host's budget of {mib(plan.budget.host)} leaves no room to pin more than {mib(pinned)}"
    return None
