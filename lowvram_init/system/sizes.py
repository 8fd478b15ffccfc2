"""Byte counts as people type and read them."""

import re
from collections.abc import Sequence

from lowvram_init.errors import OptionError

MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?b|i)?|b)?")


def parse_size(value: object, option: str, may_be_zero: bool = False) -> int:
    """`GB` is 10^9 bytes. `GiB` and a bare `g` are 2^30. A number with no unit counts bytes."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match:
        number, prefix, suffix = match.groups()
        base = 1000 if suffix == "b" else 1024
        size = int(float(number) * (base ** ("kmgt".index(prefix) + 1) if prefix else 1))
        if size >= 10**6 or (may_be_zero and float(number) == 0):
            return size
    raise OptionError(f"{option}={value!r} is not a size of 1 MB or more. Write it as in 16GiB, 16GB or 15000MiB.")


def mib(size: int) -> str:
    return f"{size / MIB:,.1f} MiB" if 0 < abs(size) < 10 * MIB else f"{round(size / MIB):,} MiB"


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` hold words, the others figures."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in rows
    )
