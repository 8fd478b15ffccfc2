"""Write a quantized model as a folder that later loads with no arithmetic and no copy."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lowvram_init.checkpoint.checksums import checksums_of
from lowvram_init.checkpoint.files import WeightFile, close_idle_files, memory_of
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import exported
from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.errors import BudgetError, OptionError
from lowvram_init.loading.chunks import ChunkLoader
from lowvram_init.loading.jobs import SliceJob
from lowvram_init.loading.staging_folder import is_leftover, staged
from lowvram_init.model.model import Box, Model, WeightSlice
from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.base import all_finite
from lowvram_init.system import huge_pages
from lowvram_init.system.log import ByteProgress
from lowvram_init.system.sizes import mib

_BATCH = 1 << 25  # weights
_WEIGHT_FILE = re.compile(
    r"\.(safetensors|sft|bin|pth?|ckpt|gguf|onnx(_data)?|msgpack|h5|ot)($|\.index\.)", re.IGNORECASE
)


def homes_of(model: Model) -> dict[tuple[str, WeightFile], tuple[Path, StoredTensor]]:
    """By a source's identity: its checkpoint's folder, and the whole tensor that it is a view or a run of."""
    return {t.identity: (folder, t) for folder, tensors in model.checkpoints.items() for t in tensors.values()}


def formats_of(model: Model) -> dict[Path, dict[str, Format]]:
    """The format of each quantized tensor, by its checkpoint's folder and its name."""
    formats = {
        folder: {name: format for name, tensor in tensors.items() if (format := tensor.as_one().format)}
        for folder, tensors in model.checkpoints.items()
        if folder.is_relative_to(model.repository.folder)
    }
    homes = homes_of(model)
    for weight in model.weights():
        for source in weight.sources:
            folder = homes[source.identity][0]
            if weight.format and not weight.is_stored_quantized and folder in formats:
                formats[folder][source.name] = weight.format
    return formats


def _in_fusion_order(model: Model, tensors: Mapping[str, StoredTensor]) -> list[StoredTensor]:
    own = {tensor.identity for tensor in tensors.values()}
    groups: dict[str, list[str]] = {}
    for weight in model.weights():
        fused = [source.name for source in weight.sources]
        groups |= {source.name: fused for source in weight.sources if source.identity in own}
    ordered: dict[str, StoredTensor] = {}
    for name in (*groups, *tensors):
        group = groups.get(name, [name])
        *path, layer, leaf = ["", *name.split(".")]
        for fusion in model.fusions:
            names = [".".join([*path, part, leaf])[1:] for part in fusion]
            if len(group) == 1 and layer in fusion and all(other in tensors for other in names):
                group = names
        ordered |= {member: tensors[member] for member in group}
    return list(ordered.values())


def _side_files(model: Model) -> list[Path]:
    """Configs, tokenizers, and whole folders that the model did not ask us to read."""
    root = model.repository.folder
    rewritten = {root, *model.checkpoints}
    files = sorted({*filter(Path.is_file, model.repository.files()), *model.repository.amendments})
    return [path for path in files if not (path.parent in rewritten and _WEIGHT_FILE.search(path.name))]


def refuse_inside_model(repository: Repository, out: Path) -> None:
    source, target = repository.folder.resolve(), Path(os.path.realpath(out))
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise OptionError(f"{out} overlaps the model's own folder, {source}. Choose a folder outside it.")


def refuse_foreign_folder(out: Path) -> None:
    """Only an empty folder, or an export with nothing added or edited, may be replaced."""
    try:
        out.stat()
    except FileNotFoundError:
        return
    except OSError as error:
        raise OptionError(f"Cannot write {out} ({error.strerror}). Choose another folder.") from error
    ours: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        ours = {exported.MANIFEST: None, **json.loads((out / exported.MANIFEST).read_bytes())["files"]}
    found = [path for path in out.rglob("*") if path.is_symlink() or not path.is_dir()] if out.is_dir() else [out]
    for path in sorted(found):
        name = path.relative_to(out).as_posix() if path != out else out.name
        if path != out and is_leftover(Path(name)):
            continue
        if name not in ours or path.is_symlink():
            raise OptionError(f"{out} holds {name!r}, which no export wrote. Choose a new folder, or move that away.")
        if path.name not in (exported.MANIFEST, exported.WEIGHTS) and _was_edited(path, ours[name]):
            raise OptionError(f"{path} was edited after the export. Choose a new folder, or move that away.")


def _was_edited(path: Path, facts: object) -> bool:
    if not isinstance(facts, dict):
        return True
    if "xxh3" in facts:
        return checksums_of(path) != facts["xxh3"]
    return (path.stat().st_size, path.stat().st_mtime_ns) != (facts.get("bytes"), facts.get("mtime_ns"))


