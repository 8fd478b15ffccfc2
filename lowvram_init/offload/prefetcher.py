"""Copy groups into two card buffers on a side stream, in step with the kernels that read them."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.offload import staging
from lowvram_init.offload.readers import Readers, Upload
from lowvram_init.offload.segments import Segment, Transfer
from lowvram_init.system import device as devices
from lowvram_init.system.streams import Mark, Streams


@dataclass(eq=False)
class _Slot:
    buffer: Tensor
    free: Mark  # After this, no kernel reads the buffer.
    group: Transfer | None = None
    upload: Upload | None = None  # of `group`


class Prefetcher:
    """Fills one card buffer while kernels read the other.

    `prefetch` only hands the group to the readers, so the caller goes on to queue the current block's kernels.
    `acquire` waits until the group's copies are queued, and makes the compute stream wait for them to end.
    """

    def __init__(self, device: torch.device, streams: Streams | None = None) -> None:
        self._device = device
        self.streams = streams or Streams(device)
        self.readers = Readers(device, self.streams)
        self._slots: list[_Slot] = []  # The one used last comes first.
        self.moved: dict[str, int] = {}  # bytes, by group
        _living.add(self)

    @property
    def nbytes(self) -> int:
        return sum(len(slot.buffer) for slot in self._slots)

    def resize(self, size: int) -> None:
        """Make the buffers `size` bytes long together, and forget what they held and what was read ahead."""
        self._forget()
        self.readers.cancel_all()
        if self.nbytes == size:
            return
        self.streams.host_waits(self.streams.mark_copies())  # A prefetch may still be writing to the old ones.
        self._slots = []
        buffers = [torch.empty(size // 2, dtype=torch.uint8, device=self._device) for _ in range(2 if size else 0)]
        # New memory may have been another tensor's, whose kernels are still queued.
        self._slots = [_Slot(buffer, self.streams.mark_compute()) for buffer in buffers]

    def close(self) -> None:
        """Give up the card buffers, the ring and the threads, until they are next needed."""
        self.resize(0)
        self.readers.close()

    def prefetch(self, group: Transfer) -> None:
        """Start copying into the buffer that was not used last."""
        if any(slot.group is group for slot in self._slots):
            return
        slot = self._slots[1]
        with self._forgetting_on_error():
            slot.group = None
            if slot.upload is not None:
                self.readers.cancel(slot.upload)
            slot.upload = self._start(group, _places(group, slot.buffer), after=slot.free)
            slot.group = group
        self._count(group)

    def acquire(self, group: Transfer) -> Tensor:
        """The buffer that holds `group`, for the kernels that are queued from now until `release`."""
        self.prefetch(group)
        if self._slots[1].group is group:
            self._slots.reverse()
        slot = self._slots[0]
        if slot.upload is not None:
            with self._forgetting_on_error():
                self.streams.compute_waits(self.readers.finish(slot.upload))
        return slot.buffer

    def release(self) -> None:
        if self._slots:
            self._slots[0].free = self.streams.mark_compute()

    def onload(self, group: Transfer, following: Sequence[Transfer] = ()) -> Tensor:
        """A buffer of its own that holds `group`, for the kernels that are queued from now on."""
        buffer = torch.empty(group.nbytes, dtype=torch.uint8, device=self._device)
        self.fill(group, _places(group, buffer), following)
        self._count(group)
        return buffer

    def fill(self, group: Transfer, targets: Sequence[Tensor], following: Sequence[Transfer] = ()) -> None:
        """Copy each segment into new card memory, for the kernels that are queued from now on."""
        with self._forgetting_on_error():
            upload = self._start(group, targets, after=self.streams.mark_compute())
            self.readers.read_ahead(following)
            self.streams.compute_waits(self.readers.finish(upload))

    def copy_down(self, data: Tensor, segments: Sequence[Segment]) -> None:
        """Into pinned segments. The kernels wait for it: holding `data` through the next block would raise the peak."""
        self.streams.copies_wait(self.streams.mark_compute())
        for offset, target, _ in segments:
            assert isinstance(target, Tensor)
            self.streams.copy(target, data[offset : offset + len(target)])
        self.streams.compute_waits(self.streams.mark_copies())

    def staged_down(self, data: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Its bytes on the host, a part at a time, each with its offset. A part is good until the next is asked for."""
        self.streams.copies_wait(self.streams.mark_compute())
        stage = staging.stage_buffer(len(data))
        for start in range(0, len(data), len(stage)):
            part = data[start : start + len(stage)]
            self.streams.copy(stage[: len(part)], part)
            self.streams.host_waits(self.streams.mark_copies())
            yield start, stage[: len(part)]

    def _start(self, group: Transfer, targets: Sequence[Tensor], after: Mark) -> Upload:
        with devices.profiled(f"transfer.{group.name}"):
            self.streams.copies_wait(after)
            return self.readers.start(group, targets)

    @contextlib.contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """After a failed read or an interrupt, no reader goes on writing, and the next call reads its group again."""
        try:
            yield
        except BaseException:
            self.resize(self.nbytes)
            self.streams.compute_waits(self.streams.mark_copies())  # The targets may be about to be freed.
            raise

    def _count(self, group: Transfer) -> None:
        self.moved[group.name] = self.moved.get(group.name, 0) + group.nbytes

    def _forget(self) -> None:
        for slot in self._slots:
            slot.group = slot.upload = None

    def _replace_readers(self) -> None:
        self._forget()
        self.readers.abandon()
        self.readers = Readers(self._device, self.streams)


def _places(group: Transfer, buffer: Tensor) -> list[Tensor]:
    return [buffer[offset : offset + data.nbytes] for offset, data, _ in group.segments]


def _after_fork() -> None:
    """A child has none of the threads, and would wait for their reads for ever."""
    for prefetcher in _living:
        prefetcher._replace_readers()


_living: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
