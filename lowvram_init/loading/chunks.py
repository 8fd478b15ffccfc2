"""Move checkpoint rows into their tensors, quantizing on the way.

Each worker takes the next chunk in file order, reads it into its own reused buffer and converts it. So one worker's
reading overlaps the others' arithmetic, and no unquantized layer is ever held whole.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.reader import Reader, memory_of
from lowvram_init.errors import CheckpointError
from lowvram_init.model.model import WeightSlice
from lowvram_init.quant import fused
from lowvram_init.quant.formats import Format
from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

CARD_SCRATCH = 112 * MIB  # for all workers together
_CPU_CHUNK = 1 << 20  # elements: few enough to stay in the cache between reading and converting
_SCRATCH_PER_ELEMENT = 9  # the stored value, its float32 copy and its code
_MOST_WORKERS = 8
_SAMPLED_ROWS = 16


@dataclass(eq=False)
class SliceJob:
    """With a `format`, `target` takes codes. With no `target`, the rows are only checked."""

    weight_slice: WeightSlice
    target: Tensor | None
    scales: Tensor | None = None
    format: Format | None = None
    label: str = ""
    must_be_finite: bool = True
    error: float = 0.0  # set by the stream: the relative error of quantizing, on a sample of rows
    quantizer: fused.Quantizer | None = None  # set by the stream, where the fused loop can do the task


class _Buffers:
    """One worker's reused memory."""

    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self._held: dict[tuple[str, torch.device], Tensor] = {}

    def get(self, use: str, device: torch.device, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        return self.reserve(use, device, size)[:size].view(dtype).view(rows, columns)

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
    def __init__(
        self,
        reader: Reader,
        device: torch.device = devices.CPU,
        card_scratch: int = CARD_SCRATCH,
        progress: Callable[[int], object] = lambda count: None,
    ) -> None:
        """Rows are quantized on `device`, wherever they are bound for."""
        self._reader, self._device, self._progress = reader, device, progress
        on_card = device != devices.CPU
        count = max(2, min(len(os.sched_getaffinity(0)), 4 if on_card else _MOST_WORKERS))
        self._buffers = [_Buffers(pin=on_card) for _ in range(count)]
        self._chunk = min(card_scratch, CARD_SCRATCH) // count // _SCRATCH_PER_ELEMENT if on_card else _CPU_CHUNK

    def run(self, tasks: Sequence[SliceJob]) -> None:
        for task in tasks:  # compiled here, once, and not by every worker at the same time
            task.quantizer = self._fused(task)
        chunks = self._chunks(sorted(tasks, key=_file_order))
        lock, stop = threading.Lock(), threading.Event()
        errors: list[BaseException] = []

        def work(buffers: _Buffers) -> None:
            torch.set_num_threads(1)  # the workers are the parallelism
            try:
                while not stop.is_set():
                    with lock:
                        chunk = next(chunks, None)
                    if chunk is None:
                        return
                    self._convert(buffers, *chunk)
            except BaseException as error:
                errors.append(error)
                stop.set()

        threads_before = torch.get_num_threads()
        workers = [threading.Thread(target=work, args=(own,), name="lowvram-stream") for own in self._buffers[1:]]
        devices.synchronize(self._device)  # the workers use the default stream, and the caller may not
        try:
            for worker in workers:
                worker.start()
            work(self._buffers[0])
            for worker in workers:
                worker.join()
        except BaseException as error:
            errors.insert(0, error)
        finally:
            stop.set()
            for worker in workers:
                if worker.ident is not None:
                    worker.join()
            torch.set_num_threads(threads_before)
        if errors:
            chunks.close()  # the traceback reaches both, and would keep their card memory
            for buffers in self._buffers:
                buffers.release()
            raise errors[0]
        devices.synchronize(self._device)

    def _chunks(self, tasks: Sequence[SliceJob]) -> Generator[tuple[SliceJob, int, int], None, None]:
        for task in tasks:
            weight_slice = task.weight_slice
            step = max(1, self._chunk // max(1, weight_slice.row_length))
            for start in range(0, weight_slice.rows if weight_slice.columns else 0, step):
                count = min(step, weight_slice.rows - start)
                self._progress(count * weight_slice.row_length * weight_slice.source.dtype.itemsize)
                yield task, start, count

    def _fused(self, task: SliceJob) -> fused.Quantizer | None:
        weight_slice = task.weight_slice
        whole_rows = weight_slice.columns == weight_slice.row_length and not weight_slice.columns % fused.LANES
        if task.format is None or self._device != devices.CPU or not whole_rows:
            return None
        return fused.quantizer(task.format, weight_slice.source.dtype)

    def _read(
        self, buffers: _Buffers, weight_slice: WeightSlice, start: int, count: int, into: Tensor | None = None
    ) -> Tensor:
        first = weight_slice.source_row + start
        if isinstance(weight_slice.source, Tensor):
            rows = weight_slice.source.detach().reshape(-1, weight_slice.row_length)[first : first + count].contiguous()
            return rows if into is None else into.copy_(rows)
        if into is None:
            into = buffers.get("read", devices.CPU, count, weight_slice.row_length, weight_slice.source.dtype)
        self._reader.read_into(
            memory_of(into), weight_slice.source, first * weight_slice.row_length * weight_slice.source.dtype.itemsize
        )
        return into

    def _convert(self, buffers: _Buffers, task: SliceJob, start: int, count: int) -> None:
        weight_slice, target = task.weight_slice, task.target
        if task.quantizer and start and isinstance(weight_slice.source, StoredTensor):
            self._quantize_by_address(buffers, task, task.quantizer, weight_slice.source, start, count)
            return
        rows = slice(weight_slice.target_row + start, weight_slice.target_row + start + count)
        if target is not None:
            target = target[rows, weight_slice.target_column : weight_slice.target_column + weight_slice.columns]
        if task.format is not None and target is not None and task.scales is not None:
            self._quantize(buffers, task, task.format, start, target, task.scales[rows])
            return
        same = (
            target is not None
            and target.dtype == weight_slice.source.dtype
            and weight_slice.columns == weight_slice.row_length
        )
        direct = target if same and target is not None and target.is_cpu and target.is_contiguous() else None
        values = _columns(weight_slice, self._read(buffers, weight_slice, start, count, direct))
        if target is not None and direct is None:
            if target.dtype != values.dtype:
                values = buffers.get("cast", devices.CPU, count, weight_slice.columns, target.dtype).copy_(values)
            target.copy_(values)
        if task.must_be_finite and values.is_floating_point() and not all_finite(values):
            raise non_finite(weight_slice.source, task.label, values.dtype)

    def _quantize_by_address(
        self,
        buffers: _Buffers,
        task: SliceJob,
        quantizer: fused.Quantizer,
        source: StoredTensor,
        start: int,
        count: int,
    ) -> None:
        """With no torch operator: on chunks this small, dispatching a few takes a fifth of the time."""
        assert task.target is not None and task.scales is not None
        weight_slice, row = task.weight_slice, task.weight_slice.target_row + start
        row_bytes = weight_slice.row_length * source.dtype.itemsize
        buffer = buffers.reserve("read", devices.CPU, count * row_bytes)
        self._reader.read_into(
            memory_of(buffer)[: count * row_bytes], source, (weight_slice.source_row + start) * row_bytes
        )
        codes, scales = task.target.data_ptr() + row * weight_slice.columns, task.scales.data_ptr() + 4 * row
        if not quantizer(buffer.data_ptr(), codes, scales, count, weight_slice.columns):
            raise non_finite(source, task.label, source.dtype)

    def _quantize(
        self, buffers: _Buffers, task: SliceJob, format: Format, start: int, codes: Tensor, out: Tensor
    ) -> None:
        weight_slice, device, count = task.weight_slice, self._device, len(codes)
        rows = self._read(buffers, weight_slice, start, count)
        if task.quantizer:
            task.quantizer(rows.data_ptr(), codes.data_ptr(), out.data_ptr(), count, weight_slice.columns)
            scales, made = out, codes
        else:
            if device != devices.CPU:
                rows = buffers.get("stored", device, count, weight_slice.row_length, rows.dtype).copy_(rows)
            wide = buffers.get("wide", device, count, weight_slice.row_length, torch.float32).copy_(rows)
            scales = format.scales(wide)  # over the whole row, so that every tensor-parallel rank agrees
            made = (
                codes
                if codes.device == device
                else buffers.get("codes", device, count, weight_slice.columns, torch.int8)
            )
            format.encode_(_columns(weight_slice, wide), scales, made)
            out.copy_(scales)
            if made is not codes:
                codes.copy_(made)
        if not math.isfinite(scales.max().item()):
            raise non_finite(weight_slice.source, task.label, weight_slice.source.dtype)
        if start == 0:
            sample = slice(None, None, -(-count // _SAMPLED_ROWS))
            exact = _columns(weight_slice, rows)[sample].float()
            miss = format.dequantize(made[sample], scales[sample], torch.float32).sub_(exact)
            task.error = (miss.norm() / exact.norm().clamp_min(1e-30)).item()


def _columns(weight_slice: WeightSlice, rows: Tensor) -> Tensor:
    return rows[:, weight_slice.source_column : weight_slice.source_column + weight_slice.columns]


def _file_order(task: SliceJob) -> tuple[str, int, int]:
    source = task.weight_slice.source
    return (
        (str(source.path), source.offset, task.weight_slice.source_row)
        if isinstance(source, StoredTensor)
        else ("", 0, 0)
    )


def all_finite(values: Tensor) -> bool:
    return not values.numel() or all(math.isfinite(extreme.item()) for extreme in values.aminmax())


def non_finite(source: StoredTensor | Tensor, label: str, dtype: torch.dtype) -> CheckpointError:
    where = f"{source.path}: tensor {source.name!r}" if isinstance(source, StoredTensor) else f"Tensor {label!r}"
    if dtype == torch.float16 and source.dtype != dtype:
        return CheckpointError(f"{where} holds NaN, infinity or values too large for float16. Try bfloat16.")
    return CheckpointError(f"{where} holds NaN or infinity. Download the file again, or use another checkpoint.")
