"""One thread's work with a card: it reads the next chunk while the last goes up, is quantized and comes down."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.loading.host_worker import HostWorker, as_matrix
from lowvram_init.loading.jobs import Chunk, own_columns, relative_error
from lowvram_init.offload.segments import PinnedTensor
from lowvram_init.quant.formats import Format
from lowvram_init.system import allocator, huge_pages
from lowvram_init.system.sizes import MIB
from lowvram_init.system.streams import Mark, Streams

FINDINGS = 3  # for each job: the magnitudes of its least and its greatest value, and its relative error
_LARGEST_PINNED_STAGE = 64 * MIB  # a larger chunk is a whole computed tensor, and rare


@dataclass(eq=False)
class _Buffer:
    data: Tensor | None = None
    free: Mark = None  # after this, nothing reads it


class CardWorker:
    """Queues chunks on its streams. It waits only to use a host buffer again, for the copy out of that buffer."""

    def __init__(self, device: torch.device, up: Streams, down: Streams, host: HostWorker) -> None:
        self._device, self.up, self._down, self._host = device, up, down, host
        self._compute = torch.accelerator.current_stream(device)
        self.release()

    def computing(self) -> contextlib.AbstractContextManager[object]:
        """A new thread starts on the default stream, and the load may have been called on another."""
        return self._compute

    def release(self) -> None:
        """No stream may still be using its memory."""
        self._stages = [_Buffer(), _Buffer()]  # on the host; the one used last comes first
        self._arrival, self._wide = _Buffer(), _Buffer()  # on the card: a chunk as it is stored, and in float32
        self._results: Sequence[Tensor] = ()  # of the last chunk, held until they are down
        self._unsent: list[tuple[Tensor, Tensor]] = []  # targets on the host, each with its part of the results
        self._encoded: Mark = None

    def begin(self) -> None:
        """The targets may have been other tensors' memory, or be waiting for their zeros."""
        self.up.copies_wait(self.up.mark_compute())

    def end(self) -> None:
        """From here on, the compute stream comes after all of this worker's copies."""
        self._retire_results()
        self.up.compute_waits(self.up.mark_copies())

    def copy(self, chunk: Chunk) -> None:
        """To a target on the card. The values are checked on the host."""
        box = chunk.job.slice.box
        target = chunk.rows_of(chunk.job.targets[0])[:, box.column : box.column + box.columns]
        staged = self._next_stage(chunk.rows, box.columns, target.dtype)
        self._host.checked(chunk, into=staged)
        if target.is_contiguous():
            self._send_up(target, staged)
        else:
            self._pass_up(target, staged)

    def encode(self, chunk: Chunk, format: Format, findings: Tensor) -> None:
        """What the host would have to wait for goes into the job's `findings`, on the card."""
        staged = self._read(chunk)
        wide = self._on_card(self._wide, len(staged), staged.shape[1], torch.float32)
        self._pass_up(wide, staged)
        torch.maximum(findings[:2], torch.stack(wide.aminmax()).abs_(), out=findings[:2])
        wide.nan_to_num_(0, 0, 0)  # the load will be refused, but until then a format may use values as indices
        self._retire_results()
        sample = chunk.sample
        exact = wide[sample].clone() if sample else None
        made = format.encode(wide)
        if sample and exact is not None:
            findings[2].copy_(relative_error(format, exact, made, sample))
        self._store(chunk, own_columns(format, chunk.job.slice, made))

    def _read(self, chunk: Chunk) -> Tensor:
        part = chunk.job.slice
        if isinstance(part.source, StoredTensor) and part.source.is_plain:
            return self._host.read(chunk, into=self._next_stage(chunk.rows, part.row_length, part.source.dtype))
        rows = self._host.read(chunk)
        return self._next_stage(chunk.rows, part.row_length, rows.dtype).copy_(rows)

    def _next_stage(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        self._stages.reverse()
        stage, size = self._stages[0], rows * columns * dtype.itemsize
        if stage.free is not None:
            self.up.host_waits(stage.free)
        if stage.data is None or stage.data.nbytes < size:
            stage.data = None
            stage.data = _stage_buffer(size)
        return as_matrix(stage.data, rows, columns, dtype)

    def _on_card(self, buffer: _Buffer, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if buffer.data is None or buffer.data.nbytes < size:
            buffer.data = None
            buffer.data = torch.empty(size, dtype=torch.uint8, device=self._device)
            buffer.free = self.up.mark_compute()
        return as_matrix(buffer.data, rows, columns, dtype)

    def _send_up(self, target: Tensor, staged: Tensor) -> Mark:
        self.up.copy(target, staged)
        self._stages[0].free = self.up.mark_copies()
        return self._stages[0].free

    def _pass_up(self, target: Tensor, staged: Tensor) -> None:
        """Through a buffer on the card, for a target with another dtype or layout."""
        arrival = self._on_card(self._arrival, len(staged), staged.shape[1], staged.dtype)
        self.up.copies_wait(self._arrival.free)
        self.up.compute_waits(self._send_up(arrival, staged))
        target.copy_(arrival)
        self._arrival.free = self.up.mark_compute()

    def _store(self, chunk: Chunk, results: Sequence[Tensor]) -> None:
        for target, result in zip(chunk.job.targets, results, strict=True):
            if isinstance(target, PinnedTensor):
                self._unsent += target.paired(chunk.top, result.to(target.dtype))
            elif target.is_cpu:
                self._unsent.append((chunk.rows_of(target), result.to(target.dtype)))
            else:
                chunk.rows_of(target).copy_(result)
        if self._unsent:
            self._results, self._encoded = [part for _, part in self._unsent], self.up.mark_compute()
        # A copy into pageable memory holds up this thread, so it is left until the next chunk is on its way.
        if isinstance(chunk.job.targets[0], PinnedTensor):
            self._send_down()

    def _send_down(self) -> None:
        if self._unsent:
            self._down.copies_wait(self._encoded)
            for target, source in self._unsent:
                self._down.copy(target, source)
            self._unsent = []

    def _retire_results(self) -> None:
        """`record_stream` would free them at no known time, and so lift the bound on scratch memory."""
        if self._results:
            self._send_down()
            self._down.compute_waits(self._down.mark_copies())
            self._results = ()


def _stage_buffer(size: int) -> Tensor:
    whole = 1 << (size - 1).bit_length()  # the allocator takes this much in any case
    pinned = allocator.pinned_bytes(whole) if size <= _LARGEST_PINNED_STAGE else None
    return huge_pages.empty([size], torch.uint8) if pinned is None else pinned