def write_export(model: Model, out: Path, device: torch.device, extra: Mapping[str, Any] | None = None) -> int:
    """The caller holds the lock. Returns its size."""
    try:
        with staged(out) as staging:
            return _write_files(model, out, staging, device, extra or {})
    finally:
        close_idle_files()


def _write_files(model: Model, out: Path, staging: Path, device: torch.device, extra: Mapping[str, Any]) -> int:
    repository, formats = model.repository, formats_of(model)
    layouts = {
        folder: exported.lay_out(_in_fusion_order(model, model.checkpoints[folder]), quantized)
        for folder, quantized in formats.items()
    }
    side_files = _side_files(model)
    size = sum(path.stat().st_size for path in side_files if path.exists())
    size += sum(layout.size for layout in layouts.values())
    if size > (free := shutil.disk_usage(staging).free):
        raise BudgetError(f"{out} needs {mib(size)}, and its disk has {mib(free)} free. Free some, or use another.")
    sources = [tensor for folder in formats for tensor in model.checkpoints[folder].values() if not tensor.is_absent]
    for file in {file for tensor in sources for file in tensor.files()}:
        file.fetch()
    for path in side_files:
        target = staging / path.relative_to(repository.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(repository.readable_folder / path.relative_to(repository.folder), target)
    with ByteProgress(sum(tensor.nbytes for tensor in sources), "Exporting") as bar:
        chunks = ChunkLoader(device, progress=bar.update)
        for folder, layout in layouts.items():
            path = staging / folder.relative_to(repository.folder) / exported.WEIGHTS
            _write_weights(path, layout, _jobs(model, folder, formats[folder]), chunks)
    for file in {file for tensor in sources for file in tensor.files()}:
        file.check_unchanged()
    _write_manifest(model, staging, formats, extra)
    return size


def _jobs(model: Model, folder: Path, formats: Mapping[str, Format]) -> Iterator[tuple[str, slice, SliceJob]]:
    """Each tensor's name, which of its slots to fill, and the job that would fill them whole."""
    parameters = {source.identity for weight in model.weights() if weight.is_parameter for source in weight.sources}
    for name, tensor in model.checkpoints[folder].items():
        source = tensor.as_one()
        if source.format:
            for index, part in enumerate(source.parts):
                is_finite = functools.partial(source.format.is_finite, index)
                yield name, slice(index, index + 1), SliceJob(WeightSlice.whole(part), is_finite=is_finite)
        elif not source.is_absent:
            check = all_finite if source.identity in parameters else None
            yield name, slice(None), SliceJob(WeightSlice.whole(source), format=formats.get(name), is_finite=check)


def _write_weights(
    path: Path, layout: exported.Layout, jobs: Iterable[tuple[str, slice, SliceJob]], chunks: ChunkLoader
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(layout.header)
        for name, which, job in sorted(jobs, key=lambda entry: layout.slots[entry[0]][entry[1]][0].offset):
            slots, (_, _, rows, columns) = layout.slots[name][which], job.slice.box
            step = max(1, _BATCH // max(1, columns))
            for start in range(0, rows if columns else 0, step):
                count = min(step, rows - start)
                targets = [huge_pages.empty((count, as_rows(slot.shape)[1]), slot.dtype) for slot in slots]
                batch = WeightSlice(job.slice.source, Box(0, 0, count, columns), start)
                chunks.run([dataclasses.replace(job, slice=batch, targets=targets)])
                for slot, target in zip(slots, targets, strict=True):
                    file.seek(slot.offset + start * target[0].nbytes)
                    file.write(memory_of(target))


def _write_manifest(
    model: Model, staging: Path, formats: Mapping[Path, Mapping[str, Format]], extra: Mapping[str, Any]
) -> None:
    """Last, and only once all else is on the disk: a folder without it does not load."""
    repository, files = model.repository, {}
    for path in sorted(path for path in staging.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        files[path.relative_to(staging).as_posix()] = {
            "bytes": path.stat().st_size,
            "mtime_ns": path.stat().st_mtime_ns,
            "xxh3": checksums_of(path),
        }
    manifest = {
        "format_version": exported.VERSION,
        "written_by": f"lowvram-init {version('lowvram-init')}",
        "source": repository.name if repository.hub else str(repository.folder),
        "revision": repository.hub.commit if repository.hub else None,
        "quantization": {
            folder.relative_to(repository.folder).as_posix(): next((format.name for format in quantized.values()), None)
            for folder, quantized in formats.items()
        },
        "files": files,
    }
    with (staging / exported.MANIFEST).open("w") as text:
        json.dump(manifest | dict(extra), text, indent=2)
        text.flush()
        os.fsync(text.fileno())
