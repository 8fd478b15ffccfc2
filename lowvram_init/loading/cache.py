"""`cache_dir`: export on the first start, and read the export on later ones."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, exported
from lowvram_init.checkpoint.stored import TRANSPOSED, StoredTensor
from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.loading import cache_keys, export, staging_folder
from lowvram_init.model.model import Model, Weight, WeightSlice
from lowvram_init.system.log import logger

CachedCopies = Mapping[Path, Mapping[str, StoredTensor]]  # the entry's tensors, by the model's folder and their name


T = TypeVar("T")


class _DamagedEntryError(CheckpointError):
    pass


def _discard(entry: Path, cause: str) -> CheckpointError:
    with contextlib.suppress(OSError):
        (entry / exported.MANIFEST).unlink()
    return _DamagedEntryError(f"{cause} It is a cache entry: load the model again, and it is rebuilt.")


def rebuilding_damaged_entries(load: Callable[[], T]) -> T:
    """Damage shows only as the weights are read, and a model that is half filled must be built anew."""
    with contextlib.suppress(_DamagedEntryError):
        return load()
    return load()


def can_hold(model: Model) -> bool:
    """Whether there is anything to cache. Raises where there is, but an export cannot hold it."""
    made = [weight.format for weight in model.weights() if weight.format and not weight.is_stored_quantized]
    if any(not format.kind for format in made):
        raise UnsupportedError("An export or cache_dir cannot hold a torchao format. Use one of lowvram's own.")
    if any(delta.fingerprint is None for weight in model.weights() for delta in weight.deltas):
        raise UnsupportedError("An export or cache_dir cannot hold a distilled LoRA. Leave one of the two out.")
    return bool(made)


def _entry(model: Model, cache_dir: Path) -> Path:
    """The quantized layers stand for every option that changes bytes.

    The files' times are checked inside the entry, so that a changed model replaces its old one.
    """
    repository = model.repository
    origin = repository.name if repository.hub else str(repository.folder.resolve())
    layers = {
        folder.relative_to(repository.folder).as_posix(): {name: format.name for name, format in formats.items()}
        for folder, formats in export.formats_of(model).items()
    }
    files = sorted({t.path.name for tensors in model.checkpoints.values() for t in tensors.values()})
    # The 1 stays in every format version, so that old entries are found.
    key = cache_keys.digest([1, origin, layers, files])
    return cache_dir.absolute() / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(origin).name)[:64]}-{key[:16]}"


def _open(model: Model, entry: Path, source_key: str) -> CachedCopies | None:
    """None if the entry is absent, stale or damaged."""
    try:
        repository = Repository(entry)
        manifest = exported.read_manifest(repository, entry)
        now = {name: (entry / name).stat() for name in manifest["files"]}
        recorded = {name: (facts["bytes"], facts["mtime_ns"]) for name, facts in manifest["files"].items()}
        untouched = recorded == {name: (status.st_size, status.st_mtime_ns) for name, status in now.items()}
        key = manifest.get("source_key")
        if not untouched or not (key == source_key or cache_keys.is_first_key(model, key)):
            return None
        copies = {}
        for folder, formats in export.formats_of(model).items():
            cached = exported.Export().open(Location(repository, str(folder.relative_to(model.repository.folder))))
            transposed = [name.removesuffix(TRANSPOSED) for name in formats if name.endswith(TRANSPOSED)]
            cached = {**cached, **{name + TRANSPOSED: cached[name].transposed() for name in transposed}}
            copies[folder] = {name: cached[name] for name in model.checkpoints[folder]}
            for tensor in cached.values():
                tensor.file.damage = functools.partial(_discard, entry)
            if any(cached[name].format != format for name, format in formats.items()):
                return None
    except (CheckpointError, OSError, KeyError, TypeError):
        return None
    return copies


def use(model: Model, cache_dir: Path, device: torch.device) -> Model:
    """The model with its weights in its cache entry, which is written first if need be."""
    entry, source_key = _entry(model, cache_dir), cache_keys.source_key(model)
    export.refuse_inside_model(model.repository, entry)
    copies = _open(model, entry, source_key)
    if copies is None:
        with staging_folder.locked(entry):
            copies = _open(model, entry, source_key)  # another server may have written it while we waited
            if copies is None:
                logger.info("%s the cache entry %s", "Rebuilding" if entry.exists() else "Writing", entry)
                export.write_export(model, entry, device, {"source_key": source_key})
                copies = _open(model, entry, source_key)
    if copies is None:
        raise CheckpointError(f"{entry} changed right after it was written. Check the disk, or use another cache_dir.")
    return _redirected(model, copies).with_notes(f"Read from the cache entry {entry}.")


def _redirected(model: Model, copies: CachedCopies) -> Model:
    homes = export.homes_of(model)

    def cached_copy(source: StoredTensor, row: int) -> tuple[StoredTensor, int]:
        """The cached tensor, and its row that holds `row` of `source`."""
        folder, whole = homes[source.identity]
        if folder not in copies:
            return source, row
        top = 0
        for run in whole.runs_in(0, whole.shape[0]) if whole.runs else ():
            if run.tensor == source and run.start <= row < run.start + run.size:
                return copies[folder][whole.name], top + row - run.start
            top += run.size
        cached = copies[folder][whole.name]
        return cached if source.shape == whole.shape else cached.viewed(source.shape), row

    def redirect(part: WeightSlice, keeps_codes: bool) -> WeightSlice:
        source = part.source
        if not isinstance(source, StoredTensor):
            return part
        cached, row = cached_copy(source, part.source_row)
        # The entry has decoded these rows or merged their adapters, where the layer needs them as they are stored.
        if (source.format and cached.format != source.format) or (keeps_codes and source.deltas and not source.format):
            return part
        if source.format:  # the entry has its codes alone
            moved = (delta.within(part.source_row, part.box.rows, row) for delta in source.deltas)
            cached = dataclasses.replace(cached, deltas=tuple(filter(None, moved)))
        return dataclasses.replace(part, source=cached, source_row=row)

    def change(weight: Weight) -> Weight:
        keeps_codes = weight.format is not None and weight.is_stored_quantized
        return dataclasses.replace(weight, slices=[redirect(part, keeps_codes) for part in weight.slices])

    def head(source: StoredTensor | None) -> StoredTensor | None:
        return source if source is None or source.all_deltas() else cached_copy(source, 0)[0]

    components = [
        dataclasses.replace(c, deferred_head=head(c.deferred_head)) for c in model.with_weights(change).components
    ]
    return dataclasses.replace(model, components=components)
