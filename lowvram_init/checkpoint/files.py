"""A file of weights, with one identity from the reading of its header to its last use."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import resource
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lowvram_init.checkpoint.checksums import Checksums
from lowvram_init.checkpoint.mapping import Mapping, map_file
from lowvram_init.errors import CheckpointError

if TYPE_CHECKING:
    import torch

    from lowvram_init.checkpoint.remote import RemoteFile

DOWNLOAD_AGAIN = "Download the file again."
DISK_BLOCK = 4096  # O_DIRECT wants the address, the offset and the length to be multiples of the disk's block.
DIRECT_PADDING = 3 * DISK_BLOCK  # Aligning each of the three takes less than a block.


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, which must outlive the view."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class _Descriptor:
    """Closed with its last reference, so that no thread loses it in mid-read."""

    def __init__(self, path: Path, flags: int = 0) -> None:
        self.number = os.open(path, os.O_RDONLY | flags)
        weakref.finalize(self, os.close, self.number)
        os.posix_fadvise(self.number, 0, 0, os.POSIX_FADV_SEQUENTIAL)


class _Identity(NamedTuple):
    """What the system tells of a file. Every write changes the last, whatever is done to `modified`."""

    file: tuple[int, int, int]  # its device, inode and size
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> _Identity:
        return cls((status.st_dev, status.st_ino, status.st_size), status.st_mtime_ns, status.st_ctime_ns)


class WeightFile:
    """Read by position, from any number of threads: unlike page faults, such reads stay large on a network mount.

    A file that stays in use after the load keeps a checksum of each range that is read. Its times only say when to
    look: once they have changed, those ranges are read again, and it is an error only if they differ.
    """

    def __init__(
        self,
        path: Path,
        size: int,
        download: Callable[[], None] | None = None,
        remote: RemoteFile | None = None,
    ) -> None:
        """The last two are for a file that is still on the Hub."""
        self.path, self.size = path, size
        self._download, self.remote = download, remote
        self._identity = None if download else _Identity.of(path.stat())
        self._held: _Descriptor | None = None
        self._direct: _Descriptor | None = None
        self._refuses_direct = False
        self._mapping: Mapping | None = None
        self._seen: Checksums | None = None  # for a file with none of its own
        self._has_unseen_reads = False  # weights were read while it kept no checksums
        self._was_modified = False
        self._comparing = threading.Lock()
        # What its source knows of it:
        self.best_mapped = False  # its bytes are final, so weights that are off the card should stay in it
        self.trusted = False  # it was checked for NaN when it was written
        self.checksums: Checksums | None = None
        self.damage: Callable[[str], CheckpointError] = CheckpointError  # makes the error for a wrong checksum
        self._read_remotely: list[tuple[int, int]] = []  # checked once the file is here

    @property
    def is_remote(self) -> bool:
        return self._identity is None

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def fetch(self) -> None:
        if self._identity is None and self._download:
            self._download()
            self.remote = None
            self._identity = _Identity.of(self.path.stat())
            for offset, count in self._read_remotely:
                self.verify(offset, count)

    def read(self, offset: int, count: int) -> bytes:
        """A few bytes, such as a header's, for which the file is not downloaded."""
        count = max(0, min(count, self.size - offset))
        if count and self.is_remote and self.remote:
            self._read_remotely.append((offset, count))
            return self.remote.read(offset, count)
        data = bytearray(count)
        self._read_checked(memoryview(data), offset)
        return bytes(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self.checksums is None and self._seen is None:
            self._has_unseen_reads = True
        self._read_checked(buffer, offset)

    def keep_checksums(self) -> None:
        """Of what is read from now on."""
        self._seen = self._seen or Checksums(None, self.size)

    def _read_checked(self, buffer: memoryview, offset: int) -> None:
        self._read_unchecked(buffer, offset)
        if self.is_held or self._seen:
            self.check_unchanged()
        self.verify(offset, len(buffer), buffer)

    def read_direct(self, window: memoryview, offset: int, count: int) -> int:
        """Read past the page cache where the system allows it. Gives the place in `window` at which the bytes start.

        `window` is `DIRECT_PADDING` longer than `count`.
        """
        aligned = -ctypes.addressof(ctypes.c_char.from_buffer(window)) % DISK_BLOCK
        lead = offset % DISK_BLOCK
        length = -(-(lead + count) // DISK_BLOCK) * DISK_BLOCK
        got = self._try_direct(window[aligned : aligned + length], offset - lead)
        start = aligned + lead
        data = window[start : start + count]
        if got < lead + count:  # An ordinary read either gets them, or says what is wrong with the file.
            self._read_unchecked(data, offset)
        self.check_unchanged()
        self.verify(offset, count, data)
        return start

    def _try_direct(self, buffer: memoryview, offset: int) -> int:
        """How many bytes it read, which is fewer at the end of the file, and none after an error."""
        if self._refuses_direct:
            return 0
        try:
            if self._direct is None:
                # The file's name may be gone by now, or be another file's.
                opened = self._descriptor()
                self._direct = _Descriptor(Path(f"/proc/self/fd/{opened.number}"), os.O_DIRECT)
            descriptor = self._direct
            return os.preadv(descriptor.number, [buffer], offset)
        except OSError as error:
            # The file system refuses with EINVAL, and memory that a driver has mapped can give EFAULT.
            self._refuses_direct = self._direct is None or error.errno in (errno.EINVAL, errno.EFAULT)
            return 0

    def verify(self, offset: int, count: int, data: memoryview | None = None) -> None:
        """Hold these bytes against the file's checksums, if it has any. `data` has them, where they were just read."""
        checksums = self.checksums or self._seen
        wrong = checksums and checksums.first_damaged(offset, count, self._read_unchecked, data)
        if wrong is None:
            return
        self.check_unchanged()
        if self.checksums is None or self._was_modified:
            raise self._changed()
        raise self.damage(f"{self.path} is damaged: its bytes from {wrong:,} on do not match their checksum.")

    def _read_unchecked(self, buffer: memoryview, offset: int) -> None:
        done = 0
        try:
            while done < len(buffer):
                descriptor = self._descriptor()
                count = os.preadv(descriptor.number, [buffer[done:]], offset + done)
                if not count:
                    raise self._changed()
                done += count
        except OSError as error:
            raise self._failed(error) from error

    def map(self) -> Mapping:
        self.hold()
        self.check_unchanged()
        if self._mapping is None:
            try:
                descriptor = self._descriptor()
                self._mapping = map_file(descriptor.number)
            except OSError as error:
                raise self._failed(error) from error
        return self._mapping

    def hold(self) -> None:
        """Keep it open, for a use after the load. Deleting it or replacing it by rename is then harmless."""
        _allow_more_open_files()
        self.keep_checksums()
        try:
            self._held = self._descriptor()
        except OSError as error:
            raise self._failed(error) from error

    def check_unchanged(self) -> None:
        try:
            descriptor = self._descriptor()
        except OSError as error:
            raise self._failed(error) from error
        if self._mapping is not None and self._mapping.is_lost:
            raise self._changed()
        if _Identity.of(os.fstat(descriptor.number)) == self._identity:
            return
        with self._comparing:
            # This comes before the comparison, so that a write during it is noticed by the next check.
            now = _Identity.of(os.fstat(descriptor.number))
            if now != self._identity and not self._has_same_contents(now):
                raise self._changed()
            self._was_modified |= self._identity is not None and now.modified != self._identity.modified
            self._identity = now

    def _has_same_contents(self, now: _Identity) -> bool:
        if self._identity is None or now.file != self._identity.file:
            return False
        checksums = self.checksums or self._seen
        if checksums is not None and not checksums.still_hold(self._read_unchecked):
            return False
        only_moved = now.modified == self._identity.modified and not self._is_at_its_path(now)
        is_proven = checksums is not None and checksums.has_read_any and not self._has_unseen_reads
        if only_moved or is_proven:
            return True
        # Nothing shows whether the rest still goes with the weights that were read, so the rest is refused.
        if self._seen is not None:
            self._seen.stop_learning()
        return self.is_held

    def _is_at_its_path(self, now: _Identity) -> bool:
        try:
            return _Identity.of(self.path.stat()).file == now.file
        except OSError:
            return False

    def _descriptor(self) -> _Descriptor:
        return self._held or _recently_opened(self)

    def _open(self) -> _Descriptor:
        self.fetch()
        descriptor = _Descriptor(self.path)
        if _Identity.of(os.fstat(descriptor.number)) != self._identity:
            raise self._changed()
        return descriptor

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} was overwritten or cut off while the model was using it. Load the model again. To replace a "
            "file that is in use, write the new one under another name and rename it."
        )

    def _failed(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"Reading {self.path} failed ({error}). Check the disk or mount.")


# A checkpoint can have more shards than a process may open.
_recently_opened = functools.lru_cache(maxsize=16)(WeightFile._open)


def close_idle_files() -> None:
    _recently_opened.cache_clear()


@functools.cache
def _allow_more_open_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
