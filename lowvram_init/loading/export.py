"""Write a quantized model as a folder that later loads with no arithmetic and no copy."""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from lowvram_init.checkpoint import exported
from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.reader import Reader, memory_of
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import BudgetError, OptionError
from lowvram_init.loading.chunks import ChunkLoader, SliceJob
from lowvram_init.model.model import Model, WeightSlice, as_rows
from lowvram_init.quant.formats import FORMATS, Format
from lowvram_init.system import host_memory
from lowvram_init.system.log import ByteProgress
from lowvram_init.system.sizes import MIB, mib

_BATCH = 64 * MIB
_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pth?|ckpt|gguf|onnx(_data)?|msgpack|h5|ot)($|\.index\.)")
# What vLLM-Omni fuses, for a model that was built without it and so shows no fusion itself.
_FUSIONS = (
    ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"), ("w1", "w3"), ("q", "k", "v"),
    ("wi_0", "wi_1"),
)  # fmt: skip


def formats_of(model: Model) -> dict[Path, dict[str, str]]:
    """The format of each tensor to quantize, by its checkpoint's folder and its name."""
    folders = {tensor: folder for folder, tensors in model.checkpoints.items() for tensor in tensors.values()}
    formats: dict[Path, dict[str, str]] = {
        f: {} for f in model.checkpoints if f.is_relative_to(model.repository.folder)
    }
    for weight in model.weights():
        for source in weight.sources:
            if isinstance(weight.scheme, Format) and folders[source] in formats:
                formats[folders[source]][source.name] = weight.scheme.name
    return formats


def _in_fusion_order(model: Model, tensors: Mapping[str, StoredTensor]) -> list[StoredTensor]:
    groups = {
        source.name: w.sources for w in model.weights() for source in w.sources if tensors.get(source.name) is source
    }
    ordered: dict[str, StoredTensor] = {}
    for name in (*groups, *tensors):
        group = groups.get(name, [tensors[name]])
        *path, layer, leaf = ["", *name.split(".")]
        for fusion in _FUSIONS:
            names = [".".join([*path, part, leaf])[1:] for part in fusion]
            if len(group) == 1 and layer in fusion and all(other in tensors for other in names):
                group = [tensors[other] for other in names]
        ordered |= {tensor.name: tensor for tensor in group}
    return list(ordered.values())


