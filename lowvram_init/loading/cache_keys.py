"""What a cache entry was made from, as a key that changes whenever its weights would."""

import functools
import hashlib
import json
import os
import re
from pathlib import Path

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.model import Model

_HUB_SNAPSHOT = re.compile(r"(.*/models--[^/]+)/snapshots/[^/]+/.+")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def source_key(model: Model) -> str:
    """The recipe of every tensor, under its component and its name: its bytes, and its adapters in their order."""
    fingerprint = functools.cache(lambda file: digest(_fingerprint(file)))

    def recipe(tensor: StoredTensor) -> object:
        deltas = [[delta.change.recipe, delta.row, delta.rows, delta.change_row] for delta in tensor.deltas]
        place = [fingerprint(tensor.file), tensor.offset, tensor.shape, str(tensor.dtype)]
        return [place, tensor.format and tensor.format.name, tensor.parts, tensor.runs, deltas]

    tensors = {
        str(folder): {name: _as_cached(tensor) for name, tensor in checkpoint.items()}
        for folder, checkpoint in model.checkpoints.items()
    }
    repository = model.repository
    configs = repository.hub.commit if repository.hub else {str(path): _state(path) for path in _configs(model)}
    return digest([configs, json.dumps(tensors, sort_keys=True, default=recipe)])


def _as_cached(tensor: StoredTensor) -> object:
    """An entry holds only the codes of a tensor that is stored quantized, so its adapters do not count."""
    whole = tensor.as_one()
    return [whole.format.name, whole.shape, whole.parts] if whole.format else whole


def _configs(model: Model) -> list[Path]:
    return [path for path in model.repository.files() if path.suffix == ".json" and path.exists()]


def _times(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _state(path: Path) -> list[object]:
    """A local file is known by where its links lead, its size and the times of its last change."""
    return [os.path.realpath(path), *_times(path)]


def _fingerprint(file: WeightFile) -> list[object]:
    return [str(file.path)] if _is_from_the_hub(file) else _state(file.path)


def _is_from_the_hub(file: WeightFile) -> bool:
    """Then its path names its commit, and so its bytes, before the download as after it."""
    if file.is_remote:
        return True
    snapshot = _HUB_SNAPSHOT.fullmatch(str(file.path))
    if snapshot is None or not file.path.is_symlink():
        return False
    target = os.path.normpath(file.path.parent / os.readlink(file.path))
    return os.path.dirname(target) == f"{snapshot[1]}/blobs"


def is_first_key(model: Model, key: object) -> bool:
    """Whether an entry that has this key, of the first kind, is sure to hold this model.

    That kind is a digest of a set of files. It does not say which component a file filled, nor how often a LoRA was
    listed, so it is trusted only where the files can make one model alone.
    """
    tensors = [tensor for checkpoint in model.checkpoints.values() for tensor in checkpoint.values()]
    unpacked = [tensor for tensor in tensors if not tensor.as_one().format]
    # The first kind of key leaves out the LoRAs of a quantized tensor, even where the entry has them merged in.
    if any(tensor.all_deltas() or tensor.is_quantized for tensor in unpacked):
        return False
    adapters = {delta.change.file for tensor in tensors for delta in tensor.all_deltas()}
    files = {file for tensor in tensors for file in tensor.files()} - adapters
    return key == _first_key(model, files) and _has_one_reading(model, adapters)


def _first_key(model: Model, files: set[WeightFile]) -> str:
    repository = model.repository
    inside = {file for file in files if file.path.is_relative_to(repository.folder)}
    outside = [[str(file.path), *(() if _is_from_the_hub(file) else _times(file.path))] for file in files - inside]
    if repository.hub:
        key = repository.hub.commit
    else:
        key = digest({str(path): _times(path) for path in {*(file.path for file in inside), *_configs(model)}})
    return digest([key, sorted(outside, key=lambda found: str(found[0])), []]) if outside else key


def _has_one_reading(model: Model, adapters: set[WeightFile]) -> bool:
    """No two components could have had each other's files, and no file holds a second model."""
    layouts = [{name: tensor.shape for name, tensor in own.items()} for own in model.checkpoints.values()]
    if any(layouts.count(layout) > 1 for layout in layouts):
        return False
    for folder, checkpoint in model.checkpoints.items():
        files = {file for tensor in checkpoint.values() for file in tensor.files()} - adapters
        given = [file for file in files if file.path.parent != folder and file.path.suffix != ".gguf"]
        stored = sum(tensor.nbytes for file in given for tensor in parse_header(file).tensors.values())
        # A file may have a few tensors that its model does not need, but a second model is more than a hundredth.
        if sum(tensor.nbytes for tensor in checkpoint.values() if not tensor.is_absent) < 0.99 * stored:
            return False
    return True
