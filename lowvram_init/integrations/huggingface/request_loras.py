"""Match a request's LoRA files to a model that is already loaded."""

import dataclasses
import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from lowvram_init.checkpoint.files import close_idle_files
from lowvram_init.checkpoint.stored import RowChange, StoredTensor, as_rows
from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.integrations.huggingface.loras import LoraSet
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.loading.request_adapters import RequestAdapters
from lowvram_init.model.branches import Part
from lowvram_init.model.input_scales import refuse_unapplied_scales
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Model
from lowvram_init.offload.residency import Residency
from lowvram_init.planning.options import Lora
from lowvram_init.system import host_memory

Deltas = dict[Hashable, list[RowChange]]  # by the run of a file's tensor that they change


class RequestLoras:
    """Holds the LoRAs of the latest request, which the next one reuses if it names the same files, unchanged.

    A file is matched to the checkpoints' tensors exactly as the `loras` option would be. Its changes then follow the
    slices that the load traced from those tensors to the weights, through fusion and tensor parallelism.
    """

    def __init__(self, planned: LoadPlan, residency: Residency | None) -> None:
        self._planned, self._residency = planned, residency
        self.key: Hashable = ()  # It tells these LoRAs from any others.
        self.adapters: RequestAdapters | None = None

    @property
    def change_more_than_the_denoisers(self) -> bool:
        return self.adapters is not None and self.adapters.roles != {Role.DIT}

    def select(self, loras: Sequence[Lora]) -> None:
        key = tuple((lora, _identity(Path(lora.path))) for lora in loras)
        if key == self.key:
            return
        self._hold((), None)
        if loras:
            try:
                self._hold(key, self._read(loras))
            finally:
                close_idle_files()

    def _hold(self, key: Hashable, adapters: RequestAdapters | None) -> None:
        self.key, self.adapters = key, adapters
        if self._residency is not None:
            self._residency.host_taken = adapters.host_bytes if adapters else 0

    def _read(self, loras: Sequence[Lora]) -> RequestAdapters:
        model = self._planned.skeleton
        files = LoraSet(model.repository, loras)
        for file in files.files:
            file.hold()  # Each read then checks that the file has not changed.
        deltas = _match(files, model)
        files.refuse_unapplied()
        spare = host_memory.available()
        if self._residency is not None:
            spare = min(spare, self._residency.host_spare)
        # The other half is for the weights that a large request must offload.
        return RequestAdapters(self._planned, _by_weight(deltas, model), spare // 2)


def _identity(path: Path) -> Hashable:
    """Every write changes a file's `st_ctime_ns`. PEFT keeps a part of the scale in a second file."""
    try:
        paths = [path, *filter(os.path.exists, [path.with_name("adapter_config.json")])]
        return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths))
    except OSError as error:
        raise CheckpointError(f"The LoRA {path.name} cannot be read ({error.strerror}). Put it back.") from None


def _match(files: LoraSet, model: Model) -> dict[str, Deltas]:
    """By subfolder. The changes are those of the runs of the files' tensors, since a weight's slices are too."""
    root, changed = model.repository.folder, {}
    found: dict[str, Deltas] = {}
    for folder, checkpoint in model.checkpoints.items():
        if not folder.is_relative_to(root):
            continue
        subfolder = "/".join(folder.relative_to(root).parts)
        changed[folder], by_name = files.match(subfolder, checkpoint)
        by_run = found.setdefault(subfolder, {})
        for name, deltas in by_name.items():
            whole, top = checkpoint[name], 0
            for run in whole.runs_in(0, as_rows(whole.shape)[0]):
                for own in filter(None, (delta.within(top, run.size, run.start) for delta in deltas)):
                    by_run.setdefault(_source_key(run.tensor), []).append(own)
                top += run.size
    refuse_unapplied_scales(dataclasses.replace(model, checkpoints=changed))
    return found


def _source_key(source: StoredTensor) -> Hashable:
    return source.name, source.file, source.offset, as_rows(source.shape), source.compute


def _by_weight(by_subfolder: dict[str, Deltas], model: Model) -> dict[tuple[str, str], list[Part]]:
    parts: dict[tuple[str, str], list[Part]] = {}
    unreached = {key: own for deltas in by_subfolder.values() for key, own in deltas.items()}
    anywhere = dict(unreached)
    for component in model.components:
        deltas = by_subfolder.get(component.name, anywhere)  # One file may fill two components.
        for weight in component.weights:
            for taken in weight.slices:
                key = _source_key(taken.source) if isinstance(taken.source, StoredTensor) else None
                if key in deltas and taken.box.columns == as_rows(weight.like.shape)[1]:
                    unreached.pop(key, None)
                    found = filter(None, (Part.of(delta, taken) for delta in deltas[key]))
                    parts.setdefault((component.name, weight.name), []).extend(found)
    if unreached:
        path = next(iter(unreached.values()))[0].change.file.path
        raise UnsupportedError(
            f"The LoRA {path.name} changes {len(unreached)} tensors that this pipeline drops or converts as it loads "
            "them, so a request cannot change them. Give it in the loras option."
        )
    return parts
