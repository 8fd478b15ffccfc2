"""Checksums of a file's ranges, each checked when it is first read."""

from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_64_digest

RANGE = 256 << 10
_DIGEST = 8  # bytes
Reader = Callable[[memoryview, int], None]  # fills a buffer from an offset


def checksums_of(path: Path) -> str:
    """As a manifest holds them."""
    with path.open("rb") as file:
        return "".join(xxh3_64_digest(data).hex() for data in iter(lambda: file.read(RANGE), b""))


class Checksums:
    """Knows which ranges of one file have been read, and what they held.

    With `recorded` digests, a range is compared when it is first read. Without, that read gives its digest, so that a
    file whose times have changed can be compared with what the model has taken from it.
    """

    def __init__(self, recorded: str | None, size: int) -> None:
        self._size, self._learns = size, recorded is None
        self._is_read = bytearray(-(-size // RANGE))
        self._digests = bytearray(_DIGEST * len(self._is_read)) if recorded is None else bytearray.fromhex(recorded)
        if len(self._digests) != _DIGEST * len(self._is_read):
            raise ValueError("the checksums do not cover the file")

    @property
    def has_read_any(self) -> bool:
        return any(self._is_read)

    def stop_learning(self) -> None:
        """From now on, a range that has not been read counts as wrong."""
        self._learns = False

    def first_damaged(self, start: int, count: int, read_into: Reader, data: memoryview | None = None) -> int | None:
        """Where a wrong range starts, among those under these bytes. What `data` holds of them is not read again."""
        for index in range(start // RANGE, -(-(start + count) // RANGE) if count else 0):
            if self._is_read[index]:
                continue
            first, end = self._bounds(index)
            if data is not None and start <= first and end <= start + count:
                digest = xxh3_64_digest(data[first - start : end - start])
            else:
                digest = self._digest_now(index, read_into)
            if self._learns:
                self._digests[index * _DIGEST : (index + 1) * _DIGEST] = digest
            elif digest != self._digest(index):
                return first
            self._is_read[index] = True
        return None

    def still_hold(self, read_into: Reader) -> bool:
        """Whether every range that has been read is as it was then."""
        read = (index for index, is_read in enumerate(self._is_read) if is_read)
        return all(self._digest_now(index, read_into) == self._digest(index) for index in read)

    def _bounds(self, index: int) -> tuple[int, int]:
        return index * RANGE, min((index + 1) * RANGE, self._size)

    def _digest(self, index: int) -> bytearray:
        return self._digests[index * _DIGEST : (index + 1) * _DIGEST]

    def _digest_now(self, index: int, read_into: Reader) -> bytes:
        first, end = self._bounds(index)
        data = memoryview(bytearray(end - first))
        read_into(data, first)
        return xxh3_64_digest(data)
