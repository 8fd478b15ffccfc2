"""Hand the loaded units to the residency manager."""

from collections.abc import Mapping

import torch
from torch import Tensor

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
    pinned = 0
    for item in reversed(plan.yielding):  # the DiT first: it moves in every step
        if plan.places[item] is not Place.HOST or item.kind is Kind.TABLE:
            continue
        # Repacking holds the unit twice for a moment.
        if pinned + item.nbytes > PINNABLE * plan.budget.host or plan.host_bytes + item.nbytes > plan.budget.host:
            return
        if not parcels[item].pin():
            logger.info("The system pins no more than %s. The other weights stay in ordinary memory.", mib(pinned))
            return
        pinned += item.nbytes
