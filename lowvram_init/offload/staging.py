"""Pack bytes from files and pageable memory into stage buffers: only pinned memory copies in the background."""

import ctypes
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import DIRECT_PADDING, memory_of
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.offload.segments import FileRange, Transfer
from lowvram_init.system import allocator, huge_pages
from lowvram_init.system.sizes import MIB

STAGE_BYTES = 8 * MIB


class Piece(NamedTuple):
    """A run of one segment's bytes, and the part of a stage buffer that it is read into."""

    segment: int
    source: Tensor | FileRange
    start: int
    nbytes: int
    window: slice
    direct: bool


def pack(transfer: Transfer) -> deque[list[Piece]]:
    """The segments that are not pinned, as one list of pieces for each stage buffer that they fill."""
    chunks: deque[list[Piece]] = deque()
    used = STAGE_BYTES
    for index, (_, source, pinned) in enumerate(transfer.segments):
        if pinned:
            continue
        direct = transfer.direct and isinstance(source, StoredTensor)
        padding = DIRECT_PADDING if direct else 0
        start, end = 0, source.nbytes
        while start < end:
            if used + padding >= STAGE_BYTES:
                chunks.append([])
                used = 0
            nbytes = min(end - start, STAGE_BYTES - used - padding)
            window = slice(used, used + nbytes + padding)
            chunks[-1].append(Piece(index, source, start, nbytes, window, direct))
            start += nbytes
            used = window.stop
    return chunks


def read_piece(piece: Piece, stage: Tensor) -> Tensor:
    """Gives the part of `stage` that then holds its bytes."""
    window, source = stage[piece.window], piece.source
    skipped = 0
    if isinstance(source, Tensor):
        # `copy_` would start a team of OpenMP threads for each reader.
        ctypes.memmove(window.data_ptr(), source.data_ptr() + piece.start, piece.nbytes)
    elif piece.direct and isinstance(source, StoredTensor):
        skipped = source.file.read_direct(memory_of(window), source.offset + piece.start, piece.nbytes)
    else:
        source.read_into(memory_of(window), piece.start)
    return window[skipped : skipped + piece.nbytes]


@torch.inference_mode(False)  # It may outlive the request.
def stage_buffer() -> Tensor:
    pinned = allocator.pinned_bytes(STAGE_BYTES)
    return huge_pages.empty([STAGE_BYTES], torch.uint8) if pinned is None else pinned
