"""Quick looks at files, with none of a load's checks, so that hundreds of them can be told apart."""

import json
import os
import re
from collections.abc import Hashable
from pathlib import Path

from lowvram_init.checkpoint.header import LARGEST_HEADER
from lowvram_init.checkpoint.suffixes import is_gguf
from lowvram_init.integrations.single_files.file_kinds import ADAPTER_SIGN, ALL_IN_ONE_PREFIX

_NO_COMPONENT = re.compile(f"{ADAPTER_SIGN}|{re.escape(ALL_IN_ONE_PREFIX)}".encode())
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def layout_of(path: Path) -> Hashable:
    """A hash of its tensors' names and shapes. It is None for a file that is surely no encoder or VAE."""
    if not os.path.isfile(path):
        return None
    if is_gguf(path.name):
        return path
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(length) if length <= LARGEST_HEADER else b""
        if _NO_COMPONENT.search(header):
            return None
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        return hash(frozenset((name, *entry["shape"]) for name, entry in entries.items()))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def are_copies(one: Path, other: Path) -> bool:
    """By their sizes, and by a few pages from all through them."""
    size = one.stat().st_size
    if size != other.stat().st_size:
        return False
    with one.open("rb") as first, other.open("rb") as second:
        pages = ((_SAMPLE_BYTES, size * number // _SAMPLES) for number in range(_SAMPLES))
        return all(os.pread(first.fileno(), *page) == os.pread(second.fileno(), *page) for page in pages)
