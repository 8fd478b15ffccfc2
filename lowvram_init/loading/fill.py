"""Give weights their memory and their values."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.reader import Reader
from lowvram_init.loading.chunks import ChunkLoader, SliceJob
from lowvram_init.model.model import Weight, WeightSlice, as_rows
from lowvram_init.model.skeleton import replace_data
from lowvram_init.quant.formats import Format
from lowvram_init.quant.torchao_engine import TorchaoScheme, plain_tensors
from lowvram_init.system import host_memory
from lowvram_init.system.device import CPU


class WeightPlacement(NamedTuple):
    weight: Weight
    device: torch.device
    mapped: bool = False  # only where `stored_whole` allows it


def final_bytes(weight: Weight, device: torch.device) -> int:
    if isinstance(weight.scheme, TorchaoScheme):
        return weight.scheme.nbytes(weight.tensor, device)
    return weight.tensor.numel() + 4 * len(weight.tensor) if weight.scheme else weight.tensor.nbytes


def stored_whole(weight: Weight) -> list[StoredTensor] | None:
    """The ranges of the file that are the weight's final tensors (values, or codes and scales), if there are such."""
    sources, tensor = weight.sources, weight.tensor
    if not sources or len(sources) < len(weight.slices) or weight.padded or weight.delta or not weight.is_parameter:
        return None
    if any(source.format != (weight.scheme.name if weight.scheme else None) for source in sources):
        return None
    wanted = [(weight.slices, tuple(tensor.shape), torch.int8 if weight.scheme else tensor.dtype)]
    if weight.scheme:
        wanted.append(([_scales_of(weight_slice) for weight_slice in weight.slices], (len(tensor), 1), torch.float32))
    ranges = [_one_range(*entry) for entry in wanted]
    return [found for found in ranges if found] if all(ranges) and tensor.is_contiguous() else None


def _scales_of(weight_slice: WeightSlice) -> WeightSlice:
    assert isinstance(weight_slice.source, StoredTensor) and weight_slice.source.scales
    return WeightSlice(
        weight_slice.source.scales, weight_slice.rows, 1, 1, weight_slice.source_row, 0, weight_slice.target_row
    )


def _one_range(slices: Sequence[WeightSlice], shape: tuple[int, ...], dtype: torch.dtype) -> StoredTensor | None:
    spans = []
    for weight_slice in slices:
        source = weight_slice.source
        assert isinstance(source, StoredTensor)
        if source.dtype != dtype or not weight_slice.columns == weight_slice.row_length == as_rows(shape)[1]:
            return None
        start = source.offset + weight_slice.source_row * weight_slice.row_length * dtype.itemsize
        spans.append((source, start, start + weight_slice.read_bytes))
    joined = all(a.path == b.path and end == start for (a, _, end), (b, start, _) in itertools.pairwise(spans))
    first, start, _ = spans[0]
    return dataclasses.replace(first, offset=start, shape=shape) if joined and not start % dtype.itemsize else None


def final_tensors(weight: Weight) -> list[Tensor]:
    """The plain tensors that hold a loaded weight."""
    scales = [weight.layer.get_parameter("weight_scale")] if isinstance(weight.scheme, Format) else []
    return [*plain_tensors(weight.tensor), *scales]


def bytes_to_read(order: WeightPlacement, trusted: bool) -> int:
    if order.weight.scheme and not order.weight.slices:
        return order.weight.tensor.nbytes
    return 0 if order.mapped and trusted else sum(weight_slice.read_bytes for weight_slice in order.weight.slices)


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, zeroed: bool) -> Tensor:
    tensor = host_memory.empty(shape, dtype) if device == CPU else torch.empty(shape, dtype=dtype, device=device)
    return tensor.zero_() if zeroed else tensor


