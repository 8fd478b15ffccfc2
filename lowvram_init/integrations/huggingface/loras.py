"""The `loras` option: match each file's keys to the model's layers, and account for every tensor."""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lowvram_init.adapters.change import ScaledAdapter, adapter_of, are_copies
from lowvram_init.adapters.file import AdapterFile, Entry, refuse_non_finite
from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import RowChange, Rows, StoredTensor
from lowvram_init.errors import CheckpointError, listed
from lowvram_init.integrations import families
from lowvram_init.integrations.huggingface.layer_names import LayerNames, Span
from lowvram_init.integrations.huggingface.lora_prefixes import guess_family, split_key
from lowvram_init.planning.options import Lora

Configs = Mapping[str, Mapping[str, Any]]  # by component
Deltas = dict[str, list[RowChange]]  # by the name of the model's tensor
_MOST_GLOBS = 12


class _Misfit(NamedTuple):
    """Tensors of a file that cannot be applied."""

    stem: str  # All their names start with this.
    names: list[str]
    cause: str


class _Copy(NamedTuple):
    """An entry that changes a tensor which an earlier entry of its file has changed."""

    entry: Entry
    deltas: list[RowChange]
    earlier: Entry
    earlier_deltas: list[RowChange]


class LoraSet:
    """The files of the `loras` option, which change each checkpoint as it is opened, in their order."""

    def __init__(
        self, repository: Repository, loras: Sequence[Lora], only: str | None = None, plan_only: bool = False
    ) -> None:
        """`only` is the subfolder of a model that is loaded alone."""
        paths = {path.parent.name: path for path in repository.folder.glob("*/config.json")}
        main = only if only is not None else next((name for name in ("transformer", "unet") if name in paths), "")
        paths[main] = repository.folder / main / "config.json"
        self._configs = {name: repository.read_json(path) for name, path in paths.items() if path.exists()}
        self._loras = [
            MatchedLora(lora, self._configs, lora.component or _by_name(lora, paths) or main) for lora in loras
        ]
        self._plan_only = plan_only

    @property
    def files(self) -> list[WeightFile]:
        return [lora.file for lora in self._loras]

    def apply(self, subfolder: str, checkpoint: Checkpoint) -> Checkpoint:
        return self.match(subfolder, checkpoint)[0]

    def match(self, subfolder: str, checkpoint: Checkpoint) -> tuple[Checkpoint, Deltas]:
        """The changed checkpoint, and the changes."""
        shapes = {name: tensor.shape for name, tensor in checkpoint.items() if not tensor.is_absent}
        names = LayerNames(shapes, self._configs.get(subfolder, {}))
        changed = dict(checkpoint)
        found: Deltas = {}
        for lora in self._loras:
            for name, deltas in lora.match(subfolder, names, changed).items():
                found.setdefault(name, []).extend(deltas)
                for delta in deltas:
                    changed[name] = changed[name].plus(delta)
        return changed, found

    def refuse_unapplied(self) -> None:
        for lora in self._loras:
            lora.refuse_misfits()
        for lora in () if self._plan_only else self._loras:
            lora.check_values()


def _by_name(lora: Lora, components: Collection[str]) -> str | None:
    """Wan2.2's two DiTs have the same layers, so only a LoRA's name tells that it is for the second."""
    name = os.path.basename(lora.path).lower()
    is_for_low_noise = re.search(r"low[-_ .]?noise", name) and not re.search(r"high[-_ .]?noise", name)
    return "transformer_2" if is_for_low_noise and "transformer_2" in components else None


