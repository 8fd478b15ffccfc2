"""Parse and validate the header of one safetensors file."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN, WeightFile
from lowvram_init.checkpoint.foreign import foreign_file
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip
LARGEST_HEADER = 100_000_000


class Header(NamedTuple):
    """What one or several files say that they hold."""

    tensors: dict[str, StoredTensor]  # in file order
    metadata: dict[str, Any]


def parse_header(file: WeightFile) -> Header:
    """The file need not be on this machine."""
    path, size, read = file.path, file.size, file.read
    start = read(0, min(size, 64)) if size else b""
    if foreign := foreign_file(start):
        raise CheckpointError(f"{path} {foreign}")
    length = int.from_bytes(start[:8], "little")
    if length > LARGEST_HEADER:
        raise _damaged(path, f"it claims a header of {length:,} bytes, over the limit of 100 MB")
    if size < 8 + max(length, 2):
        raise CheckpointError(f"{path} is cut off: its {size:,} bytes end inside the header. {DOWNLOAD_AGAIN}")
    try:
        entries = json.loads(read(8, length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"its header is not valid JSON ({error})") from error
    if not isinstance(entries, dict):
        raise _damaged(path, "its header is not a table of tensors")
    metadata = entries.pop("__metadata__", None)
    tensors = sorted((_entry(file, name, entry, 8 + length) for name, entry in entries.items()), key=_span)
    end, previous = 8 + length, "the header"
    for tensor in tensors:
        if tensor.offset != end:
            cause = "overlaps" if tensor.offset < end else "leaves a gap after"
            raise _damaged(path, f"tensor {tensor.name!r} {cause} {previous}")
        end, previous = end + tensor.nbytes, repr(tensor.name)
    if end > size:
        first = next(tensor for tensor in tensors if tensor.offset + tensor.nbytes > size)
        raise CheckpointError(
            f"{path} is cut off: it has {size:,} of {end:,} bytes, and tensor {first.name!r} is the first that is "
            f"incomplete. {DOWNLOAD_AGAIN}"
        )
    if end < size:
        raise _damaged(path, f"{size - end:,} bytes follow its last tensor")
    by_name = {tensor.name: tensor for tensor in tensors}
    if file.remote:
        file.remote.expect(by_name)
    return Header(by_name, metadata if isinstance(metadata, dict) else {})


def _span(tensor: StoredTensor) -> tuple[int, int]:
    return tensor.offset, tensor.nbytes


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is not a valid safetensors file: {cause}. {DOWNLOAD_AGAIN}")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name appears twice")
    return entries


def _counts(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item < 2**62 for item in value)


def _entry(file: WeightFile, name: str, entry: object, data_start: int) -> StoredTensor:
    path, fields = file.path, entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape", ""), fields.get("data_offsets", "")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise _damaged(path, f"tensor {name!r} has the unknown dtype {dtype!r}")
    if not _counts(shape) or len(shape) > 64 or math.prod(max(size, 1) for size in shape) >= 2**60:
        raise _damaged(path, f"tensor {name!r} has the impossible shape {str(shape)[:100]}")
    if not _counts(offsets) or len(offsets) != 2:
        raise _damaged(path, f"tensor {name!r} has negative or malformed offsets {str(offsets)[:100]}")
    tensor = StoredTensor(name, file, data_start + offsets[0], tuple(shape), DTYPES[dtype])
    if offsets[1] - offsets[0] != tensor.nbytes:
        cause = f"has {offsets[1] - offsets[0]:,} bytes, but its shape {shape} needs {tensor.nbytes:,}"
        raise _damaged(path, f"tensor {name!r} {cause}")
    return tensor
