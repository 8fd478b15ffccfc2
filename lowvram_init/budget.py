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
    limits = []
    if options.vram is not None:
        limits.append((options.vram, "the vram option"))
    if device != devices.CPU and not (imagined and limits):
        free, total = devices.memory(device)
        limits.append((free, "free memory"))
    elif device == devices.CPU and not imagined:
        limits.clear()
    if options.gpu_memory_utilization is not None and limits:
        total = options.vram if imagined and options.vram else total
        limits.append((int(total * options.gpu_memory_utilization), "--gpu-memory-utilization"))
    card, card_source = min(limits, default=(None, ""))
    if options.ram is not None:
        return Budget(card, options.ram // ranks, card_source, "the ram option")
    host = host_memory.available()
    return Budget(card, (host - min(GIB, host // 8)) // ranks, card_source)  # requests need host memory too
