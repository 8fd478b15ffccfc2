"""What `torch.accelerator` lacks: the memory cap, compute capability, NVML, pinning and profiler ranges."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from lowvram_init.errors import OptionError

CPU = torch.device("cpu")

_caps: dict[torch.device, tuple[object, float]] = {}  # who set each card's cap last, and the user's own before ours


def find_card() -> torch.device | None:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return None if kind is None else torch.device(kind.type, torch.accelerator.current_device_index())


def resolve(device: str | int | torch.device | None) -> torch.device:
    """The device that the user named, with its index. None means the card if there is one."""
    card = find_card()
    if device is None:
        return card or CPU
    try:
        named = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device={device!r} is not a device. Use 'cuda', 'cuda:1' or 'cpu'.") from error
    if named.type == "cpu":
        return CPU
    if card is None or named.type != card.type or (named.index or 0) >= torch.accelerator.device_count():
        raise OptionError(f"PyTorch finds no device {str(named)!r} here. Use {str(card or CPU)!r}.")
    return card if named.index is None else named


def capability(device: torch.device) -> tuple[int, int] | None:
    """NVIDIA's compute capability, and None on any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.hip is None else None


def name(device: torch.device) -> str:
    describe = getattr(torch.get_device_module(device), "get_device_name", None)
    return describe(device) if describe else device.type


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that this process could still fill, its allocator's cache included, and the card's total."""
    free, total = torch.accelerator.get_memory_info(device)
    reach = min(free + torch.accelerator.memory_reserved(device), int(total * _users_fraction(device)))
    return max(0, reach - allocated(device)), total


def _users_fraction(device: torch.device) -> float:
    """A cap that was there before ours, as from PYTORCH_CUDA_ALLOC_CONF."""
    read = getattr(torch.get_device_module(device), "get_per_process_memory_fraction", None)
    return _caps[device][1] if device in _caps else read(device) if read else 1.0


def allocated(device: torch.device) -> int:
    return 0 if device == CPU else torch.accelerator.memory_allocated(device)


def peak(device: torch.device) -> int:
    return 0 if device == CPU else torch.accelerator.max_memory_allocated(device)


def synchronize(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.synchronize(device)


def release_cache(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.empty_cache()


def cap(device: torch.device, limit: int) -> Callable[[], None]:
    """Make the allocator refuse to pass `limit` bytes. The result lifts this cap, unless a later one replaced it."""
    set_fraction = getattr(torch.get_device_module(device), "set_per_process_memory_fraction", None)
    if set_fraction is None:
        return lambda: None
    before = _users_fraction(device)
    set_fraction(min(before, limit / memory(device)[1]), device)
    owner = _caps[device] = (object(), before)

    def lift() -> None:
        if _caps.get(device) is owner:
            del _caps[device]
            set_fraction(before, device)

    return lift


def pinned_bytes(size: int) -> torch.Tensor | None:
    """Page-locked host memory, or None where the system refuses it, as WSL does past a limit."""
    try:
        return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
    except RuntimeError:
        return None


@contextlib.contextmanager
def profiled(label: str) -> Iterator[None]:
    """A range in PyTorch's profiler, and in Nsight."""
    label = f"lowvram.{label}"
    nvtx = torch.cuda.nvtx.range(label) if torch.cuda.is_initialized() else contextlib.nullcontext()
    with torch.profiler.record_function(label), nvtx:
        yield


def nvml_gauge(device: torch.device) -> Callable[[], int] | None:
    """A reader of the driver's own count for this process, CUDA's context included. None without NVML."""
    if capability(device) is None:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return None

    def read() -> int:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return int(process.usedGpuMemory)
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)  # containers and WSL hide process ids

    return read
