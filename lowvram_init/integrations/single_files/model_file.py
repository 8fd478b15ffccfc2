"""Open the file that was given as the model, and refuse one of the wrong kind by its name."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.remote import sampling_settings
from lowvram_init.checkpoint.suffixes import is_gguf, is_weight_file
from lowvram_init.errors import CheckpointError
from lowvram_init.integrations import families
from lowvram_init.integrations.huggingface.lora_prefixes import guess_family
from lowvram_init.integrations.single_files.file_kinds import ALL_IN_ONE_PREFIX, Kind, kind_of

if TYPE_CHECKING:
    from lowvram_init.checkpoint.sources import Checkpoint

_COMPONENTS = {Kind.VAE: "vae", Kind.TEXT_ENCODER: "text_encoder", Kind.IMAGE_ENCODER: "image_encoder"}
_SHARD = re.compile(r"-\d+-of-\d+\.")


@dataclass(frozen=True)
class ModelFile:
    """A file that holds a denoiser, and perhaps the rest of its pipeline."""

    label: str  # Messages call it so.
    location: Location
    tensors: Checkpoint  # They show names and shapes, and are never loaded.
    family: families.Family | None

    @property
    def name(self) -> str:
        return self.location.names[0]

    @property
    def path(self) -> Path:
        return self.location.folder / self.name

    @property
    def description(self) -> str:
        return f"a {self.family.name} model" if self.family else Kind.UNKNOWN.value

    @property
    def denoiser(self) -> Checkpoint:
        return {name: self.tensors[name] for name in _denoisers_names(self.tensors)}


def is_model_file(model: str | os.PathLike[str]) -> bool:
    """Whether it names one file of weights, here or on the Hub. The file need not exist."""
    name = os.fspath(model)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return False
    if name.startswith("https://"):
        return is_weight_file(name.partition("?")[0])
    return is_weight_file(name) or (re.fullmatch(r"\w[\w.-]*/[\w.-]+:\w+", name) is not None)


def open_model_file(model: str | os.PathLike[str], revision: str | None = None) -> ModelFile:
    location = locate(os.fspath(model), revision=revision)
    path = location.folder / location.names[0]
    label = os.fspath(model) if location.repository.hub else str(path)
    if _SHARD.search(path.name):
        raise CheckpointError(f"{label}: this is one shard of a model. Give the folder that holds them all.")
    if not is_gguf(path.name):
        # This comes first, since a file of the wrong kind may also be one that no source reads.
        _refuse_wrong_kind(label, path, location.header.tensors)
    tensors = read_tensors(location)
    _refuse_wrong_kind(label, path, tensors)
    return ModelFile(label, location, tensors, families.recognise(_denoisers_names(tensors)))


def read_tensors(location: Location) -> Checkpoint:
    from lowvram_init.checkpoint.sources import open_checkpoint  # Only now, so that a mistyped name needs no torch.

    with sampling_settings():
        return open_checkpoint(location)


def _denoisers_names(names: Collection[str]) -> list[str]:
    """Outside its prefix, an all-in-one file has other models, and markers with no dot in their names."""
    if not any(ALL_IN_ONE_PREFIX in name for name in names):
        return list(names)
    return [name for name in names if ALL_IN_ONE_PREFIX in name or "." not in name]


def _refuse_wrong_kind(label: str, path: Path, names: Collection[str]) -> None:
    if not names:
        raise CheckpointError(f"{label} holds no tensors. Download the file again.")
    kind = kind_of(names)
    if kind in (Kind.DENOISER, Kind.UNKNOWN):
        return
    what, cure = kind.value, "Give a file from diffusion_models or checkpoints"
    if kind is Kind.LORA:
        family = guess_family(names)
        what += f" for {family}" if family else ""
        cure = f"Give the model that it was made for, with {shlex.join(['--lora', label])} or the loras option"
    elif kind is Kind.CONTROLNET:
        cure = "Give the model that it was made for. In Python, controlnet= takes a ControlNet's folder"
    elif kind in _COMPONENTS:
        flag = shlex.join(["--component", f"{_COMPONENTS[kind]}={label}"])
        cure = f"Give that, with {flag} or the components option"
    if kind is Kind.TEXT_ENCODER and path.with_name("config.json").exists():
        cure += ". To load this one by itself, give its folder"
    raise CheckpointError(f"{label}: this is {what}. A single file as the model must hold a DiT or UNet. {cure}.")
