"""A few numbers that the first worker writes and the status route reads.

A call to a worker would wait behind the request that it asks about. So the numbers are in shared memory, which the
engine makes before it starts its workers, whether those are in its own process or not.
"""

import ctypes
import mmap
import os
import weakref
from typing import Any

import torch

from lowvram_init.system import allocator
from lowvram_init.system.device import CPU

_KEY = "lowvram_status_board"
_FIELDS = ("running", "step", "steps", "allocated", "reserved", "free", "total", "released")
_boards: "weakref.WeakValueDictionary[int, Board]" = weakref.WeakValueDictionary()


class Board(ctypes.Structure):
    """The card's bytes are as they were at the latest step, or as the worker became idle."""

    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]

    def read_memory(self, device: torch.device) -> None:
        if device != CPU:
            self.allocated, self.reserved = allocator.allocated(device), allocator.reserved(device)
            self.free, self.total = torch.accelerator.get_memory_info(device)


def create(config: Any) -> Board | None:
    """Ray's workers may be on other hosts, so they get none."""
    if config.distributed_executor_backend == "ray":
        return None
    descriptor = os.memfd_create("lowvram-status")
    os.ftruncate(descriptor, ctypes.sizeof(Board))
    board = _boards[descriptor] = Board.from_buffer(mmap.mmap(descriptor, 0))
    weakref.finalize(board, os.close, descriptor)
    config.additional_config = {**config.additional_config, _KEY: f"/proc/{os.getpid()}/fd/{descriptor}"}
    return board


def open_in_worker(config: Any, is_first: bool) -> Board:
    """A worker that nobody listens to gets one of its own."""
    path = config.additional_config.get(_KEY)
    if path is None or not is_first:
        return Board()
    with open(path, "r+b") as file:
        return Board.from_buffer(mmap.mmap(file.fileno(), 0))


def latest() -> Board | None:
    """That of this process's engine."""
    return next(reversed(list(_boards.values())), None)
