"""Copy groups into two card buffers on a side stream, in step with the kernels that read them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.offload.state import OffloadState, copy_bytes
from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

STAGE_BYTES = 16 * MIB
Mark = Any  # an event


class Queues:
    """The compute stream, the copy stream and the host: all that the prefetcher asks of the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = torch.Stream(device)

    def copy(self, target: Tensor, source: Tensor) -> None:
        with self._copies:
            target.copy_(source, non_blocking=True)

    def stage(self, target: Tensor, source: Tensor | StoredTensor, start: int) -> None:
        copy_bytes(target, source, start)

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


@dataclass(eq=False)
class _Slot:
    buffer: Tensor
    free: Mark  # after this, nothing reads the buffer
    ready: Mark = None  # after this, the buffer holds `group`
    group: OffloadState | None = None


class Prefetcher:
    """Fills one buffer while kernels read the other."""

    def __init__(self, device: torch.device, queues: Queues | None = None) -> None:
        self._device = device
        self._queues = queues or Queues(device)
        self._slots: list[_Slot] = []  # the one used last comes first
        self._stages: list[_Slot] = []
        self.moved: dict[str, int] = {}  # bytes, by group

    @property
    def nbytes(self) -> int:
        return sum(len(slot.buffer) for slot in self._slots)

    def resize(self, size: int) -> None:
        """Make the buffers `size` bytes long together, and forget what they held."""
        if self.nbytes == size:
            for slot in self._slots:
                slot.group = None
            return
        self._queues.host_waits(self._queues.mark_copies())  # a prefetch may still be writing to the old ones
        self._slots = []
        buffers = [torch.empty(size // 2, dtype=torch.uint8, device=self._device) for _ in range(2 if size else 0)]
        # New memory may have been another tensor's, whose kernels are still queued.
        self._slots = [_Slot(buffer, self._queues.mark_compute()) for buffer in buffers]

    def prefetch(self, group: OffloadState) -> None:
        """Start copying into the buffer that was not used last."""
        if any(slot.group is group for slot in self._slots):
            return
        slot = self._slots[1]
        slot.group = None
        with devices.profiled(f"transfer.{group.name}"):
            self._queues.copies_wait(slot.free)
            for offset, data in group.segments:
                target = slot.buffer[offset : offset + data.nbytes]
                if group.pinned and isinstance(data, Tensor):
                    self._queues.copy(target, data)
                else:
                    self._copy_through_stages(target, data)
        slot.group, slot.ready = group, self._queues.mark_copies()
        self.moved[group.name] = self.moved.get(group.name, 0) + group.nbytes

    def acquire(self, group: OffloadState) -> Tensor:
        """The buffer that holds `group`, for the kernels that are queued from now until `release`."""
        self.prefetch(group)
        if self._slots[1].group is group:
            self._slots.reverse()
        self._queues.compute_waits(self._slots[0].ready)
        return self._slots[0].buffer

    def release(self) -> None:
        if self._slots:
            self._slots[0].free = self._queues.mark_compute()

    def _copy_through_stages(self, target: Tensor, source: Tensor | StoredTensor) -> None:
        """Only pinned memory copies in the background, so pageable bytes and a file's pass through some."""
        self._stages = self._stages or [_Slot(_stage_buffer(), self._queues.mark_copies()) for _ in range(2)]
        for start in range(0, len(target), STAGE_BYTES):
            part = target[start : start + STAGE_BYTES]
            self._stages.reverse()
            stage = self._stages[0]
            self._queues.host_waits(stage.free)
            self._queues.stage(stage.buffer[: len(part)], source, start)
            self._queues.copy(part, stage.buffer[: len(part)])
            stage.free = self._queues.mark_copies()


def _stage_buffer() -> Tensor:
    pinned = allocator.pinned_bytes(STAGE_BYTES)
    return host_memory.empty([STAGE_BYTES], torch.uint8) if pinned is None else pinned
