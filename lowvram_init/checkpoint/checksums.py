"""Checksums of a file's ranges, each checked when it is first read."""

from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_64_digest

RANGE = 256 << 10
_DIGEST = 8  # bytes


def checksums_of(path: Path) -> str:
    """As a manifest holds them."""
    with path.open("rb") as file:
        return "".join(xxh3_64_digest(data).hex() for data in iter(lambda: file.read(RANGE), b""))


class Checksums:
    """Remembers which ranges of one file are known to be right."""

    def __init__(self, recorded: str, size: int) -> None:
        self._digests, self._size = bytes.fromhex(recorded), size
        self._is_right = bytearray(-(-size // RANGE))
        if len(self._digests) != _DIGEST * len(self._is_right):
            raise ValueError("the checksums do not cover the file")

    def first_damaged(
        self, start: int, count: int, read_into: Callable[[memoryview, int], None], data: memoryview | None = None
    ) -> int | None:
        """Where a wrong range starts, among those under these bytes. What `data` holds of them is not read again."""
        scratch = None
        for index in range(start // RANGE, -(-(start + count) // RANGE) if count else 0):
            if self._is_right[index]:
                continue
            first, end = index * RANGE, min((index + 1) * RANGE, self._size)
            if data is not None and start <= first and end <= start + count:
                own = data[first - start : end - start]
            else:
                scratch = scratch or memoryview(bytearray(RANGE))
                read_into(own := scratch[: end - first], first)
            if xxh3_64_digest(own) != self._digests[index * _DIGEST : (index + 1) * _DIGEST]:
                return first
            self._is_right[index] = True
        return None
