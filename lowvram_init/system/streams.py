"""A side stream for copies, and the events that order it against the kernels and the host."""

from typing import Any

import torch
from torch import Tensor

Mark = Any  # an event


class Streams:
    """A copy stream of its own, the calling thread's compute stream, and the host. Any thread may use it.

    All card memory is allocated on the compute stream, because the allocator keeps a separate cache for each stream.
    It reuses a freed block at once, so the copy stream must wait for the compute stream before it touches new memory,
    and the compute stream must wait for the copies before that memory is freed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = torch.Stream(device)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Both are contiguous and of one dtype, or PyTorch would allocate a temporary on the copy stream."""
        # A stream object remembers which stream to go back to, so threads cannot enter the same one.
        stream = self._copies
        with torch.Stream(stream.stream_id, stream.device_index, stream.device_type):
            target.copy_(source, non_blocking=True)

    def mark_copies(self) -> Mark:
        return self._copies.record_event()

    def mark_compute(self) -> Mark:
        return torch.accelerator.current_stream(self._device).record_event()

    def copies_wait(self, mark: Mark) -> None:
        self._copies.wait_event(mark)

    def compute_waits(self, mark: Mark) -> None:
        torch.accelerator.current_stream(self._device).wait_event(mark)

    def host_waits(self, mark: Mark) -> None:
        mark.synchronize()
