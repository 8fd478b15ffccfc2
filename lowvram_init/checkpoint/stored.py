"""A tensor as a model asks for it, and the bytes behind it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import WeightFile, memory_of
from lowvram_init.errors import CheckpointError
from lowvram_init.quant.formats import Format

_LARGEST_REMOTE_READ = 16 << 20
TRANSPOSED = "_transposed"  # This ends the name of a matrix that is the transpose of the one in the model.


def as_rows(shape: Sequence[int]) -> tuple[int, int]:
    """Every tensor is read as a matrix: its first dimension by all the others."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


class Rows(NamedTuple):
    """A run of a stored tensor's rows."""

    tensor: StoredTensor
    start: int
    size: int


class Change(Protocol):
    """What an adapter does to a matrix, at the strength that was asked for."""

    @property
    def file(self) -> WeightFile: ...

    @property
    def recipe(self) -> object:
        """All that decides its values, but for the contents of files. It is made of JSON and stored tensors."""

    def merged(self, values: Tensor, start: int) -> Tensor:
        """`values` are whole rows in float32, from row `start` of the matrix on."""


@dataclass(frozen=True, eq=False)
class RowChange:
    """Rows of a change, from `change_row` on, that go to `rows` rows of a stored tensor, from `row` on."""

    change: Change
    row: int
    rows: int
    change_row: int

    def within(self, start: int, count: int, moved_to: int) -> RowChange | None:
        """Its part in `count` rows from `start`, for a tensor that has those rows from `moved_to` on."""
        first, end = max(start, self.row), min(start + count, self.row + self.rows)
        if first >= end:
            return None
        return RowChange(self.change, moved_to + first - start, end - first, self.change_row + first - self.row)


