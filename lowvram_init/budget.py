"""How much card and host memory a load may use."""

from dataclasses import dataclass

import torch

from lowvram_init import device as devices
from lowvram_init import host_memory
from lowvram_init.options import Options
from lowvram_init.sizes import GIB


@dataclass(frozen=True)
class Budget:
    card: int | None  # weights and requests together; None where the model runs on the CPU
    host: int
    card_source: str = "free memory"
    host_source: str = "available memory"


def find_budget(options: Options, device: torch.device, *, ranks: int = 1, imagined: bool = False) -> Budget:
    """`ranks` processes share the host. With `imagined`, `vram` may describe a card that is not here."""
    limits: list[tuple[int, str]] = []
    total, held = options.vram if imagined else None, 0
    if total is None and device != devices.CPU:
        free, total = devices.memory(device)
        held = devices.allocated(device)  # the user's figures cover the whole process
        limits.append((free, "free memory"))
    if total is not None and options.vram is not None:
        limits.append((max(0, options.vram - held), "the vram option"))
    if total is not None and options.gpu_memory_utilization is not None:
        limits.append((max(0, int(total * options.gpu_memory_utilization) - held), "--gpu-memory-utilization"))
    card, card_source = min(limits, default=(None, ""))
    if options.ram is not None:
        return Budget(card, options.ram // ranks, card_source, "the ram option")
    host = host_memory.available()
    return Budget(card, (host - min(GIB, host // 8)) // ranks, card_source)  # requests need host memory too
