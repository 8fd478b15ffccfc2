"""PyTorch's caching allocators: what they hold, their cap and settings, and pinned memory."""

import os
import platform
from typing import ClassVar

import torch

from lowvram_init.system.device import CPU
from lowvram_init.system.out_of_memory import is_out_of_memory
from lowvram_init.system.sizes import MIB

_SETTINGS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def in_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def allocated(device: torch.device) -> int:
    return 0 if device == CPU else torch.accelerator.memory_allocated(device)


def reserved(device: torch.device) -> int:
    """What the allocator has taken from the card, in use or cached. The cap is on this."""
    return 0 if device == CPU else torch.accelerator.memory_reserved(device)


def peak(device: torch.device) -> int:
    return 0 if device == CPU else torch.accelerator.max_memory_reserved(device)


def refusals(device: torch.device) -> int:
    """How many allocations have failed, those that a library caught included."""
    return int(torch.accelerator.memory_stats(device).get("num_ooms", 0))


def total(device: torch.device) -> int:
    return torch.accelerator.get_memory_info(device)[1]


def reach(device: torch.device) -> int:
    """The most that the allocator could reserve now, if we set no cap."""
    free, size = torch.accelerator.get_memory_info(device)
    return min(free + reserved(device), int(size * Cap.users_fraction(device)))


def available(device: torch.device) -> int:
    """The bytes that this process could still fill, its allocator's cache included."""
    return max(0, reach(device) - allocated(device))


def release_cache(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.empty_cache()


def release_workspaces(device: torch.device) -> None:
    """cuBLAS keeps one for each thread that has multiplied, even after the thread ends. It makes them again."""
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()


def gaps(device: torch.device) -> int:
    """Reserved memory that no tensor uses. After `release_cache`, all of it shares a page with one."""
    return reserved(device) - allocated(device)


class Cap:
    """A limit on reserved memory. A card has one for the whole process, so the last to be set counts."""

    _holders: ClassVar[dict[torch.device, tuple[object, float]]] = {}  # who set it, and the user's own before ours

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._set_fraction = getattr(torch.get_device_module(device), "set_per_process_memory_fraction", None)

    @classmethod
    def users_fraction(cls, device: torch.device) -> float:
        """A cap that was there before ours, as from PYTORCH_CUDA_ALLOC_CONF."""
        if device in cls._holders:
            return cls._holders[device][1]
        read = getattr(torch.get_device_module(device), "get_per_process_memory_fraction", None)
        return read(device) if read else 1.0

    def set(self, limit: int) -> None:
        if self._set_fraction is not None:
            before = self.users_fraction(self.device)
            self._set_fraction(min(before, max(0, limit) / total(self.device)), self.device)
            self._holders[self.device] = (self, before)

    def lift(self) -> None:
        """Does nothing where a later cap has replaced this one."""
        holder, before = self._holders.get(self.device, (None, 1.0))
        if holder is self and self._set_fraction is not None:
            del self._holders[self.device]
            self._set_fraction(before, self.device)


def _settings() -> str:
    read = getattr(torch._C, "_accelerator_getAllocatorSettings", None)  # not in torch 2.11
    return (read() if read else "") or next(filter(None, map(os.environ.get, _SETTINGS_VARIABLES)), "")


def use_expandable_segments(device: torch.device) -> None:
    """They all but end fragmentation. A user's own choice stands, and so do their other settings."""
    before = _settings()
    chosen = "expandable_segments" in before or "cudaMallocAsync" in before
    if chosen or in_wsl() or torch.version.hip is not None:  # the last two lack sound virtual memory calls
        return
    others = [before] if before.strip() else []  # each write replaces all the settings
    torch._C._accelerator_setAllocatorSettings(",".join([*others, "expandable_segments:True"]))
    release_cache(device)
    try:
        torch.empty(20 * MIB, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        if not is_out_of_memory(error):  # some virtual GPUs refuse them
            torch._C._accelerator_setAllocatorSettings(",".join([*others, "expandable_segments:False"]))
    release_cache(device)


def may_pin_weights() -> bool:
    """Windows grants WSL little pinned memory. vLLM has a switch for it, which we follow."""
    return not in_wsl() or os.environ.get("VLLM_WSL2_ENABLE_PIN_MEMORY", "").strip() == "1"


def pinned_bytes(size: int) -> torch.Tensor | None:
    """Page-locked host memory, or None where the system refuses it, as WSL does past a limit."""
    try:
        return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
    except RuntimeError:
        return None


def release_pinned_cache(device: torch.device) -> None:
    """Freed pinned blocks stay locked until this is called."""
    if device == CPU:
        return
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    elif device.type == "cuda":  # torch 2.11
        torch._C._host_emptyCache()
