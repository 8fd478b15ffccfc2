"""The header of a GGUF file, through the `gguf` package's reader."""

import struct
import tempfile
from typing import Any, NamedTuple

import gguf
import numpy as np

from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN, WeightFile
from lowvram_init.checkpoint.foreign import foreign_file
from lowvram_init.checkpoint.header import LARGEST_HEADER
from lowvram_init.errors import CheckpointError, first_line

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_MOST_ENTRIES = 100_000
_STEP = 1 << 20


class GgufEntry(NamedTuple):
    """One tensor, as the header describes it. Shapes are in PyTorch's order."""

    name: str
    type: str
    offset: int
    shape: tuple[int, ...]
    original_shape: tuple[int, ...]


class _HeaderReader(gguf.GGUFReader):
    """Reads by range, so the file may be on the Hub, and skips a tokenizer, which takes the stock reader seconds."""

    def __init__(self, file: WeightFile) -> None:
        self._file, self._head = file, b""
        self.entries: list[GgufEntry] = []
        with tempfile.NamedTemporaryFile() as unused:  # the base class maps a file before it reads anything
            unused.truncate(1)
            super().__init__(unused.name)

    def _reach(self, end: int) -> bytes:
        if end > min(self._file.size, LARGEST_HEADER):
            raise ValueError("its header runs past its end, or past the limit of 100 MB")
        if end > len(self._head):
            self._head += self._file.read(len(self._head), max(end, 2 * len(self._head), _STEP) - len(self._head))
        return self._head

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        offset, count = int(offset), int(count)
        return np.frombuffer(self._reach(offset + count * np.dtype(dtype).itemsize), dtype, count, offset)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I" or max(count, self.fields["GGUF.tensor_count"].contents()) > _MOST_ENTRIES:
            raise ValueError(f"it is big-endian, or claims over {_MOST_ENTRIES:,} entries")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = struct.unpack_from("<IQ", self._reach(orig_offs + 12), orig_offs)
        start = end = orig_offs + 12
        types = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item_type)]
        if item_type != gguf.GGUFValueType.STRING:
            # The stock reader makes an object of each item.
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            return 12 + items.nbytes, [items], [0], types
        self._reach(end + 8 * count)
        for _ in range(count):
            end += 8 + struct.unpack_from("<Q", self._reach(end + 8), end)[0]
        return end - orig_offs, [], [], types

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dimensions, raw_type, offset = field.parts
            known = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
            kind, shape = known.get(int(raw_type[0]), f"type {raw_type[0]}"), tuple(reversed(dimensions.tolist()))
            original = self.get_field(_ORIGINAL_SHAPE + field.name)
            original_shape = tuple(map(int, original.contents())) if original else shape
            if int(offset[0]) % int(self.alignment) or max(len(shape), len(original_shape)) > 8:
                raise ValueError(f"{field.name[:80]!r} has an impossible offset or shape")
            self.entries.append(GgufEntry(field.name, kind, int(start_offs) + int(offset[0]), shape, original_shape))


def read_gguf_header(file: WeightFile) -> list[GgufEntry]:
    if not (start := file.read(0, 64)).startswith(b"GGUF"):
        cause = foreign_file(start) or f"is not a GGUF file, whatever its name says. {DOWNLOAD_AGAIN}"
        raise CheckpointError(f"{file.path} {cause}")
    try:
        return _HeaderReader(file).entries
    except (ValueError, KeyError, IndexError, TypeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(
            f"{file.path} is not a valid GGUF file ({first_line(error)}). {DOWNLOAD_AGAIN}"
        ) from error
