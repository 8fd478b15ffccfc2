"""The format of an exported folder, as `docs/export.md` describes it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lowvram_init.checkpoint.header import DTYPES, StoredTensor
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError

VERSION = 1
MANIFEST = "lowvram.json"
# Not the usual file and tensor names: other loaders must fail here, not take codes for weights.
WEIGHTS = "lowvram.safetensors"
STAGING = ".lowvram-partial"  # ends the name of the folder in which an export is built
CODES, SCALES = "_{}_codes", "_scale"
_FORMATS = ("int8", "fp8")
_EXPORT_AGAIN = "Run `lowvram export` again."
_PAGE = 4096


def read_manifest(repository: Repository, root: Path) -> dict[str, Any]:
    manifest = repository.read_json(root / MANIFEST)
    version = manifest.get("format_version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(f"{root / MANIFEST} has format version {version}. Upgrade lowvram-init to read it.")
    if version != VERSION or not isinstance(manifest.get("files"), dict):
        raise CheckpointError(f"{root / MANIFEST} is damaged: it lacks format_version or files. {_EXPORT_AGAIN}")
    return manifest


def open_export(repository: Repository, folder: Path) -> dict[str, StoredTensor]:
    """The tensors under their original names, each quantized one joined to its scales."""
    root = next((path for path in (folder, *folder.parents[:2]) if (path / MANIFEST).is_file()), None)
    if root is None or root.name.endswith(STAGING):
        raise CheckpointError(f"{folder} is part of an unfinished export, or its {MANIFEST} is gone. {_EXPORT_AGAIN}")
    read_manifest(repository, root)
    stored = repository.read_header(folder / WEIGHTS)
    tensors = dict(stored)
    for name, codes in stored.items():
        for format_name in _FORMATS:
            original = name.removesuffix(CODES.format(format_name))
            if original == name:
                continue
            scales = tensors.pop(original + SCALES, None)
            shaped = len(codes.shape) == 2 and scales is not None and scales.shape == (codes.shape[0], 1)
            if not (shaped and scales and scales.dtype == torch.float32 and codes.dtype == torch.int8):
                raise CheckpointError(f"{codes.path} is damaged: {name!r} has no matching scales. {_EXPORT_AGAIN}")
            del tensors[name]
            tensors[original] = dataclasses.replace(codes, name=original, format=format_name, scales=scales)
    return tensors


def lay_out(
    path: Path, tensors: Sequence[StoredTensor], formats: Mapping[str, str]
) -> tuple[bytes, dict[str, StoredTensor]]:
    """The header of an exported file, and where each tensor's bytes go, by original name."""
    entries = []
    for tensor in tensors:
        if tensor.name in formats:
            entries.append((tensor.name + CODES.format(formats[tensor.name]), tensor.shape, torch.int8))
            entries.append((tensor.name + SCALES, (tensor.shape[0], 1), torch.float32))
        else:
            entries.append((tensor.name, tensor.shape, tensor.dtype))
    # Wide dtypes first keeps every tensor aligned. The sort is stable, so fused parts stay neighbours.
    entries.sort(key=lambda entry: (-entry[2].itemsize, entry[0].removesuffix(SCALES) in formats))
    names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt", "lowvram_format_version": str(VERSION)}}
    placed, end = {}, 0
    for name, shape, dtype in entries:
        placed[name] = StoredTensor(name, path, end, shape, dtype)
        start, end = end, end + placed[name].nbytes
        header[name] = {"dtype": names[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    placed = {name: dataclasses.replace(entry, offset=entry.offset + 8 + len(text)) for name, entry in placed.items()}
    for name, format_name in formats.items():
        codes = placed.pop(name + CODES.format(format_name))
        placed[name] = dataclasses.replace(codes, name=name, format=format_name, scales=placed.pop(name + SCALES))
    return len(text).to_bytes(8, "little") + text, placed
