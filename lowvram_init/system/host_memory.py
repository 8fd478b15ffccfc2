"""Host memory: how much there is, how much this process holds, and how to get it without page faults."""

import contextlib
import ctypes
import math
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from lowvram_init.errors import BudgetError
from lowvram_init.system.sizes import MIB, mib

_HUGE_PAGE = 2 * MIB
# limit, usage, and the entry of memory.stat for cache that the kernel can drop
_CGROUP_V2 = ("memory.max", "memory.current", "")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


def _cgroup_room(root: Path) -> Iterator[int]:
    """What is left under the limit of this process's cgroup and of each parent."""
    mount = root / "sys/fs/cgroup"
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, (limit, usage, prefix) = (mount / "memory", _CGROUP_V1) if controllers else (mount, _CGROUP_V2)
        inner = Path(group.lstrip("/"))
        for folder in (base / part for part in (inner, *inner.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                stat = _figures(folder / "memory.stat")
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def available(root: Path = Path("/")) -> int:
    room = [_figures(root / "proc/meminfo")["MemAvailable"] * 1024]
    with contextlib.suppress(OSError):
        room.extend(_cgroup_room(root))
    return max(0, min(room))


def resident() -> tuple[int, int]:
    """This process's anonymous and file-backed memory."""
    status = _figures(Path("/proc/self/status"))
    return status.get("RssAnon", status["VmRSS"]) * 1024, status.get("RssFile", 0) * 1024


def trim() -> None:
    """Return freed memory to the system. glibc would keep hundreds of MiB of it."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A host tensor on huge pages, which go back to the system when it is freed.

    Faulting in 4 KiB pages costs more than quantizing them does.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE // 8:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise BudgetError(f"The host refused {mib(size)} more. Close other programs, or set cache_dir.") from error
    start = -torch.frombuffer(pages, dtype=torch.uint8, count=1).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return torch.frombuffer(pages, dtype=dtype, count=math.prod(shape), offset=start).view(tuple(shape))
