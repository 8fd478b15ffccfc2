"""Hand the loaded units to the residency manager."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lowvram_init import allocator
from lowvram_init.fill import final_tensors
from lowvram_init.log import logger
from lowvram_init.model import Role, Weight
from lowvram_init.plan import Item, Place, Plan
from lowvram_init.residency.conveyor import Conveyor
from lowvram_init.residency.manager import Residency
from lowvram_init.residency.parcel import Parcel
from lowvram_init.sizes import mib
from lowvram_init.units import Kind, Unit

PINNABLE = 0.75  # of the host's budget: pinned pages can never be swapped or compacted


def settle(
    plan: Plan, items: Mapping[Unit, Item], device: torch.device, mapped: Mapping[Weight, list[Tensor]]
) -> Residency:
    """`mapped` has a file's view of a weight's tensors, where leaving the card should just drop them."""
    parcels: dict[Item, Parcel] = {}
    for unit, item in items.items():
        if item in plan.yielding:
            tensors: list[Tensor] = []
            views: list[Tensor | None] = []
            for weight in unit.weights:
                own = final_tensors(weight)
                tensors += own
                views += mapped.get(weight) or [None] * len(own)
            name = f"{unit.component.name}.{unit.name}"
            parcels[item] = Parcel(name, unit.modules, tensors, device, views, unit.kind is Kind.TABLE)
    _pin(plan, parcels)
    roles = {item.component: item.role for item in parcels}
    return Residency(
        [[parcel for item, parcel in parcels.items() if item.component == name] for name in roles],
        [parcels[item] for item in plan.yielding],
        Conveyor(device),
        host_spare=plan.budget.host - plan.host_bytes,
        looping=[role is Role.DIT for role in roles.values()],
    )


def _pin(plan: Plan, parcels: Mapping[Item, Parcel]) -> None:
    # The DiT first: it moves in every step.
    wanted = [
        item for item in reversed(plan.yielding) if plan.places[item] is Place.HOST and item.kind is not Kind.TABLE
    ]
    pinned = 0
    for item in wanted:
        obstacle = _obstacle_to_pinning(plan, pinned, item)
        if obstacle is None and not parcels[item].pin():
            obstacle = f"The system pins no more than {mib(pinned)}"
        if obstacle is not None:
            rest = sum(item.nbytes for item in wanted) - pinned
            logger.info("%s, so %s of weights stay in ordinary memory, and stream more slowly.", obstacle, mib(rest))
            return
        pinned += item.nbytes


def _obstacle_to_pinning(plan: Plan, pinned: int, item: Item) -> str | None:
    if not allocator.may_pin_weights():
        return "This is WSL, and VLLM_WSL2_ENABLE_PIN_MEMORY=1 is not set"
    # Repacking holds the unit twice for a moment.
    if pinned + item.nbytes > PINNABLE * plan.budget.host or plan.host_bytes + item.nbytes > plan.budget.host:
        return f"The host's budget of {mib(plan.budget.host)} leaves no room to pin more than {mib(pinned)}"
    return None
