"""The tensors that will hold a weight, and which stored bytes go where in them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.model.model import Box, Weight, WeightSlice
from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.base import all_finite
from lowvram_init.quant.formats.torchao import plain_tensors


class Holder(NamedTuple):
    """One of a weight's final tensors. With no slices, it is filled by encoding."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    slices: Sequence[WeightSlice]
    is_finite: Callable[[Tensor], bool] | None = all_finite

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def holders(weight: Weight) -> list[Holder]:
    if weight.format is None:
        is_checked = weight.is_parameter and not weight.training_only  # a buffer may be a mask of infinities
        return [Holder(tuple(weight.like.shape), weight.like.dtype, weight.slices, all_finite if is_checked else None)]
    shape = weight.matrix
    if not weight.is_stored_quantized:
        return [Holder(spec.shape, spec.dtype, ()) for spec in weight.format.tensors(*shape)]
    found, top = [], 0
    for format, rows in weight.format.segments(shape[0]):
        inside = [part for part in weight.slices if top <= part.box.row < top + rows]
        for index, spec in enumerate(format.tensors(rows, shape[1])):
            slices = [one for part in inside for one in stored_slices(part, format, index, top)]
            found.append(Holder(spec.shape, spec.dtype, slices, functools.partial(format.is_finite, index)))
        top += rows
    return found


def stored_slices(part: WeightSlice, format: Format, index: int, top: int = 0) -> Iterator[WeightSlice]:
    """What `part` of a quantized weight takes from the format's tensor at `index`, whose first row is `top`."""
    source = part.source
    assert isinstance(source, StoredTensor)
    if source.format is None:  # the unquantized part of a fused layer
        source = StoredTensor.quantized(source.name, source.shape, format, [dataclasses.replace(source, deltas=())])
    column = 0
    for columns in format.column_ranges(part.row_length, part.source_column, part.box.columns)[index]:
        box = Box(part.box.row - top, column, part.box.rows, len(columns))
        yield WeightSlice(source.parts[index], box, part.source_row, columns.start)
        column += len(columns)


def final_bytes(weight: Weight, device: torch.device) -> int:
    return weight.format.nbytes(weight.like, device) if weight.format else weight.like.nbytes


def final_tensors(weight: Weight) -> list[Tensor]:
    """The plain tensors that hold a loaded weight."""
    if weight.format is None:
        return list(plain_tensors(weight.tensor))
    parameters = (weight.layer._parameters.get(name) for name in weight.tensor_names)
    return [inner for parameter in parameters if parameter is not None for inner in plain_tensors(parameter)]


def as_stored(weight: Weight) -> Weight:
    """An adapter's factor that needs no arithmetic is read like any other weight, and so can stay in its file."""
    stored = weight.deltas[0].stored if weight.deltas else None
    return dataclasses.replace(weight, slices=[WeightSlice.whole(stored)], deltas=()) if stored else weight


def file_ranges(weight: Weight) -> list[StoredTensor | None]:
    """For each holder, the range of a file that has its final bytes, if there is one."""
    weight = as_stored(weight)
    own = holders(weight)
    if weight.padded or weight.deltas or not weight.is_parameter or not weight.tensor.is_contiguous():
        return [None] * len(own)
    return [_one_range(holder) for holder in own]


def _one_range(holder: Holder) -> StoredTensor | None:
    spans = []
    for part in holder.slices:
        source = part.source
        if not (isinstance(source, StoredTensor) and source.is_plain and source.dtype == holder.dtype):
            return None
        if not part.box.columns == part.row_length == as_rows(holder.shape)[1]:
            return None
        start = source.offset + part.source_row * part.row_length * holder.dtype.itemsize
        spans.append((source, start, start + part.read_bytes))
    if not spans or not holder.nbytes or spans[0][1] % holder.dtype.itemsize:
        return None
    joined = all(a.file is b.file and end == start for (a, _, end), (b, start, _) in itertools.pairwise(spans))
    return dataclasses.replace(spans[0][0], offset=spans[0][1], shape=holder.shape) if joined else None