@dataclass(frozen=True)
class StoredTensor:
    """Plain bytes from `offset` on, unless it has a `format`, `runs`, `compute` or `deltas`."""

    name: str
    file: WeightFile
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format | None = None  # then `parts` are the format's tensors
    parts: tuple[StoredTensor, ...] = ()
    runs: tuple[Rows, ...] = ()  # it is these, one under the other
    compute: Callable[..., Tensor] | None = None  # it is this function of `parts`, such as scales put in order
    deltas: tuple[RowChange, ...] = ()  # applied to its values, in order

    @classmethod
    def quantized(cls, name: str, shape: Sequence[int], format: Format, parts: Sequence[StoredTensor]) -> StoredTensor:
        """`parts` are taken as the format's tensors, whatever dtypes and shapes their file gave them."""
        specs = format.tensors(*as_rows(shape))
        if [part.nbytes for part in parts] != [spec.nbytes for spec in specs]:
            raise ValueError(f"its tensors do not have the sizes of {format.name} for the shape {list(shape)}")
        typed = (part.viewed(spec.shape, spec.dtype) for part, spec in zip(parts, specs, strict=True))
        return cls(name, parts[0].file, parts[0].offset, tuple(shape), torch.float32, format, tuple(typed))

    @classmethod
    def computed(
        cls, shape: Sequence[int], dtype: torch.dtype, compute: Callable[..., Tensor], *parts: StoredTensor
    ) -> StoredTensor:
        return cls(parts[0].name, parts[0].file, parts[0].offset, tuple(shape), dtype, None, parts, (), compute)

    @classmethod
    def absent(cls, name: str, shape: Sequence[int], file: WeightFile, source: str) -> StoredTensor:
        """Stands for a tensor that `source` lacks. That is an error only for whoever reads it."""

        def refuse() -> NoReturn:
            raise CheckpointError(f"{source} lacks {name!r}, which is needed here. Use a file that has it.")

        return cls(name, file, 0, tuple(shape), torch.bfloat16, compute=refuse)

    @classmethod
    def joined(cls, name: str, runs: Sequence[Rows]) -> StoredTensor:
        first = runs[0].tensor
        shape = (sum(run.size for run in runs), *first.shape[1:])
        plain = tuple(inner for run in runs for inner in run.tensor.runs_in(run.start, run.size))
        if len(plain) == 1 and plain[0].size == plain[0].tensor.shape[0]:
            return plain[0].tensor.renamed(name)
        dtype = first.dtype if len({run.tensor.dtype for run in plain}) == 1 else torch.float32
        return cls(name, first.file, first.offset, shape, dtype, runs=plain)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def identity(self) -> tuple[str, WeightFile]:
        """The same for a tensor, its views and its runs."""
        return self.name, self.file

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.runs:
            return sum(run.tensor.nbytes * run.size // as_rows(run.tensor.shape)[0] for run in self.runs)
        return sum(part.nbytes for part in self.parts) if self.format else self.numel * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        return not (self.parts or self.runs or self.compute or self.deltas)

    @property
    def is_absent(self) -> bool:
        return self.compute is not None and not self.parts

    @property
    def is_quantized(self) -> bool:
        return self.format is not None or any(inner.is_quantized for inner in self._inner)

    @property
    def _inner(self) -> tuple[StoredTensor, ...]:
        return (*self.parts, *(run.tensor for run in self.runs))

    def files(self) -> set[WeightFile]:
        own = {self.file, *(delta.change.file for delta in self.deltas)}
        return own.union(*(inner.files() for inner in self._inner))

    def renamed(self, name: str) -> StoredTensor:
        return self if name == self.name else dataclasses.replace(self, name=name)

    def plus(self, delta: RowChange) -> StoredTensor:
        if not self.runs:
            return dataclasses.replace(self, deltas=(*self.deltas, delta))
        runs, top = [], 0
        for run in self.runs:
            own = delta.within(top, run.size, run.start)
            runs.append(run._replace(tensor=run.tensor.plus(own)) if own else run)
            top += run.size
        return dataclasses.replace(self, runs=tuple(runs))

    def all_deltas(self) -> list[RowChange]:
        return [*self.deltas, *(delta for inner in self._inner for delta in inner.all_deltas())]

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> StoredTensor:
        """The same values in another shape, or the same plain bytes as another dtype."""
        if tuple(shape) == self.shape and dtype in (None, self.dtype):
            return self
        if self.is_plain or (self.format and as_rows(shape) == as_rows(self.shape)):
            return dataclasses.replace(self, shape=tuple(shape), dtype=dtype or self.dtype)
        kind = dtype or self.dtype
        return self.computed(shape, kind, lambda values: values.reshape(-1).view(kind).view(tuple(shape)), self)

    def transposed(self) -> StoredTensor:
        """The transpose of a matrix. Taking it twice gives the tensor back, and so its format."""
        if self.compute is torch.t and not self.deltas:
            return self.parts[0]
        name = self.name.removesuffix(TRANSPOSED) if self.name.endswith(TRANSPOSED) else self.name + TRANSPOSED
        return self.computed(self.shape[::-1], self.dtype, torch.t, self).renamed(name)

    def as_one(self) -> StoredTensor:
        """Where its runs share a format: the same rows as one tensor in that format, whose parts have the runs."""
        format = self.runs[0].tensor.format if self.runs else None
        if format is None or any(run.tensor.format != format for run in self.runs):
            return self
        parts = [
            self.joined(self.name, [Rows(run.tensor.parts[index], run.start, run.size) for run in self.runs])
            for index in range(len(self.runs[0].tensor.parts))
        ]
        return self.quantized(self.name, self.shape, format, parts)

    def runs_in(self, start: int, count: int) -> Iterator[Rows]:
        """`count` rows from `start`, as runs of tensors that have no runs themselves."""
        if not self.runs:
            yield Rows(self, start, count)
        top = 0
        for run in self.runs:
            first, end = max(start, top), min(start + count, top + run.size)
            if first < end:
                yield Rows(run.tensor.renamed(self.name), run.start + first - top, end - first)
            top += run.size

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        """Fill `buffer` from byte `start` of a plain tensor."""
        if self.file.is_remote and len(buffer) <= _LARGEST_REMOTE_READ:  # the model may yet be refused
            buffer[:] = self.file.read(self.offset + start, len(buffer))
        else:
            self.file.read_into(buffer, self.offset + start)

    def read_rows(self, start: int, count: int) -> Tensor:
        """As a matrix on the host. Quantized values come decoded, in float32."""
        columns = as_rows(self.shape)[1]
        if self.deltas:
            rows = dataclasses.replace(self, deltas=()).read_rows(start, count).to(torch.float32, copy=True)
            for delta in self.deltas:
                if own := delta.within(start, count, 0):
                    changed = rows[own.row : own.row + own.rows]
                    changed.copy_(own.change.merged(changed, own.change_row))
            return rows.to(self.dtype)
        if self.runs:
            runs = self.runs_in(start, count)
            return torch.cat([run.tensor.read_rows(run.start, run.size).to(self.dtype) for run in runs])
        if self.format:
            return self.format.decode([part.read_rows(start, count) for part in self.parts], torch.float32)
        if self.compute:
            whole = self.compute(*(part.read() for part in self.parts))
            return whole.reshape(as_rows(self.shape))[start : start + count].contiguous()
        rows = torch.empty((count, columns), dtype=self.dtype, device="cpu")
        if rows.numel():
            self.read_into(memory_of(rows), start * columns * self.dtype.itemsize)
        return rows

    def read(self) -> Tensor:
        return self.read_rows(0, as_rows(self.shape)[0]).view(self.shape)

    def verify(self) -> None:
        self.file.verify(self.offset, self.nbytes)

    def map(self, verified: bool = True) -> Tensor:
        """A plain tensor, on its file's own pages. If it is not `verified` now, it must be before it is used."""
        if verified:
            self.verify()
        flat = torch.frombuffer(self.file.map(), dtype=self.dtype, count=self.numel, offset=self.offset)
        return flat.view(self.shape)
