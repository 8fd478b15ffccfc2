"""Choose one set of weight files in a folder, and list its tensors."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN
from lowvram_init.checkpoint.header import Header, parse_header
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.suffixes import SAFETENSORS, is_safetensors
from lowvram_init.errors import CheckpointError, listed

_USUAL_STEMS = ("diffusion_pytorch_model", "model")
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_INDEX = re.compile(r"(.+?)(?:\.(\w+))?\.(?:safetensors|sft)\.index(?:\.(\w+))?\.json", re.IGNORECASE)


def read_headers(
    repository: Repository, subfolder: str = "", variant: str | None = None, patterns: Sequence[str] | None = None
) -> Header:
    """The tensors of one model, as they are stored. `patterns` name the files outright, where a model does that."""
    folder = repository.folder / subfolder
    weight_map: dict[str, str] = {}
    if patterns:
        files = _matching(repository, subfolder, patterns)
    else:
        files = _choose(folder, repository.names(subfolder), variant)
    if _INDEX.fullmatch(files[0]):
        weight_map = _read_index(repository, folder / files[0])
        files = sorted(set(weight_map.values()))
    return _gather(repository, folder, files, weight_map)


def variants(names: Sequence[str]) -> set[str | None]:
    return {variant for _, variant in _sets(names)}


def _sets(names: Sequence[str]) -> dict[tuple[str, str | None], list[str]]:
    """File names by stem and variant."""
    sets: dict[tuple[str, str | None], list[str]] = {}
    for name in names:
        if index := _INDEX.fullmatch(name):
            sets.setdefault((index[1], index[2] or index[3]), []).append(name)
        elif is_safetensors(name):
            stem, _, variant = _SHARD.sub("", SAFETENSORS.sub("", name)).partition(".")
            sets.setdefault((stem, variant or None), []).append(name)
    return sets


def _choose(folder: Path, names: Sequence[str], variant: str | None) -> list[str]:
    """An index, or else the files themselves."""
    sets = _sets(names)
    if not sets:
        foreign.refuse_other_formats(folder, names)
    usual = [key for key in sets if key[0] in _USUAL_STEMS] or list(sets)
    keys = [key for key in usual if key[1] == variant] or ([] if variant else usual)
    if not keys:
        there = ", ".join(sorted(found or "none" for _, found in usual))
        raise CheckpointError(f"{folder} has no weights of variant {variant!r}. Choose among: {there}.")
    if len(keys) > 1:
        keys = [key for key in keys if key[1] == keys[0][1] and any(map(_INDEX.fullmatch, sets[key]))] or keys
    if len(keys) > 1 or (keys[0][1] != variant and len(usual) > 1):
        raise CheckpointError(
            f"{folder} holds several sets of weights ({', '.join(sets[key][0] for key in usual)}). "
            "Name a variant, or move the spare ones away."
        )
    files = sets[keys[0]]
    if indexes := [name for name in files if _INDEX.fullmatch(name)]:
        return indexes[:1]
    if whole := [name for name in files if not _SHARD.search(name)]:
        return whole
    counts = {int(total) for name in files for _, total in _SHARD.findall(name)}
    if counts != {len(files)}:
        raise CheckpointError(
            f"{folder} has no index, and its shards are not one whole set: {', '.join(files)}. "
            "Download the missing files, and remove stale ones."
        )
    return files


def _matching(repository: Repository, subfolder: str, patterns: Sequence[str]) -> list[str]:
    for pattern in map(PurePosixPath, patterns):
        names = fnmatch.filter(repository.names(str(subfolder / pattern.parent)), pattern.name)
        if files := [str(pattern.parent / name) for name in names if is_safetensors(name)]:
            return files
    foreign.refuse_other_formats(repository.folder / subfolder, repository.names(subfolder))


def _read_index(repository: Repository, path: Path) -> dict[str, str]:
    weight_map = repository.read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names. {DOWNLOAD_AGAIN}")
    for name in set(weight_map.values()):
        shard = PurePosixPath(name.replace("\\", "/"))
        if shard.is_absolute() or ".." in shard.parts:
            raise CheckpointError(
                f"{path} points outside its folder, to {name!r}. Get the model from a source that you trust."
            )
        if not is_safetensors(name) or not name.isprintable() or len(name.encode()) > 255:
            raise CheckpointError(f"{path} names {name[:80]!r}, which is not a safetensors file. {DOWNLOAD_AGAIN}")
    return weight_map


def _gather(repository: Repository, folder: Path, files: Sequence[str], weight_map: dict[str, str]) -> Header:
    tensors, metadata = header = Header({}, {})
    promised: dict[str, list[str]] = {}
    for name, home in weight_map.items():
        promised.setdefault(home, []).append(name)
    problems = []
    for file in files:
        try:
            found, own_metadata = parse_header(repository.open_file(folder / file))
        except CheckpointError as error:
            problems.append(str(error))
            continue
        problems += [
            f"{folder / file} lacks the tensor {name!r}, which the index puts there. {DOWNLOAD_AGAIN}"
            for name in promised.get(file, ())
            if name not in found
        ]
        metadata.update(own_metadata)
        for name, tensor in found.items():
            if weight_map.get(name, file) != file:
                continue  # a stale copy: the index knows better
            if name in tensors:
                problems.append(f"{name!r} is in both {tensors[name].path} and {file}. Remove the stale file.")
            tensors[name] = tensor
    if problems:
        raise CheckpointError(problems[0] if len(problems) == 1 else f"{folder} cannot be loaded:{listed(problems)}")
    return header
