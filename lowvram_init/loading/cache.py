"""`cache_dir`: export on the first start, and read the export on later ones."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path

import torch

from lowvram_init.checkpoint import exported
from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.loading import export
from lowvram_init.model.lazy_head import lazy_heads
from lowvram_init.model.model import Model
from lowvram_init.planning.selection import is_export
from lowvram_init.quant.torchao_engine import TorchaoScheme
from lowvram_init.system.log import logger


def can_hold(model: Model) -> bool:
    """Whether there is anything to cache. Raises where there is, but the format cannot hold it."""
    if any(isinstance(weight.scheme, TorchaoScheme) for weight in model.weights()):
        raise UnsupportedError(
            "An export or cache_dir holds fp8 and int8 only, not a torchao format. Use one of those."
        )
    if any(weight.delta for weight in model.weights()):
        raise UnsupportedError("An export or cache_dir cannot hold a distilled LoRA. Leave one of the two out.")
    return any(weight.scheme for weight in model.weights()) and not is_export(model)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _source_key(model: Model) -> str:
    """A Hub commit names its bytes. A local file is known by its size and the times of its last change."""
    if model.repository.hub:
        return model.repository.hub.commit
    paths = {tensor.path for tensors in model.checkpoints.values() for tensor in tensors.values()}
    paths |= {path for path in model.repository.files() if path.suffix == ".json" and path.exists()}
    return _digest({str(p): (p.stat().st_size, p.stat().st_mtime_ns, p.stat().st_ctime_ns) for p in paths})


def _open(model: Model, entry: Path, source_key: str) -> dict[StoredTensor, StoredTensor] | None:
    """The cached twin of each source tensor. None if the entry is absent, stale or damaged."""
    try:
        repository = Repository(entry)
        manifest = exported.read_manifest(repository, entry)
        now = {name: (entry / name).stat() for name in manifest["files"]}
        untouched = {name: {"bytes": s.st_size, "mtime_ns": s.st_mtime_ns} for name, s in now.items()}
        if manifest.get("source_key") != source_key or manifest["files"] != untouched:
            return None
        twins: dict[StoredTensor, StoredTensor] = {}
        for folder in export.formats_of(model):
            cached = exported.open_export(repository, entry / folder.relative_to(model.repository.folder))
            twins |= {tensor: cached[name] for name, tensor in model.checkpoints[folder].items()}
    except (CheckpointError, OSError, KeyError):
        return None
    return twins


def use(model: Model, cache_dir: Path, device: torch.device) -> None:
    """Point the model's weights at its cache entry, which is written first if need be."""
    repository = model.repository
    origin = repository.name if repository.hub else str(repository.folder.resolve())
    layers = {folder.relative_to(repository.folder).as_posix(): f for folder, f in export.formats_of(model).items()}
    # The quantized layers stand for every option that changes bytes. The files and their times are checked inside,
    # so that a changed model replaces its old entry.
    files = sorted({t.path.name for tensors in model.checkpoints.values() for t in tensors.values()})
    key = _digest([exported.VERSION, origin, layers, files])
    entry = cache_dir.absolute() / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(origin).name)[:64]}-{key[:16]}"
    export.refuse_inside_model(repository, entry)
    source_key = _source_key(model)
    twins = _open(model, entry, source_key)
    if twins is None:
        with export.locked(entry):
            twins = _open(model, entry, source_key)  # another server may have written it while we waited
            if twins is None:
                logger.info("%s the cache entry %s", "Rebuilding" if entry.exists() else "Writing", entry)
                export.write_export(model, entry, device, {"source_key": source_key})
                twins = _open(model, entry, source_key)
    if twins is None:
        raise CheckpointError(f"{entry} changed right after it was written. Check the disk, or use another cache_dir.")
    for weight in model.weights():
        weight.slices = [
            dataclasses.replace(weight_slice, source=twins.get(weight_slice.source, weight_slice.source))
            if isinstance(weight_slice.source, StoredTensor)
            else weight_slice
            for weight_slice in weight.slices
        ]
    for head in lazy_heads(model):
        head.source = twins.get(head.source, head.source)
    model.notes.append(f"Read from the cache entry {entry}.")
