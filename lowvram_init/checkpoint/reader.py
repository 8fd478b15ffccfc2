"""Read or map ranges of weight files."""

import contextlib
import ctypes
import mmap
import os
import threading
from pathlib import Path

import torch

from lowvram_init.checkpoint.header import DOWNLOAD_AGAIN, StoredTensor
from lowvram_init.errors import CheckpointError

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, which must outlive the view."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class Reader:
    """Positioned reads, for any number of threads. Unlike page faults, they stay large on a network mount."""

    def __init__(self) -> None:
        self._files: dict[Path, int] = {}
        self._maps: dict[Path, mmap.mmap] = {}
        self._lock = threading.Lock()

    def _file(self, path: Path) -> int:
        with self._lock:
            if path not in self._files:
                self._files[path] = os.open(path, os.O_RDONLY)
                os.posix_fadvise(self._files[path], 0, 0, os.POSIX_FADV_SEQUENTIAL)
            return self._files[path]

    def read_into(self, buffer: memoryview, tensor: StoredTensor, start: int = 0) -> None:
        """Fill `buffer` from byte `start` of `tensor`."""
        done = 0
        try:
            while done < len(buffer):
                count = os.preadv(self._file(tensor.path), [buffer[done:]], tensor.offset + start + done)
                if not count:
                    raise CheckpointError(f"{tensor.path} is cut off inside tensor {tensor.name!r}. {DOWNLOAD_AGAIN}")
                done += count
        except OSError as error:
            raise _failed(tensor, error) from error

    def read(self, tensor: StoredTensor) -> torch.Tensor:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if whole.numel():
            self.read_into(memory_of(whole), tensor)
        return whole

    def map(self, tensor: StoredTensor) -> torch.Tensor:
        """`tensor` on the file's own pages, which the system can reclaim. Writes never reach the file."""
        try:
            if tensor.path not in self._maps:
                flags = mmap.MAP_PRIVATE | _MAP_NORESERVE  # or a file larger than the host would be refused
                self._maps[tensor.path] = mmap.mmap(self._file(tensor.path), 0, flags=flags)
                with contextlib.suppress(OSError):  # where it works, page faults then read megabytes at a time
                    self._maps[tensor.path].madvise(mmap.MADV_HUGEPAGE)
        except OSError as error:
            raise _failed(tensor, error) from error
        count = tensor.nbytes // tensor.dtype.itemsize
        flat = torch.frombuffer(self._maps[tensor.path], dtype=tensor.dtype, count=count, offset=tensor.offset)
        return flat.view(tensor.shape)

    def close(self) -> None:
        """Mapped tensors stay valid: each keeps its mapping alive."""
        self._maps.clear()
        while self._files:
            os.close(self._files.popitem()[1])


def _failed(tensor: StoredTensor, error: OSError) -> CheckpointError:
    return CheckpointError(f"Reading {tensor.name!r} from {tensor.path} failed ({error}). Check the disk or mount.")
