"""An adapter file, known from its header: its tensors by the layer that they name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lowvram_init.adapters.algorithms import ADAPTERS, Adapter
from lowvram_init.adapters.alpha import Alpha, read_settings
from lowvram_init.checkpoint.files import WeightFile, memory_of
from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.checkpoint.suffixes import is_safetensors
from lowvram_init.errors import CheckpointError
from lowvram_init.quant.formats.base import all_finite

_ALPHA = "alpha"
_CHUNK = 1 << 20  # elements


@dataclass(eq=False)
class Entry:
    """The tensors whose names start with one layer's key, by their roles."""

    key: str
    tensors: dict[str, StoredTensor] = field(default_factory=dict)

    def adapters(self, settings: Mapping[str, Any], find_base: Callable[[str], StoredTensor]) -> list[Adapter]:
        """`find_base` gives the layer's tensor of a name, such as `weight`. A ValueError says what does not fit."""
        kinds = [kind for kind in ADAPTERS if kind.endings.keys() & self.tensors.keys()]
        if not kinds:
            raise ValueError("is an alpha with no change to scale")
        for role, tensor in self.tensors.items():
            if role != _ALPHA and not tensor.dtype.is_floating_point:
                raise ValueError(f"has {tensor.dtype} in its {role} tensor")
        alpha = Alpha.of(self.key, self.tensors.get(_ALPHA), settings)
        adapters: list[Adapter] = []
        for kind in sorted(kinds, key=lambda kind: kind.wraps):
            same = [adapter for adapter in adapters if adapter.leaf == kind.leaf]
            inner = same[0] if kind.wraps and len(same) == 1 else None
            adapter = kind(self.tensors, find_base(kind.leaf), alpha, inner)
            adapter.check()
            adapters = [*(other for other in adapters if other is not inner), adapter]
        return adapters


class AdapterFile:
    """Every tensor is in one of `entries`, or among `strays` if no adapter owns the ending of its name."""

    def __init__(self, source: str, reader: Callable[[Checkpoint], Checkpoint] | None = None) -> None:
        """`reader` may put the tensors' rows in another order."""
        self.file, config = _find_file(source)
        header = parse_header(self.file)
        self.names = list(header.tensors)
        self.entries: dict[str, Entry] = {}
        self.strays: list[StoredTensor] = []
        roles = {role: ending for kind in ADAPTERS for role, ending in kind.endings.items()} | {_ALPHA: "alpha"}
        endings = {role: re.compile(rf"\.({ending})$") for role, ending in roles.items()}
        for name, tensor in sorted((reader or dict)(header.tensors).items()):
            self._add(name, tensor, endings)
        if not any(entry.tensors.keys() - {_ALPHA} for entry in self.entries.values()):
            raise CheckpointError(
                f"{self.file.path} is not a LoRA, LoKr, LoHa, DoRA or file of differences: it holds "
                f"{', '.join(map(repr, self.names[:3])) or 'nothing'}. Give a whole model in the components option."
            )
        try:
            has_peft_names = any(".lora_A." in name for name in self.names)
            self.settings = read_settings(header.metadata, config, has_peft_names)
        except (ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(
                f"{self.file.path} has settings that cannot be read ({error}). Download the file again."
            ) from error

    def _add(self, name: str, tensor: StoredTensor, endings: Mapping[str, re.Pattern[str]]) -> None:
        for role, ending in endings.items():
            if found := ending.search(name):
                key = name[: found.start()]
                if self.entries.setdefault(key, Entry(key)).tensors.setdefault(role, tensor) is tensor:
                    return
        self.strays.append(tensor)


def refuse_non_finite(adapter: Adapter) -> None:
    """Reads its tensors, a chunk at a time."""
    counts_alpha = (adapter.inner or adapter).rank is not None  # One that does not count may have overflowed.
    for role, tensor in adapter.tensors.items():
        for start in range(0, tensor.numel if role != _ALPHA or counts_alpha else 0, _CHUNK):
            values = torch.empty(min(_CHUNK, tensor.numel - start), dtype=tensor.dtype, device="cpu")
            tensor.file.read_into(memory_of(values), tensor.offset + start * tensor.dtype.itemsize)
            if not all_finite(values.float()):
                raise CheckpointError(f"{tensor.path}: tensor {tensor.name!r} holds NaN or infinity. Use another LoRA.")


def _find_file(source: str) -> tuple[WeightFile, dict[str, Any]]:
    """The file, and PEFT's config if there is one beside it."""
    location = locate(source)
    names = [name for name in location.names if location.file or is_safetensors(name)]
    if len(names) != 1:
        found = ", ".join(names) or "none, and a pickle is never opened"
        raise CheckpointError(f"The LoRA {source} must be one safetensors file. Name one: it has {found}.")
    config = location.folder / "adapter_config.json"
    is_peft = names[0].startswith("adapter_model") and config.exists()
    settings = location.repository.read_json(config) if is_peft else {}
    return location.repository.open_file(location.folder / names[0]), settings
