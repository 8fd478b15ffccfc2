"""What `torch.accelerator` lacks: finding the card, compute capability, NVML and profiler ranges."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from lowvram_init.errors import OptionError

CPU = torch.device("cpu")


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


def synchronize(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.synchronize(device)


def is_usable(device: torch.device) -> bool:
    """False after a sticky error, such as an illegal address: every later call in the process then fails."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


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
