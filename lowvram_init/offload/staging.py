"""Pack bytes from files and pageable memory into stage buffers: only pinned memory copies in the background."""

import ctypes
import dataclasses
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import DIRECT_PADDING, DISK_BLOCK, memory_of
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.offload.segments import FileRange, Segment, Transfer
from lowvram_init.system import allocator, huge_pages
from lowvram_init.system.sizes import MIB

STAGE_BYTES = 8 * MIB
_this_thread = threading.local()


class Run(NamedTuple):
    """Segments whose bytes follow one another in one source, so that they can be read together."""

    source: Tensor | FileRange
    segments: list[tuple[int, range]]  # each one's index, and its place in the source


class Piece(NamedTuple):
    """Some of a run's bytes, and the part of a stage buffer that they are read into."""

    run: Run
    start: int
    nbytes: int
    window: slice
    direct: bool

    def copies(self, data: Tensor, targets: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The parts of the segments' `targets` that it covers, each with its part of the piece's `data`."""
        for index, place in self.run.segments:
            start, end = max(place.start, self.start), min(place.stop, self.start + self.nbytes)
            if start < end:
                target = targets[index][start - place.start : end - place.start]
                yield target, data[start - self.start : end - self.start]


def pack(transfer: Transfer) -> deque[list[Piece]]:
    """The segments that are not pinned, as one list of pieces for each stage buffer that they fill."""
    chunks: deque[list[Piece]] = deque()
    used = STAGE_BYTES
    for run in _runs(transfer.segments):
        source = run.source
        direct = transfer.direct and isinstance(source, StoredTensor)
        padding = DIRECT_PADDING if direct else 0
        start = 0
        while start < source.nbytes:
            if used + 2 * padding >= STAGE_BYTES:
                chunks.append([])
                used = 0
            end = min(source.nbytes, start + STAGE_BYTES - used - padding)
            if direct and isinstance(source, StoredTensor) and end < source.nbytes:
                end -= (source.offset + end) % DISK_BLOCK  # Otherwise two reads would share that block.
            window = slice(used, used + end - start + padding)
            chunks[-1].append(Piece(run, start, end - start, window, direct))
            start, used = end, window.stop
    return chunks


def _runs(segments: Sequence[Segment]) -> list[Run]:
    """Ranges of a file are joined and put in its order: disks are fastest at long reads that follow one another."""
    stored = [(index, data) for index, (_, data, _) in enumerate(segments) if isinstance(data, StoredTensor)]
    groups: list[list[tuple[int, StoredTensor]]] = []
    previous_end = None
    for index, tensor in sorted(stored, key=lambda item: (id(item[1].file), item[1].offset)):
        if previous_end != (tensor.file, tensor.offset):
            groups.append([])
        groups[-1].append((index, tensor))
        previous_end = (tensor.file, tensor.offset + tensor.nbytes)
    runs = [_joined(group) for group in groups]
    for index, (_, data, pinned) in enumerate(segments):
        if not pinned and not isinstance(data, StoredTensor):
            runs.append(Run(data, [(index, range(data.nbytes))]))
    return runs


def _joined(neighbours: Sequence[tuple[int, StoredTensor]]) -> Run:
    first = neighbours[0][1]
    places, size = [], 0
    for index, tensor in neighbours:
        places.append((index, range(size, size + tensor.nbytes)))
        size += tensor.nbytes
    return Run(dataclasses.replace(first, shape=(size,), dtype=torch.uint8), places)


def read_piece(piece: Piece, stage: Tensor) -> Tensor:
    """Gives the part of `stage` that then holds its bytes."""
    window, source = stage[piece.window], piece.run.source
    if isinstance(source, Tensor):
        # `copy_` would start a team of OpenMP threads for each reader.
        ctypes.memmove(window.data_ptr(), source.data_ptr() + piece.start, piece.nbytes)
    elif piece.direct and isinstance(source, StoredTensor):
        landing = _landing_buffer()
        skipped = source.file.read_direct(memory_of(landing), source.offset + piece.start, piece.nbytes)
        ctypes.memmove(window.data_ptr(), landing.data_ptr() + skipped, piece.nbytes)
    else:
        source.read_into(memory_of(window), piece.start)
    return window[: piece.nbytes]


def _landing_buffer() -> Tensor:
    """This thread's buffer for direct reads. On a virtual disk, they are far slower into scattered small pages."""
    if not hasattr(_this_thread, "landing"):
        _this_thread.landing = huge_pages.empty([STAGE_BYTES], torch.uint8)
    return _this_thread.landing


@torch.inference_mode(False)  # It may outlive the request.
def stage_buffer(needed: int) -> Tensor:
    """Pinning is slow, so small transfers get a small one. With only two sizes, outgrown buffers add little."""
    size = STAGE_BYTES // 4 if 0 < needed <= STAGE_BYTES // 4 else STAGE_BYTES
    pinned = allocator.pinned_bytes(size)
    return huge_pages.empty([size], torch.uint8) if pinned is None else pinned