class Filler:
    def __init__(self, reader: Reader, stream: ChunkLoader, device: torch.device, trusted: bool = False) -> None:
        """`trusted` files were checked when they were exported, so mapping them reads nothing."""
        self._reader, self._stream, self._device, self._trusted = reader, stream, device, trusted
        self.errors: dict[Weight, float] = {}

    def fill(self, orders: Sequence[WeightPlacement]) -> None:
        """Fill all that can stream in one pass over the files, then the others one at a time."""
        self._fill_together([order for order in orders if not _needs_whole_layer(order.weight)])
        for order in orders:
            if _needs_whole_layer(order.weight):
                self._fill_through_whole_layer(order)

    def _fill_together(self, orders: Sequence[WeightPlacement]) -> None:
        jobs = [(order.weight, *self._prepare(order)) for order in orders]
        self._stream.run([task for _, _, tasks in jobs for task in tasks])
        for weight, tensors, tasks in jobs:
            _install(weight, tensors)
            if weight.scheme:
                self.errors[weight] = max((task.error for task in tasks), default=0.0)

    def _prepare(self, order: WeightPlacement) -> tuple[list[Tensor], list[SliceJob]]:
        weight, tensor = order.weight, order.weight.tensor
        if order.mapped:
            checks = [] if self._trusted else [SliceJob(weight_slice, None) for weight_slice in weight.slices]
            return [self._reader.map(found) for found in stored_whole(weight) or ()], checks
        if not isinstance(weight.scheme, Format):
            if not weight.slices and not tensor.is_meta:
                return [tensor.detach().to(order.device)], []
            values = _empty(tensor.shape, tensor.dtype, order.device, weight.padded)
            return [values], _copies(weight, values)
        codes = _empty(tensor.shape, torch.int8, order.device, weight.padded)
        scales = _empty((len(tensor), 1), torch.float32, order.device, weight.padded)
        tasks = []
        for weight_slice in weight.slices or [WeightSlice.whole(tensor.detach())]:
            if isinstance(weight_slice.source, StoredTensor) and weight_slice.source.format:
                tasks += [SliceJob(weight_slice, codes), SliceJob(_scales_of(weight_slice), scales)]
            else:
                tasks.append(SliceJob(weight_slice, codes, scales, weight.scheme, weight.name))
        return [codes, scales], tasks

    def _fill_through_whole_layer(self, order: WeightPlacement) -> None:
        weight = order.weight
        values = weight.tensor.detach()
        if weight.slices:
            values = _empty(values.shape, values.dtype, CPU, weight.padded)
            self._stream.run(_copies(weight, values))
        if weight.delta:
            values.add_(weight.delta().to(CPU, values.dtype))
        if isinstance(weight.scheme, TorchaoScheme):
            weight.tensor = weight.layer.weight = weight.scheme.quantize(values.to(self._device))
            for inner in plain_tensors(weight.tensor):
                inner.data = inner.data.to(order.device)
            return
        twin = dataclasses.replace(weight, slices=[WeightSlice.whole(values)], delta=None)
        self._fill_together([WeightPlacement(twin, order.device)])
        if twin in self.errors:
            self.errors[weight] = self.errors.pop(twin)


def _needs_whole_layer(weight: Weight) -> bool:
    return weight.delta is not None or isinstance(weight.scheme, TorchaoScheme)


def _copies(weight: Weight, values: Tensor) -> list[SliceJob]:
    # A buffer may be a mask of infinities.
    target = values.view(as_rows(values.shape))
    return [
        SliceJob(weight_slice, target, label=weight.name, must_be_finite=weight.is_parameter)
        for weight_slice in weight.slices
    ]


def _install(weight: Weight, tensors: Sequence[Tensor]) -> None:
    values = tensors[0]
    if values.stride() != weight.tensor.stride() and not weight.tensor.is_contiguous():  # such as channels-last
        values = torch.empty_like(weight.tensor, device=values.device).copy_(values)
    if weight.tensor.is_meta or weight.scheme:
        replace_data(weight.tensor, values)
    else:
        weight.tensor.data = values
    if weight.scheme:
        weight.layer.register_parameter("weight_scale", nn.Parameter(tensors[1], requires_grad=False))
    weight.slices = [
        weight_slice for weight_slice in weight.slices if isinstance(weight_slice.source, StoredTensor)
    ]  # free what was in memory
