"""Tensors that wait off the card within one request: on the host while they fit there, and then in temporary files."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import memory_of
from lowvram_init.errors import BudgetError
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.segments import Segment, aligned, pinned_segments
from lowvram_init.system import host_memory, huge_pages
from lowvram_init.system.sizes import GIB

_LEAST_AVAILABLE = 2 * GIB  # of the host, whatever the budget says: other programs may have grown since the load


class _TemporaryFile:
    """It has no name, so not even a killed process leaves it behind."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # With no buffer, a full disk shows in `append`, and not again when the file is closed.
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, data: memoryview) -> None:
        while data:
            data = data[os.write(self.file.fileno(), data) :]


@dataclass(frozen=True)
class _FileRange:
    owner: _TemporaryFile
    offset: int
    nbytes: int

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        if os.preadv(self.owner.file.fileno(), [buffer], self.offset + start) != len(buffer):
            raise OSError("A temporary file of the conditioning cache was cut short.")


@dataclass(frozen=True, eq=False)
class _Row:
    """One image's part of a tensor."""

    segments: Sequence[Segment]


@dataclass(frozen=True, eq=False)
class Spilled:
    """The placeholder of a spilled tensor. Batches can be split and joined, with no copy. Any other use raises."""

    store: SpillStore
    rows: Sequence[_Row]
    row_shape: torch.Size
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.row_shape.numel() * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> Spilled:
        if not isinstance(rows, slice):
            raise TypeError("A spilled tensor can only be sliced by image.")
        return Spilled(self.store, self.rows[rows], self.row_shape, self.dtype)

    def clone(self) -> Spilled:
        return self  # it is never written to

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not torch.cat or (args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)) != 0:
            return NotImplemented
        first = next(part for part in args[0] if isinstance(part, Spilled))
        parts = [part if isinstance(part, Spilled) else first.store.spill(part) for part in args[0]]
        if any((part.row_shape, part.dtype) != (first.row_shape, first.dtype) for part in parts):
            raise RuntimeError("Spilled tensors can only be joined where their rows have one shape and dtype.")
        return Spilled(first.store, [row for part in parts for row in part.rows], first.row_shape, first.dtype)


class Bundle:
    """The spilled values of a mapping, in one flat layout for the prefetcher."""

    def __init__(self, name: str, values: Mapping[str, object]) -> None:
        self.name, self.nbytes, self.direct = name, 0, False
        self.segments: list[Segment] = []
        self._parts: dict[str, tuple[Spilled, int]] = {}
        for key, value in values.items():
            if isinstance(value, Spilled):
                self._parts[key] = (value, self.nbytes)
                for index, row in enumerate(value.rows):
                    start = self.nbytes + index * value.row_bytes
                    self.segments += [segment._replace(offset=start + segment.offset) for segment in row.segments]
                self.nbytes += aligned(len(value.rows) * value.row_bytes)

    def views(self, buffer: Tensor) -> dict[str, tuple[Spilled, Tensor]]:
        """Each value, and the tensor that it stands for, in a card buffer that holds the layout."""
        views = {}
        for key, (value, start) in self._parts.items():
            data = buffer[start : start + len(value.rows) * value.row_bytes]
            views[key] = (value, data.view(value.dtype).view(len(value.rows), *value.row_shape))
        return views


class SpillStore:
    """Finds each tensor a place, and counts the host memory that they take."""

    def __init__(self, prefetcher: Prefetcher, budget: Callable[[], tuple[int, int]], folder: Path) -> None:
        """`budget` gives the host memory that it may take in all, and how much of that it may pin."""
        self.prefetcher, self._host_budget, self._folder = prefetcher, budget, folder
        self.held: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # each row's bytes on the host

    def spill(self, tensor: Tensor) -> Spilled:
        """Kernels that are queued from now on may reuse its memory."""
        data = tensor.contiguous().view(-1).view(torch.uint8).view(len(tensor), tensor[0].nbytes)
        most, most_pinned = self._host_budget()
        wanted = sum(self.held.values()) + data.nbytes
        if wanted > most or host_memory.available() - data.nbytes < _LEAST_AVAILABLE:
            rows = self._to_file(data)
        else:
            rows = [self._to_host(row, pin=wanted <= most_pinned) for row in data]
        return Spilled(self, rows, tensor.shape[1:], tensor.dtype)

    def _to_host(self, data: Tensor, pin: bool) -> _Row:
        if pin and (segments := pinned_segments(len(data))):
            self.prefetcher.copy_down(data, segments)
        else:
            copy = huge_pages.empty([len(data)], torch.uint8)
            for start, part in self.prefetcher.staged_down(data):
                copy[start : start + len(part)] = part
            segments = [Segment(0, copy)]
        row = _Row(segments)
        self.held[row] = len(data)
        return row

    def _to_file(self, data: Tensor) -> list[_Row]:
        try:
            owner = _TemporaryFile(self._folder)
            for _, part in self.prefetcher.staged_down(data.view(-1)):
                owner.append(memory_of(part))
        except OSError as error:
            raise BudgetError(
                f"The conditioning cache does not fit the host's memory, and {self._folder} cannot take it "
                f"({error.strerror}). Free some disk, set cache_dir to another folder, or use fewer reference images."
            ) from error
        size = data.shape[1]
        return [_Row([Segment(0, _FileRange(owner, index * size, size))]) for index in range(len(data))]
