"""Our own exports, as `docs/export.md` describes them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowvram_init.checkpoint.checksums import Checksums
from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.header import DTYPES, parse_header
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register
from lowvram_init.checkpoint.stored import TRANSPOSED, StoredTensor, as_rows
from lowvram_init.errors import CheckpointError, first_line
from lowvram_init.quant.formats import FP8, INT8, Format
from lowvram_init.quant.formats.base import described

VERSION = 2
MANIFEST = "lowvram.json"
# Not the usual file and tensor names: other loaders must fail here, not take codes for weights.
WEIGHTS = "lowvram.safetensors"
STAGING = ".lowvram-partial"  # ends the name of the folder in which an export is built
_LAYERS, _ABSENT = "lowvram_layers", "lowvram_absent"
_BY_NAME = (INT8, FP8)  # known from their tensors' names; the header describes the others
_EXPORT_AGAIN = "Run `lowvram export` again."
_COPY_AGAIN = "Copy or download the export again, or run `lowvram export` again."
_NEVER_LOADED = {"", ".md", ".pdf", ".png", ".jpg", ".jpeg", ".webp", ".gif", ".mp4"}
_PAGE = 4096


def read_manifest(repository: Repository, root: Path) -> dict[str, Any]:
    manifest = repository.read_json(root / MANIFEST)
    version = manifest.get("format_version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(f"{root / MANIFEST} has format version {version}. Upgrade lowvram-init to read it.")
    if version not in range(1, VERSION + 1) or not isinstance(manifest.get("files"), dict):
        raise CheckpointError(f"{root / MANIFEST} is damaged: it lacks format_version or files. {_EXPORT_AGAIN}")
    return manifest


def _part_names(name: str, format: Format) -> list[str]:
    others = format.tensors(1, format.column_multiple)[1:]
    return [f"{name}_{format.name}_codes", *(name + spec.name.removeprefix("weight") for spec in others)]


@register
class Export(Source):
    """A folder from `lowvram export`, or a cache entry."""

    priority = 1

    def recognises(self, location: Location) -> bool:
        return WEIGHTS in location.names

    def open(self, location: Location) -> Checkpoint:
        repository, folder = location.repository, location.folder
        root = next((path for path in (folder, *folder.parents[:2]) if (path / MANIFEST).is_file()), None)
        if root is None or root.name.endswith(STAGING):
            raise CheckpointError(
                f"{folder} is part of an unfinished export, or its {MANIFEST} is gone. {_EXPORT_AGAIN}"
            )
        manifest = read_manifest(repository, root)
        _refuse_missing_files(repository, root, manifest)
        file = repository.open_file(folder / WEIGHTS)
        file.best_mapped = file.trusted = True
        header = parse_header(file)
        tensors = dict(header.tensors)
        try:
            for name, (format, shape) in _layers(header.tensors, header.metadata).items():
                parts = [tensors.pop(part, None) for part in _part_names(name, format)]
                specs = [(spec.shape, spec.dtype) for spec in format.tensors(*as_rows(shape))]
                if [part and (part.shape, part.dtype) for part in parts] != specs:
                    raise CheckpointError(f"{file.path} is damaged: {name!r} has no matching scales. {_EXPORT_AGAIN}")
                tensors[name] = StoredTensor.quantized(name, shape, format, [part for part in parts if part])
                if name.endswith(TRANSPOSED):
                    tensors[name.removesuffix(TRANSPOSED)] = tensors.pop(name).transposed()
            for name, shape in json.loads(header.metadata.get(_ABSENT, "{}")).items():
                tensors[name] = StoredTensor.absent(name, shape, file, str(file.path))
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise CheckpointError(
                f"{file.path} describes a format that is damaged or unknown ({first_line(error)}). "
                "Upgrade lowvram-init, or export again."
            ) from error
        _hold_against(manifest, root, file, header.metadata)
        if not file.is_remote:
            file.verify(0, min((tensor.offset for tensor in header.tensors.values()), default=file.size))
        return tensors


def _refuse_missing_files(repository: Repository, root: Path, manifest: Mapping[str, Any]) -> None:
    """A component that is wholly gone, or lacks its weights, is reported by whoever needs it."""
    for name in manifest["files"]:
        path = root / name
        is_needed = path.suffix not in _NEVER_LOADED and path.name != WEIGHTS and path.parent.is_dir()
        if is_needed and not path.exists() and not (repository.hub and name in repository.hub.sizes):
            raise CheckpointError(f"{path} is missing, and {MANIFEST} lists it. {_COPY_AGAIN}")


def _hold_against(manifest: Mapping[str, Any], root: Path, file: WeightFile, metadata: Mapping[str, Any]) -> None:
    facts, version = manifest["files"].get(file.path.relative_to(root).as_posix()), manifest["format_version"]
    is_listed = isinstance(facts, dict) and facts.get("bytes") == file.size
    if not is_listed or metadata.get("lowvram_format_version") != str(version):
        raise CheckpointError(
            f"{file.path} is not the file that {MANIFEST} lists. {_COPY_AGAIN} To take a component from another "
            "export, use the components option."
        )
    try:
        file.checksums = Checksums(facts["xxh3"], file.size) if version > 1 else None
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{root / MANIFEST} is damaged: it lacks checksums. {_COPY_AGAIN}") from error
    file.damage = lambda cause: CheckpointError(f"{cause} {_COPY_AGAIN}")


def _layers(tensors: Checkpoint, metadata: Mapping[str, Any]) -> dict[str, tuple[Format, tuple[int, ...]]]:
    """The format and the shape of each quantized tensor, by its original name."""
    listed = json.loads(metadata.get(_LAYERS, "{}"))
    layers = {name: (described(entry["format"]), tuple(entry["shape"])) for name, entry in listed.items()}
    for format in _BY_NAME:
        ending = f"_{format.name}_codes"
        for name, codes in tensors.items():
            if name.endswith(ending):
                layers.setdefault(name.removesuffix(ending), (format, codes.shape))
    return layers


class Slot(NamedTuple):
    """Where one plain tensor goes in an exported file."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Layout(NamedTuple):
    """An exported file that is yet to be written."""

    header: bytes
    slots: dict[str, list[Slot]]  # by original name: the tensor itself, or its format's
    size: int


