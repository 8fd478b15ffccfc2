"""Move checkpoint rows into their tensors, quantizing on the way.

Each worker takes the next chunk in file order, reads it into its own reused buffer and converts it. So one worker's
reading overlaps the others' arithmetic, and a layer that is quantized by rows is never held whole.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import memory_of
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.checkpoints import non_finite
from lowvram_init.model.model import WeightSlice
from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.base import DirectEncoder, all_finite
from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

CARD_SCRATCH = 112 * MIB  # for all workers together
_CPU_CHUNK = 1 << 20  # elements: few enough to stay in the cache between reading and converting
_MOST_WORKERS = 8
_SAMPLED_ROWS = 16


@dataclass(frozen=True, eq=False)
class SliceJob:
    """Copy a slice into one matrix, or encode it into the tensors of a `format`. With no targets, only check it."""

    slice: WeightSlice
    targets: Sequence[Tensor] = ()
    format: Format | None = None
    label: str = ""
    is_finite: Callable[[Tensor], bool] | None = all_finite  # None where infinities are legal


class _Chunk(NamedTuple):
    job: SliceJob
    start: int  # among the slice's rows
    rows: int
    encoder: DirectEncoder | None

    @property
    def targets(self) -> list[Tensor]:
        top = self.job.slice.box.row + self.start
        return [target[top : top + self.rows] for target in self.job.targets]


class _Buffers:
    """One worker's reused memory."""

    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self._held: dict[tuple[str, torch.device], Tensor] = {}

    def get(self, use: str, device: torch.device, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        return self.reserve(use, device, size)[:size].view(dtype).view(rows, columns)

    def copy_of(self, values: Tensor, use: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.get(use, device, values.shape[0], values.shape[1], dtype).copy_(values)

    def reserve(self, use: str, device: torch.device, size: int) -> Tensor:
        """At least `size` bytes."""
        key = (use, device)
        if key not in self._held or self._held[key].nbytes < size:
            self._held.pop(key, None)
            self._held[key] = self._allocate(use, device, size)
        return self._held[key]

    def release(self) -> None:
        self._held.clear()

    def _allocate(self, use: str, device: torch.device, size: int) -> Tensor:
        if device != devices.CPU:
            return torch.empty(size, dtype=torch.uint8, device=device)
        pinned = allocator.pinned_bytes(size) if self._pin and use == "read" else None
        return host_memory.empty([size], torch.uint8) if pinned is None else pinned


class ChunkLoader:
    """Runs slice jobs on a few threads, within a bound on scratch memory."""

    def __init__(
        self,
        device: torch.device = devices.CPU,
        card_scratch: int = CARD_SCRATCH,
        progress: Callable[[int], object] = lambda count: None,
    ) -> None:
        """Rows are quantized on `device`, wherever they are bound for."""
        self._device, self._progress = device, progress
        on_card = device != devices.CPU
        count = max(2, min(len(os.sched_getaffinity(0)), 4 if on_card else _MOST_WORKERS))
        self._buffers = [_Buffers(pin=on_card) for _ in range(count)]
        self._scratch = min(card_scratch, CARD_SCRATCH) // count if on_card else _CPU_CHUNK * Format.scratch_per_weight

    def run(self, jobs: Sequence[SliceJob]) -> dict[SliceJob, float]:
        """Gives the relative error of each job that quantized, on a sample of its rows."""
        encoders = {job: self._direct_encoder(job) for job in jobs}  # compiled here, not by every worker at once
        chunks = self._chunks(sorted(jobs, key=_file_order), encoders)
        lock, stop = threading.Lock(), threading.Event()
        failures: list[BaseException] = []
        errors: dict[SliceJob, float] = {}

        def work(buffers: _Buffers) -> None:
            torch.set_num_threads(1)  # the workers are the parallelism
            try:
                while not stop.is_set():
                    with lock:
                        chunk = next(chunks, None)
                    if chunk is None:
                        return
                    if (error := self._convert(buffers, chunk)) is not None:
                        errors[chunk.job] = error
            except BaseException as failure:
                failures.append(failure)
                stop.set()

        threads_before = torch.get_num_threads()
        workers = [threading.Thread(target=work, args=(own,), name="lowvram-chunks") for own in self._buffers[1:]]
        devices.synchronize(self._device)  # the workers use the default stream, and the caller may not
        try:
            for worker in workers:
                worker.start()
            work(self._buffers[0])
            for worker in workers:
                worker.join()
        except BaseException as failure:
            failures.insert(0, failure)
        finally:
            stop.set()
            for worker in workers:
                if worker.ident is not None:
                    worker.join()
            torch.set_num_threads(threads_before)
        if failures:
            for held in (encoders, errors):  # the traceback reaches all these, and would keep their card memory
                held.clear()
            chunks.close()
            for buffers in self._buffers:
                buffers.release()
            raise failures[0]
        devices.synchronize(self._device)
        return errors

    def _chunks(
        self, jobs: Sequence[SliceJob], encoders: dict[SliceJob, DirectEncoder | None]
    ) -> Generator[_Chunk, None, None]:
        for job in jobs:
            part, rows = job.slice, job.slice.box.rows
            step = self._scratch // (job.format or Format).scratch_per_weight // max(1, part.row_length)
            if _is_computed(part.source):  # each read would compute all of it
                step = rows
            for start in range(0, rows if part.box.columns else 0, max(1, step)):
                count = min(max(1, step), rows - start)
                self._progress(part.read_bytes * count // rows)
                yield _Chunk(job, start, count, encoders[job])

    def _direct_encoder(self, job: SliceJob) -> DirectEncoder | None:
        if job.format is None or self._device != devices.CPU or not job.slice.has_whole_rows:
            return None
        return job.format.direct_encoder(job.slice.source.dtype, job.slice.row_length)

    def _convert(self, buffers: _Buffers, chunk: _Chunk) -> float | None:
        format, source = chunk.job.format, chunk.job.slice.source
        if format is None:
            _copy(buffers, chunk)
            return None
        is_sampled = chunk.start == 0
        if chunk.encoder and not is_sampled and isinstance(source, StoredTensor) and source.is_plain:
            _encode_by_address(buffers, chunk, chunk.encoder, source)
            return None
        rows = _read(buffers, chunk)
        if chunk.encoder:
            made = _encode_in_place(chunk, chunk.encoder, rows)
        else:
            rows = rows if self._device == devices.CPU else buffers.copy_of(rows, "stored", self._device, rows.dtype)
            made = _encode(buffers, chunk, format, rows)
        return _sampled_error(format, rows, made) if is_sampled else None


def _is_computed(source: StoredTensor | Tensor) -> bool:
    return isinstance(source, StoredTensor) and any(tensor.compute for tensor in (source, *source.parts))


def _read(buffers: _Buffers, chunk: _Chunk, into: Tensor | None = None) -> Tensor:
    """Whole rows of the source, on the host."""
    part, source = chunk.job.slice, chunk.job.slice.source
    first = part.source_row + chunk.start
    if isinstance(source, Tensor):
        rows = source.detach().reshape(-1, part.row_length)[first : first + chunk.rows].contiguous()
    elif not source.is_plain:
        rows = source.read_rows(first, chunk.rows)
    else:
        rows = buffers.get("read", devices.CPU, chunk.rows, part.row_length, source.dtype) if into is None else into
        source.read_into(memory_of(rows), first * part.row_length * source.dtype.itemsize)
        return rows
    return rows if into is None else into.copy_(rows)


def _copy(buffers: _Buffers, chunk: _Chunk) -> None:
    job, part = chunk.job, chunk.job.slice
    target = chunk.targets[0][:, part.box.column : part.box.column + part.box.columns] if job.targets else None
    if target is not None and _can_read_into(target, part):
        values = _read(buffers, chunk, into=target)
    else:
        values = _read(buffers, chunk)[:, part.source_column : part.source_column + part.box.columns]
        if target is not None:
            if target.dtype != values.dtype:
                values = buffers.copy_of(values, "cast", devices.CPU, target.dtype)
            target.copy_(values)
    if job.is_finite and not job.is_finite(values):
        raise non_finite(part.source, job.label, values.dtype)


def _can_read_into(target: Tensor, part: WeightSlice) -> bool:
    return target.is_cpu and target.is_contiguous() and target.dtype == part.source.dtype and part.has_whole_rows


def _encode(buffers: _Buffers, chunk: _Chunk, format: Format, rows: Tensor) -> Sequence[Tensor]:
    """Whole rows are encoded and then sliced, so that every tensor-parallel rank agrees on their scales."""
    part = chunk.job.slice
    if not all_finite(rows):
        raise non_finite(part.source, chunk.job.label, rows.dtype)
    made = format.encode(buffers.copy_of(rows, "wide", rows.device, torch.float32))
    ranges = format.column_ranges(part.row_length, part.source_column, part.box.columns)
    for target, tensor, own in zip(chunk.targets, made, ranges, strict=True):
        for destination, columns in zip(target.split([len(columns) for columns in own], dim=1), own, strict=True):
            destination.copy_(tensor[:, columns.start : columns.stop])
    return made


def _encode_in_place(chunk: _Chunk, encoder: DirectEncoder, rows: Tensor) -> Sequence[Tensor]:
    targets = chunk.targets
    if not encoder(rows.data_ptr(), *(target.data_ptr() for target in targets), *rows.shape):
        raise non_finite(chunk.job.slice.source, chunk.job.label, rows.dtype)
    return targets


def _encode_by_address(buffers: _Buffers, chunk: _Chunk, encoder: DirectEncoder, source: StoredTensor) -> None:
    """With no torch operator: on chunks this small, dispatching a few takes a fifth of the time."""
    part = chunk.job.slice
    row, row_bytes = part.box.row + chunk.start, part.box.columns * source.dtype.itemsize
    buffer = buffers.reserve("read", devices.CPU, chunk.rows * row_bytes)
    source.read_into(memory_of(buffer)[: chunk.rows * row_bytes], (part.source_row + chunk.start) * row_bytes)
    addresses = (target.data_ptr() + row * target.stride(0) * target.element_size() for target in chunk.job.targets)
    if not encoder(buffer.data_ptr(), *addresses, chunk.rows, part.box.columns):
        raise non_finite(source, chunk.job.label, source.dtype)


def _sampled_error(format: Format, rows: Tensor, made: Sequence[Tensor]) -> float:
    sample = slice(None, None, -(-len(rows) // _SAMPLED_ROWS))
    exact = rows[sample].float()
    miss = format.decode([tensor[sample] for tensor in made], torch.float32).sub_(exact)
    return float(miss.norm() / exact.norm().clamp_min(1e-30))


def _file_order(job: SliceJob) -> tuple[str, int, int]:
    source = job.slice.source
    return (str(source.path), source.offset, job.slice.source_row) if isinstance(source, StoredTensor) else ("", 0, 0)