class MatchedLora:
    """One file, and what has become of each of its tensors. Only `check_values` reads more than the header."""

    def __init__(self, lora: Lora, configs: Configs, main: str) -> None:
        family = families.of_denoiser(str(configs.get(main, {}).get("_class_name")))
        self._lora, self._file = lora, AdapterFile(lora.path, family.lora_reader if family else None)
        self._layers = {entry: split_key(key, configs, main) for key, entry in self._file.entries.items()}
        self._matched: dict[Entry, Deltas] = {}
        self._causes: dict[Entry, str] = {}
        self._copies: list[_Copy] = []

    @property
    def file(self) -> WeightFile:
        return self._file.file

    def match(self, component: str, names: LayerNames, tensors: Mapping[str, StoredTensor]) -> Deltas:
        """Its changes to one component's `tensors`. What does not fit is kept for `refuse_misfits`."""
        found: dict[Entry, Deltas] = {}
        for entry, (own, layer) in self._layers.items():
            if own == component:
                try:
                    found[entry] = self._deltas(entry, layer, names, tensors)
                except ValueError as error:
                    self._causes[entry] = str(error)
        self._matched |= found
        # Some packers store a change twice, fused and split. The split one has the lower rank, and so counts.
        first: dict[str, Entry] = {}
        for entry in sorted(found, key=lambda entry: (self._is_unused(_names(entry)), len(found[entry]))):
            for name, deltas in found[entry].items():
                earlier = first.setdefault(name, entry)
                if earlier is not entry:
                    self._copies.append(_Copy(entry, deltas, earlier, found[earlier][name]))
        return {name: found[entry][name] for name, entry in first.items()}

    def _deltas(self, entry: Entry, layer: str, names: LayerNames, tensors: Mapping[str, StoredTensor]) -> Deltas:
        spans: dict[str, list[Span]] = {}

        def find_base(leaf: str) -> StoredTensor:
            spans[leaf] = names.find(layer, leaf)
            if not spans[leaf]:
                raise ValueError(f"fits no layer: {layer}.{leaf} does not exist")
            if not tensors[spans[leaf][0].name].shape:
                return tensors[spans[leaf][0].name]
            return StoredTensor.joined(layer, [Rows(tensors[name], start, size) for name, start, size in spans[leaf]])

        deltas: Deltas = {}
        for adapter in entry.adapters(self._file.settings, find_base):
            change, top = ScaledAdapter(adapter, self._lora.scale), 0
            for span in spans[adapter.leaf]:
                deltas.setdefault(span.name, []).append(RowChange(change, span.start, span.size, top))
                top += span.size
        return deltas

    def refuse_misfits(self) -> None:
        """Call it once all the components have been matched."""
        misfits = [_Misfit(t.name, [t.name], "is no part of an adapter that lowvram knows") for t in self._file.strays]
        for entry, (component, _) in self._layers.items():
            if entry not in self._matched:
                unread = f"changes {component!r}, which this load does not read from a checkpoint"
                misfits.append(_Misfit(f"{entry.key}.", _names(entry), self._causes.get(entry, unread)))
        if self._matched:
            misfits = [misfit for misfit in misfits if not self._is_unused(misfit.names)]
        if not misfits:
            return
        problems = listed([f"{misfit.names[0]!r} {misfit.cause}" for misfit in misfits])
        family = guess_family(self._file.names)
        guess = (
            f"Its names look like those of {family}." if family else "Its names are of no family that lowvram knows."
        )
        cure = "Use one that was made for this model"
        if self._matched:
            cure += f', or pass these tensors over with "unused": {_globs(misfits)}'
        cause = "matches this model only in part" if self._matched else "was made for another model"
        raise CheckpointError(f"The LoRA {self._file.file.path} {cause}:{problems}\n{guess} {cure}.")

    def check_values(self) -> None:
        """Before any weight is loaded, since that can take minutes."""
        self._file.file.fetch()
        for deltas in self._matched.values():
            for adapter in {adapter_of(delta).adapter for own in deltas.values() for delta in own}:
                refuse_non_finite(adapter)
        for copy in self._copies:
            if not self._is_unused(_names(copy.entry)) and not are_copies(copy.earlier_deltas, copy.deltas):
                globs = _globs([_Misfit(f"{copy.entry.key}.", _names(copy.entry), "")])
                raise CheckpointError(
                    f"The LoRA {self._file.file.path} changes one layer in two different ways, as {copy.earlier.key!r} "
                    f'and as {copy.entry.key!r}. Use another, or pass the second over with "unused": {globs}.'
                )

    def _is_unused(self, names: Iterable[str]) -> bool:
        return all(any(fnmatch.fnmatchcase(name, pattern) for pattern in self._lora.unused) for name in names)


def _names(entry: Entry) -> list[str]:
    return sorted((tensor.name for tensor in entry.tensors.values()), key=lambda name: name.endswith(".alpha"))


def _globs(misfits: Sequence[_Misfit]) -> str:
    """A glob passes over only tensors that fit no layer, so one that matches more does no harm."""
    stems = [glob.escape(misfit.stem) + ("" if misfit.names == [misfit.stem] else "*") for misfit in misfits]
    globs = sorted({re.sub(r"(?<=[._])\d+(?=[._])", "*", stem) for stem in stems})
    if len(globs) > _MOST_GLOBS:
        globs = sorted({re.sub(r"\*.*", "*", one) for one in globs})
    return json.dumps(globs)
