"""Build a loaded pipeline's groups, and the objects that move them, from its plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from lowvram_init.model.groups import WeightGroup
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Weight
from lowvram_init.offload.loaded_models import LOCK
from lowvram_init.offload.pinning import Pinning
from lowvram_init.offload.placeholders import Placeholders
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.savers.memory_saver import Workspace
from lowvram_init.offload.spill import SpillStore
from lowvram_init.offload.state import HeldTensor, OffloadGroup, note_unchanged
from lowvram_init.planning.budget import PINNABLE
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.system import allocator


def make_groups(
    plan: Plan,
    items: Mapping[WeightGroup, GroupSize],
    device: torch.device,
    tensors: Mapping[Weight, list[HeldTensor]],
    pinning: Pinning,
) -> dict[GroupSize, OffloadGroup]:
    """Those that can leave the card, as they are declared."""
    groups: dict[GroupSize, OffloadGroup] = {}
    movable, placeholders = set(plan.offload_order), Placeholders(device)
    for group, item in items.items():
        if item in movable:
            held = [tensor for weight in group.weights for tensor in tensors[weight]]
            name = f"{group.component.name}.{group.name}"
            pinned = pinning.segments.get(item, ())
            groups[item] = OffloadGroup(name, group.modules, held, device, group.kind, placeholders, pinned)
    note_unchanged(groups.values())
    pinning.complete(groups)
    return groups


def make_residency(plan: Plan, groups: Mapping[GroupSize, OffloadGroup], device: torch.device) -> Residency:
    roles = {item.component: item.role for item in groups}
    return Residency(
        [[group for item, group in groups.items() if item.component == name] for name in roles],
        [groups[item] for item in plan.offload_order],
        Prefetcher(device),
        host_spare=plan.budget.host - plan.bytes_in(Place.HOST),
        lock=LOCK,
        looping=[role is Role.DIT for role in roles.values()],
    )


def make_workspace(
    plan: Plan, components: Sequence[Component], residency: Residency, device: torch.device, folder: Path
) -> Workspace:
    def host_budget() -> tuple[int, int]:
        pinned = sum(group.nbytes for group in residency.groups if group.pinned)
        pinnable = int(PINNABLE * plan.budget.host) - pinned if allocator.may_pin_weights() else 0
        return residency.host_spare, pinnable

    return Workspace(components, SpillStore(Prefetcher(device, residency.prefetcher.streams), host_budget, folder))
