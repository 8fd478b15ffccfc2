"""Give weights their memory and their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.loading.chunks import ChunkLoader, SliceJob
from lowvram_init.loading.layout import file_ranges, holders
from lowvram_init.model.model import Weight, WeightSlice
from lowvram_init.model.skeleton import replace_data
from lowvram_init.quant.formats.torchao import plain_tensors
from lowvram_init.system import host_memory
from lowvram_init.system.device import CPU


class WeightPlacement(NamedTuple):
    """Where one weight is loaded to."""

    weight: Weight
    device: torch.device
    mapped: bool = False  # as far as a file has its final bytes

    @property
    def ranges(self) -> list[StoredTensor | None]:
        return file_ranges(self.weight) if self.mapped else [None] * len(holders(self.weight))

    @property
    def bytes_to_read(self) -> int:
        weight = self.weight
        if weight.format and not weight.is_stored_quantized:
            return sum(part.read_bytes for part in weight.slices) or weight.like.nbytes
        pairs = enumerate(zip(holders(weight), self.ranges, strict=True))
        return sum(part.read_bytes for index, (own, found) in pairs if _is_read(index, found) for part in own.slices)


def _is_read(index: int, mapped: StoredTensor | None) -> bool:
    """Of a mapped export, only the scales are, and only where it has no checksums."""
    return mapped is None or not mapped.file.trusted or (index > 0 and mapped.file.checksums is None)


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, zeroed: bool) -> Tensor:
    tensor = host_memory.empty(shape, dtype) if device == CPU else torch.empty(shape, dtype=dtype, device=device)
    return tensor.zero_() if zeroed else tensor


def fill(placements: Sequence[WeightPlacement], chunks: ChunkLoader, device: torch.device) -> dict[Weight, float]:
    """All that can stream in one pass over the files, then the others one at a time. Gives what quantizing lost."""
    errors = _fill_together([p for p in placements if not _needs_whole_layer(p.weight)], chunks)
    for placement in placements:
        if _needs_whole_layer(placement.weight):
            errors |= _fill_through_whole_layer(placement, chunks, device)
    return errors


def _needs_whole_layer(weight: Weight) -> bool:
    return bool(weight.deltas) or (weight.format is not None and weight.format.needs_whole_layer)


def _fill_together(placements: Sequence[WeightPlacement], chunks: ChunkLoader) -> dict[Weight, float]:
    work = [(placement.weight, *_prepare(placement)) for placement in placements]
    errors = chunks.run([job for _, _, jobs in work for job in jobs])
    for weight, tensors, _ in work:
        _install(weight, tensors)
    return {weight: max(errors.get(job, 0.0) for job in jobs) for weight, _, jobs in work if jobs and weight.format}


def _prepare(placement: WeightPlacement) -> tuple[list[Tensor], list[SliceJob]]:
    weight, device = placement.weight, placement.device
    if weight.format and not weight.is_stored_quantized:
        tensors = [_empty(own.shape, own.dtype, device, weight.padded) for own in holders(weight)]
        slices = weight.slices or [WeightSlice.whole(weight.tensor.detach().cpu().reshape(weight.matrix))]
        return tensors, [SliceJob(part, tensors, weight.format, weight.name) for part in slices]
    if not weight.slices and not weight.tensor.is_meta:
        return [weight.tensor.detach().to(device)], []
    tensors, jobs = [], []
    for index, (own, found) in enumerate(zip(holders(weight), placement.ranges, strict=True)):
        tensors.append(found.map(verified=False) if found else _empty(own.shape, own.dtype, device, weight.padded))
        if _is_read(index, found):
            targets = [] if found else [tensors[-1].view(as_rows(own.shape))]
            jobs += [SliceJob(part, targets, None, weight.name, own.is_finite) for part in own.slices]
    return tensors, jobs


def values_of(weight: Weight, chunks: ChunkLoader) -> Tensor:
    """Whole and unquantized, on the host, with its deltas added."""
    values = weight.tensor.detach()
    if weight.slices:
        values = _empty(weight.like.shape, weight.like.dtype, CPU, weight.padded)
        chunks.run([SliceJob(part, [values.view(as_rows(values.shape))], None, weight.name) for part in weight.slices])
    for delta in weight.deltas:
        values.add_(delta.compute().to(CPU, values.dtype))
    return values


def _fill_through_whole_layer(
    placement: WeightPlacement, chunks: ChunkLoader, device: torch.device
) -> dict[Weight, float]:
    weight, values = placement.weight, values_of(placement.weight, chunks)
    if weight.format and weight.format.needs_whole_layer:
        weight.layer.weight = weight.format.quantize_layer(values.to(device))
        replace_data(weight.tensor, weight.like)  # in case it was in memory
        for inner in plain_tensors(weight.layer.weight):
            inner.data = inner.data.to(placement.device)
        return {}
    in_memory = dataclasses.replace(weight, slices=[WeightSlice.whole(values)], deltas=())
    errors = _fill_together([WeightPlacement(in_memory, placement.device)], chunks)
    return dict.fromkeys([weight], errors[in_memory]) if errors else {}


def _install(weight: Weight, tensors: Sequence[Tensor]) -> None:
    values = tensors[0]
    if values.stride() != weight.tensor.stride() and not weight.tensor.is_contiguous():  # such as channels-last
        values = torch.empty_like(weight.tensor, device=values.device).copy_(values)
    if weight.tensor.is_meta or weight.format:
        replace_data(weight.tensor, values)
    else:
        weight.tensor.data = values
    for name, tensor in zip(weight.tensor_names[1:], tensors[1:], strict=True):
        parameter = nn.Parameter(tensor, requires_grad=False)
        for owner in weight.owners.values():
            owner.register_parameter(name, parameter)
