"""Keep each model's sizes in the user's cache folder, so that a later plan imports no backend."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lowvram_init
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.cli.commands.target import Target
from lowvram_init.integrations import patch_points
from lowvram_init.model.kinds import Granularity, Kind, Role
from lowvram_init.offload.savers.memory_saver import SAVERS
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.inventory import Inventory, Variant
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.speed import KernelCost, Layers, Work
from lowvram_init.system.folders import user_cache

_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "gguf", "vllm", "vllm-omni", "comfy-kitchen")


class StoredInventory:
    """One file for each model and set of options. It can always be made again, so any trouble with it is a miss.

    The file's name is a digest of the model and of the options that change its sizes. Inside, a fingerprint covers
    the model's files, the libraries' releases, our own source and the stored values. So a changed model replaces its
    old entry, and a damaged entry is never believed.
    """

    def __init__(self, target: Target) -> None:
        self._path = user_cache() / "plans" / f"{_digest(_subject(target))}.json"
        self._fingerprint = _digest(_state(target))  # before the build, so that a change during it is noticed
        self._is_in_the_model = self._path.resolve().is_relative_to(target.repository.folder.resolve())

    def read(self) -> Inventory | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            stored = json.loads(self._path.read_bytes())
            if stored["fingerprint"] == _digest([self._fingerprint, stored["inventory"]]):
                return _from_json(stored["inventory"])
        return None

    def write(self, inventory: Inventory) -> None:
        if self._is_in_the_model:
            return
        data = _as_json(inventory)
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                file.write(json.dumps({"fingerprint": _digest([self._fingerprint, data]), "inventory": data}))
            os.replace(file.name, self._path)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def _subject(target: Target) -> object:
    """All that changes sizes, but for the formats."""
    options, repository = target.options, target.repository
    return [
        [repository.name, target.args.revision] if repository.hub else repository.folder,
        [target.uses_omni, target.is_pipeline, target.subfolder, target.args.variant, target.dtype, target.offload],
        [options.ignore, options.include, options.unused, options.kernel, options.cache_dir is not None],
        [options.components, [dataclasses.astuple(lora) for lora in options.loras], options.trust_remote_code],
        repository.notes,
    ]


def _state(target: Target) -> object:
    """Configs and headers are known by their files' sizes and times, and on the Hub by the commit."""
    sources = [locate(source, name) for name, own in target.options.components.items() for source in own]
    sources += [locate(lora.path) for lora in target.options.loras]
    return [
        _repository_state(target.repository, target.repository.files()),
        [_repository_state(s.repository, (s.folder / name for name in s.names)) for s in sources],
        [source.file for source in sources],
        [patch_points.installed(name) for name in _LIBRARIES],
        _file_states(sorted(Path(lowvram_init.__file__).parent.rglob("*.py"))),  # a git install keeps its version
    ]


def _repository_state(repository: Repository, paths: Iterable[Path]) -> object:
    return repository.hub.commit if repository.hub else _file_states(paths)


def _file_states(paths: Iterable[Path]) -> list[object]:
    states: list[object] = []
    for path in paths:
        with contextlib.suppress(OSError):  # whoever needs the file reports it
            status = path.stat()
            states.append([path, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return states


def _as_json(inventory: Inventory) -> dict[str, Any]:
    def group(size: GroupSize) -> dict[str, Any]:
        return vars(size) | {"role": size.role.value, "kind": size.kind.value}

    def variant(own: Variant) -> dict[str, Any]:
        groups = {granularity.name: [group(size) for size in sizes] for granularity, sizes in own.groups.items()}
        work = dataclasses.asdict(own.work) if own.work else None
        included = variant(own.included) if own.included else None
        return vars(own) | {"groups": groups, "work": work, "included": included}

    return vars(inventory) | {
        "variants": {name: {f: variant(v) for f, v in own.items()} for name, own in inventory.variants.items()},
        "mode": inventory.mode.value,
        "estimator": inventory.estimator and vars(inventory.estimator),
        "savers": [[saver.name, vars(saver)] for saver in inventory.savers],
    }


def _from_json(data: dict[str, Any]) -> Inventory:
    def group(size: dict[str, Any]) -> GroupSize:
        return dataclasses.replace(GroupSize(**size), role=Role(size["role"]), kind=Kind(size["kind"]))

    def layers(own: dict[str, Any]) -> Layers:
        kernels = [
            KernelCost(name, kind, size, tuple(old), tuple(gone)) for name, kind, size, old, gone in own["kernels"]
        ]
        return dataclasses.replace(Layers(**own), kernels=kernels)

    def work(own: dict[str, Any]) -> Work:
        return Work([layers(one) for one in own["layers"]], own["attention_width"])

    def variant(own: dict[str, Any]) -> Variant:
        groups = {
            Granularity[granularity]: [group(size) for size in sizes] for granularity, sizes in own["groups"].items()
        }
        return dataclasses.replace(
            Variant(**own),
            groups=groups,
            work=work(own["work"]) if own["work"] else None,
            included=variant(own["included"]) if own["included"] else None,
        )

    savers = {saver.name: saver for saver in SAVERS}
    rebuilt: dict[str, Any] = {
        "variants": {name: {f: variant(v) for f, v in own.items()} for name, own in data["variants"].items()},
        "mode": Mode(data["mode"]),
        "estimator": data["estimator"] and ActivationEstimator(**data["estimator"]),
        "savers": [savers[name](**fields) for name, fields in data["savers"]],
    }
    return Inventory(**data | rebuilt)
