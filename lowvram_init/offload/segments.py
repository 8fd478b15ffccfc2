"""Runs of bytes that are off the card: in pinned memory, in ordinary memory, or in a file."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import memory_of
from lowvram_init.checkpoint.stored import as_rows
from lowvram_init.system import allocator

_ALIGNMENT = 256  # what matmul libraries ask of a tensor's address


class FileRange(Protocol):
    """Bytes in a file."""

    @property
    def nbytes(self) -> int: ...

    def read_into(self, buffer: memoryview, start: int = 0) -> None: ...


class Segment(NamedTuple):
    """Some bytes of a flat layout."""

    offset: int
    data: Tensor | FileRange
    pinned: bool = False


class Transfer(Protocol):
    """What the prefetcher can bring to the card."""

    name: str
    nbytes: int
    direct: bool  # Its files are read past the page cache.

    @property
    def segments(self) -> Sequence[Segment]: ...


class PinnedTensor(NamedTuple):
    """One tensor's place in a group's pinned segments. Their borders fall anywhere, so it may be in pieces."""

    segments: Sequence[Segment]
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return as_rows(self.shape)[1] * self.dtype.itemsize

    def pieces_of(self, top: int, rows: int) -> list[Tensor]:
        """The bytes of these rows, in order."""
        start, end = self.offset + top * self.row_bytes, self.offset + (top + rows) * self.row_bytes
        return [
            data[max(0, start - offset) : end - offset]
            for offset, data, _ in self.segments
            if isinstance(data, Tensor) and offset < end and start < offset + len(data)
        ]

    def paired(self, top: int, values: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each piece of the rows from `top`, with its bytes of the contiguous `values`."""
        pieces = self.pieces_of(top, len(values))
        return list(zip(pieces, values.view(-1).view(torch.uint8).split([len(p) for p in pieces]), strict=True))

    def runs(self, top: int, rows: int) -> list[tuple[int, int]]:
        """These rows, as first rows and counts. Each run is in one piece, or is one row that a border cuts."""
        borders = [segment.offset - self.offset for segment in self.segments]
        cuts = {row for border in borders for row in (border // self.row_bytes, -(-border // self.row_bytes))}
        inside = sorted(row for row in cuts if top < row < top + rows)
        return [(first, end - first) for first, end in itertools.pairwise([top, *inside, top + rows])]

    def zero_(self) -> None:
        for piece in self.pieces_of(0, as_rows(self.shape)[0]):
            piece.zero_()


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def flat_layout(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offset of each tensor of a group, and the size of them all."""
    *offsets, nbytes = itertools.accumulate(map(aligned, sizes), initial=0)
    return offsets, nbytes


def pinned_segments(nbytes: int) -> list[Segment] | None:
    """None where the system refuses. Its allocator rounds up to powers of two, so ask for nothing else."""
    unit = 1 << max(nbytes.bit_length() - 8, 0)  # wastes under 1%
    size = -(-nbytes // unit) * unit
    segments, offset = [], 0
    for bit in reversed(range(size.bit_length())):
        if size >> bit & 1:
            if (data := allocator.pinned_bytes(1 << bit)) is None:
                return None
            segments.append(Segment(offset, data[: nbytes - offset], pinned=True))
            offset += 1 << bit
    return segments


def copy_bytes(target: Tensor, source: Tensor | FileRange, start: int) -> None:
    """A file is read and not mapped: were it cut short, touching its pages would kill the process."""
    if isinstance(source, Tensor):
        target.copy_(source[start : start + len(target)])
    else:
        source.read_into(memory_of(target), start)
