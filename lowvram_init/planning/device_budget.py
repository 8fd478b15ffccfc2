"""The budget on a device that is here."""

import dataclasses

import torch

from lowvram_init.planning.budget import PAGES, RESERVE, Budget, CardMemory, host_budget, with_card, with_vram_as_card
from lowvram_init.planning.options import Options
from lowvram_init.system import allocator
from lowvram_init.system.device import CPU
from lowvram_init.system.sizes import MIB

_WSL_RESERVE = 1024 * MIB  # Windows moves a full card's memory to the host, and all then crawls


def find_budget(
    options: Options, device: torch.device, *, ranks: int = 1, plan_only: bool = False, offloadable: int = 0
) -> Budget:
    """`ranks` processes share the host, and other models here could give up `offloadable` bytes of the card."""
    if options.ram is None:
        allocator.release_pinned_cache(device)  # an earlier model's
    budget = host_budget(options, ranks)
    if plan_only and options.vram is not None:
        return with_vram_as_card(budget, options, options.vram)
    if device == CPU:
        return budget
    memory = CardMemory(
        free=allocator.available(device) + offloadable,
        total=allocator.total(device),
        usual_reserve=_WSL_RESERVE if allocator.in_wsl() else RESERVE,
        held=allocator.allocated(device) - offloadable,
    )
    allocator.release_cache(device)
    gaps = allocator.gaps(device)
    # Every plan allows for the pages that are only begun.
    return dataclasses.replace(with_card(budget, options, memory), gaps=gaps if gaps > PAGES else 0)