def _side_files(model: Model) -> list[Path]:
    """Configs, tokenizers, and whole folders that the model did not ask us to read."""
    root = model.repository.folder
    rewritten = {root, *model.checkpoints}
    files = (path for path in model.repository.files() if path.is_file())
    return [path for path in files if not (path.parent in rewritten and _WEIGHT_FILE.search(path.name))]


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """One writer for each folder. Errors of the disk become ours."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(out.with_name(f".{out.name}.lowvram-lock")):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BudgetError(f"The disk filled up while writing {out}. Free some space and run again.") from error
        raise OptionError(f"Cannot write {out} ({error}). Choose a folder that you may write to.") from error


def refuse_inside_model(repository: Repository, out: Path) -> None:
    source = repository.folder.resolve()
    if out.resolve().is_relative_to(source) or source.is_relative_to(out.resolve()):
        raise OptionError(f"{out} overlaps the model's own folder, {source}. Choose a folder outside it.")


def refuse_foreign_folder(out: Path) -> None:
    """Only an empty folder, or an export with nothing added to it, may be replaced."""
    if not out.exists():
        return
    ours: set[str] = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        ours = {exported.MANIFEST, *json.loads((out / exported.MANIFEST).read_bytes())["files"]}
    found = [p.relative_to(out).as_posix() for p in out.rglob("*") if not p.is_dir()] if out.is_dir() else [out.name]
    if others := sorted(set(found) - ours):
        raise OptionError(f"{out} holds {others[0]!r}, which no export wrote. Choose a new folder, or move that away.")


def write_export(model: Model, out: Path, device: torch.device, extra: Mapping[str, Any] | None = None) -> int:
    """Build the export beside `out`, then rename it into place. The caller holds the lock. Returns its size."""
    repository, formats = model.repository, formats_of(model)
    staging, replaced = (out.with_name(f".{out.name}{end}") for end in (exported.STAGING, ".lowvram-replaced"))
    for leftover in (staging, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    layouts = {}
    for folder, quantized in formats.items():
        path = staging / folder.relative_to(repository.folder) / exported.WEIGHTS
        layouts[folder] = (path, *exported.lay_out(path, _in_fusion_order(model, model.checkpoints[folder]), quantized))
    side_files = _side_files(model)
    size = sum(path.stat().st_size for path in side_files)
    size += sum(max(t.offset + t.nbytes for t in placed.values()) for _, _, placed in layouts.values())
    if size > (free := shutil.disk_usage(out.parent).free):
        raise BudgetError(f"{out} needs {mib(size)}, and its disk has {mib(free)} free. Free some, or use another.")
    sources = [tensor for folder in formats for tensor in model.checkpoints[folder].values()]
    repository.fetch(tensor.path for tensor in sources)
    try:
        for path in side_files:
            twin = staging / path.relative_to(repository.folder)
            twin.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(repository.readable_folder / path.relative_to(repository.folder), twin)
        with contextlib.closing(Reader()) as reader, ByteProgress(sum(t.nbytes for t in sources), "Exporting") as bar:
            stream = ChunkLoader(reader, device, progress=bar.update)
            checked = {source for weight in model.weights() if weight.is_parameter for source in weight.sources}
            for folder, (path, header, placed) in layouts.items():
                _write_weights(path, header, placed, model.checkpoints[folder], stream, checked)
        _write_manifest(model, staging, formats, extra or {})
        if out.exists():
            out.rename(replaced)
        staging.rename(out)
    finally:
        if replaced.exists() and not out.exists():
            replaced.rename(out)
        for leftover in (staging, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
    return size


def _write_weights(
    path: Path,
    header: bytes,
    placed: Mapping[str, StoredTensor],
    sources: Mapping[str, StoredTensor],
    stream: ChunkLoader,
    checked: set[StoredTensor],
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    widest = max(as_rows(tensor.shape)[1] * tensor.dtype.itemsize for tensor in placed.values())
    scratch = host_memory.empty([max(_BATCH, widest)], torch.uint8)
    with path.open("wb") as file:
        file.write(header)
        for target in sorted(placed.values(), key=lambda tensor: tensor.offset):
            source = sources[target.name]
            rows, columns = as_rows(target.shape)
            row_bytes = columns * target.dtype.itemsize
            step = len(scratch) // max(1, row_bytes)
            for start in range(0, rows if columns else 0, step):
                count = min(step, rows - start)
                values = scratch[: count * row_bytes].view(target.dtype).view(count, columns)
                scales = torch.empty(count, 1, dtype=torch.float32, device="cpu") if target.scales else None
                weight_slice, format = (
                    WeightSlice(source, count, columns, columns, start),
                    FORMATS.get(target.format or ""),
                )
                stream.run([SliceJob(weight_slice, values, scales, format, must_be_finite=source in checked)])
                if target.scales and scales is not None:
                    file.seek(target.scales.offset + 4 * start)
                    file.write(memory_of(scales))
                file.seek(target.offset + start * row_bytes)
                file.write(memory_of(values))


def _write_manifest(
    model: Model, staging: Path, formats: Mapping[Path, Mapping[str, str]], extra: Mapping[str, Any]
) -> None:
    """Last, and only once all else is on the disk: a folder without it does not load."""
    repository, files = model.repository, {}
    for path in sorted(path for path in staging.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        files[path.relative_to(staging).as_posix()] = {
            "bytes": path.stat().st_size,
            "mtime_ns": path.stat().st_mtime_ns,
        }
    manifest = {
        "format_version": exported.VERSION,
        "written_by": f"lowvram-init {version('lowvram-init')}",
        "source": repository.name if repository.hub else str(repository.folder),
        "revision": repository.hub.commit if repository.hub else None,
        "quantization": {
            folder.relative_to(repository.folder).as_posix(): next(iter(quantized.values()), None)
            for folder, quantized in formats.items()
        },
        "files": files,
    }
    with (staging / exported.MANIFEST).open("w") as text:
        json.dump(manifest | dict(extra), text, indent=2)
        text.flush()
        os.fsync(text.fileno())