def lay_out(tensors: Sequence[StoredTensor], formats: Mapping[str, Format]) -> Layout:
    entries, layers = [], {}
    absent = {tensor.name: tensor.shape for tensor in tensors if tensor.is_absent}
    for tensor in (tensor for tensor in tensors if not tensor.is_absent):
        if (format := formats.get(tensor.name)) is None:
            entries.append((tensor.name, 0, tensor.name, tensor.shape, tensor.dtype))
            continue
        parts = zip(_part_names(tensor.name, format), format.tensors(*as_rows(tensor.shape)), strict=True)
        entries += [(tensor.name, index, name, spec.shape, spec.dtype) for index, (name, spec) in enumerate(parts)]
        if format not in _BY_NAME or len(tensor.shape) != 2:
            layers[tensor.name] = {"format": format.describe(), "shape": list(tensor.shape)}
    # Wide dtypes first keeps every tensor aligned. The sort is stable, so fused parts stay neighbours.
    entries.sort(key=lambda entry: (-entry[4].itemsize, entry[1]))
    metadata = {"format": "pt", "lowvram_format_version": str(VERSION)}
    metadata |= {key: json.dumps(value) for key, value in ((_LAYERS, layers), (_ABSENT, absent)) if value}
    header: dict[str, Any] = {"__metadata__": metadata}
    dtype_names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
    for _, _, name, shape, dtype in entries:
        start, end = end, end + torch.Size(shape).numel() * dtype.itemsize
        header[name] = {"dtype": dtype_names[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    slots: dict[str, list[Slot]] = {}
    for original, _, name, shape, dtype in sorted(entries, key=lambda entry: entry[1]):
        slots.setdefault(original, []).append(Slot(8 + len(text) + header[name]["data_offsets"][0], shape, dtype))
    return Layout(len(text).to_bytes(8, "little") + text, slots, 8 + len(text) + end)
