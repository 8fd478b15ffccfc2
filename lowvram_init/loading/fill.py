"""Give weights their memory and their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.loading.chunks import ChunkLoader
from lowvram_init.loading.jobs import SliceJob, Target
from lowvram_init.loading.layout import Holder, as_stored, file_ranges, holders
from lowvram_init.model.model import Weight, WeightSlice
from lowvram_init.model.skeleton import replace_data
from lowvram_init.offload.segments import PinnedTensor
from lowvram_init.quant.formats.torchao import plain_tensors
from lowvram_init.system import huge_pages
from lowvram_init.system.device import CPU


class WeightPlacement(NamedTuple):
    """Where one weight is loaded to."""

    weight: Weight
    device: torch.device
    mapped: bool = False  # as far as a file has its final bytes
    pinned: Sequence[PinnedTensor] = ()  # for each holder, where its group's memory is pinned already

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
    tensor = huge_pages.empty(shape, dtype) if device == CPU else torch.empty(shape, dtype=dtype, device=device)
    return tensor.zero_() if zeroed else tensor


def fill(placements: Sequence[WeightPlacement], chunks: ChunkLoader, device: torch.device) -> dict[Weight, float]:
    """All that can stream in one pass over the files, then the others one at a time. Gives what quantizing lost."""
    placements = [placement._replace(weight=as_stored(placement.weight)) for placement in placements]
    _fill_together([p for p in placements if not _needs_whole_layer(p.weight)], chunks)
    for placement in placements:
        if _needs_whole_layer(placement.weight):
            _fill_through_whole_layer(placement, chunks, device)
    errors = chunks.finish()
    return {weight: errors.get(weight.name, 0.0) for weight, *_ in placements if weight.format}


def _needs_whole_layer(weight: Weight) -> bool:
    return bool(weight.deltas) or (weight.format is not None and weight.format.needs_whole_layer)


def _fill_together(placements: Sequence[WeightPlacement], chunks: ChunkLoader) -> None:
    work = [(placement.weight, *_prepare(placement)) for placement in placements]
    chunks.queue([job for _, _, jobs in work for job in jobs])
    for weight, targets, _ in work:
        _install(weight, [_placeholder(target) if isinstance(target, PinnedTensor) else target for target in targets])


def _prepare(placement: WeightPlacement) -> tuple[list[Target], list[SliceJob]]:
    weight, device = placement.weight, placement.device
    if weight.format and not weight.is_stored_quantized:
        targets = [_new_target(placement, index, own) for index, own in enumerate(holders(weight))]
        slices = weight.slices or [WeightSlice.whole(weight.tensor.detach().cpu().reshape(weight.matrix))]
        return targets, [SliceJob(part, targets, weight.format, weight.name) for part in slices]
    if not weight.slices and not weight.tensor.is_meta:
        return [weight.tensor.detach().to(device, non_blocking=device != CPU)], []
    targets, jobs = [], []
    for index, (own, found) in enumerate(zip(holders(weight), placement.ranges, strict=True)):
        targets.append(target := found.map(verified=False) if found else _new_target(placement, index, own))
        if _is_read(index, found):
            matrix = [] if found else [target.view(as_rows(own.shape)) if isinstance(target, Tensor) else target]
            jobs += [SliceJob(part, matrix, None, weight.name, own.is_finite) for part in own.slices]
    return targets, jobs


def _new_target(placement: WeightPlacement, index: int, holder: Holder) -> Target:
    if not placement.pinned:
        return _empty(holder.shape, holder.dtype, placement.device, placement.weight.padded)
    if placement.weight.padded:
        placement.pinned[index].zero_()
    return placement.pinned[index]


def _placeholder(pinned: PinnedTensor) -> Tensor:
    """Its shape and dtype, until its group's `OffloadGroup` takes over the segments."""
    return torch.zeros((), dtype=pinned.dtype, device=CPU).expand(pinned.shape)


def values_of(weight: Weight, chunks: ChunkLoader) -> Tensor:
    """Whole and unquantized, on the host, with its deltas added."""
    values = weight.tensor.detach()
    if weight.slices:
        values = _empty(weight.like.shape, weight.like.dtype, CPU, weight.padded)
        matrix = values.view(as_rows(values.shape))
        chunks.queue([SliceJob(part, [matrix], None, weight.name) for part in weight.slices])
    elif values.is_meta:  # It is an adapter's factor, which its delta alone makes.
        values = _empty(weight.like.shape, weight.like.dtype, CPU, zeroed=True)
    for delta in weight.deltas:
        values.add_(delta.compute().to(CPU, values.dtype))
    return values


def _fill_through_whole_layer(placement: WeightPlacement, chunks: ChunkLoader, device: torch.device) -> None:
    weight, values = placement.weight, values_of(placement.weight, chunks)
    if weight.format and weight.format.needs_whole_layer:
        weight.layer.weight = weight.format.quantize_layer(values.to(device))
        replace_data(weight.tensor, weight.like)  # in case it was in memory
        for inner in plain_tensors(weight.layer.weight):
            inner.data = inner.data.to(placement.device)
        return
    in_memory = dataclasses.replace(weight, slices=[WeightSlice.whole(values)], deltas=())
    _fill_together([placement._replace(weight=in_memory, mapped=False)], chunks)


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
