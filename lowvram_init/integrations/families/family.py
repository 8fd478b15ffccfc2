"""The record of one model family, and the ways to find it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lowvram_init.model.activation_traits import DecoderTraits, DenoiserTraits

if TYPE_CHECKING:
    from torch import Tensor, nn

    from lowvram_init.checkpoint.sources import Checkpoint
    from lowvram_init.model.assembly import BuildContext

# It is called as diffusers' converters are, with `checkpoint` and `config`, on meta tensors.
Converter = Callable[..., Mapping[str, "Tensor"]]
Reader = Callable[["Checkpoint", Mapping[str, Any]], "Checkpoint"]
ConfigChanges = Callable[["Checkpoint", Mapping[str, Any]], Mapping[str, Any]]
Components = Mapping[str, tuple[str, ...]]
Alteration = Callable[["nn.Module", "Checkpoint"], None]

USUAL_PROMPT = 256  # A prompt has about this many tokens with its template, where the pipeline does not pad it.


@dataclass(frozen=True)
class Base:
    """One published pipeline of a family. It has the configs and tokenizers that a single file lacks."""

    repository: str
    steps: int
    guidance: float  # It is counted as ComfyUI counts it, where 1 means none, unless the model embeds it.
    # For each pattern, the shape of the denoiser's tensor that matches it, or None where no tensor does.
    shapes: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    file_name: str = ""  # This pattern tells its files from those of other bases with the same shapes.
    file_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # They take the place of its family's.


@dataclass(frozen=True)
class Family:
    """All that lowvram knows of one family and cannot read from its configs. A pipeline with no record loads too."""

    name: str
    pipelines: str  # A pattern for the whole names of its pipeline classes.
    denoisers: tuple[str, ...]  # The names of its denoiser's classes, in diffusers and in vLLM-Omni.

    # Large components that its usual requests never call. They are loaded only where the user names a source.
    optional_components: tuple[str, ...] = field(default=(), kw_only=True)

    # The index's entry for each component that a base may lack. It has its class's defaults and `config_changes`.
    extra_components: Mapping[str, tuple[str, str]] = field(default_factory=dict, kw_only=True)

    # Its single files.
    signs: tuple[str, ...]  # Each of these patterns matches a tensor of its denoiser, under any trainer's names.
    bases: tuple[Base, ...]  # Of those that suit a file, the first that its name tells, or else the first.
    # By component, globs for a file's name in lower case, either whole or without its precision and punctuation.
    file_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # From the names in those files to the model's. Each mapping is by the name of a model's class.
    converters: Mapping[str, Converter] = field(default_factory=dict)  # They take the place of diffusers' own.
    laid_out_as: Mapping[str, str] = field(default_factory=dict)  # Another class whose converter suits.
    # A reader gets a whole file and the component's config, for what a converter cannot see or do.
    readers: Mapping[str, Reader] = field(default_factory=dict)
    # An alteration changes a model that has just been built, to suit a variant that its class does not know.
    alterations: Mapping[str, Alteration] = field(default_factory=dict)
    # It builds vLLM-Omni's pipeline, given the stage's config and upstream's own way to build it.
    omni_builder: Callable[[BuildContext, Any, Callable[[], Any]], Any] | None = None
    # For a folder that diffusers cannot read and the `components` option, it gives the two that load the same model.
    diffusers_layout: Callable[[Any, Components], tuple[Any, Components]] | None = None
    # It gives a LoRA file's tensors, by name, with their rows in the order that the converters expect.
    lora_reader: Callable[[Checkpoint], Checkpoint] | None = None
    # Each gives the values that a file's shapes call for, where the component's config has others.
    config_changes: Mapping[str, ConfigChanges] = field(default_factory=dict)
    # The last hidden state that its pipelines read of an encoder. A file may stop at that layer.
    hidden_states: Mapping[str, int] = field(default_factory=dict)
    # Renames from transformers' names to those of the base's files, where vLLM-Omni's own model knows only those.
    published_names: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    # Some converters ask for each tensor by name, once they have counted the blocks and seen the optional parts. For
    # that, each of the denoiser's names that matches one of these gives them one original name.
    seeds: Sequence[tuple[str, str]] = ()
    # The private names of other libraries that this record's code uses, by file. A start checks that they exist.
    patch_points: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # Its requests.
    denoiser: DenoiserTraits | None = None
    decoders: Mapping[str, DecoderTraits] = field(default_factory=dict)  # By the class of the VAE's decoder.
    rowwise: bool = False  # Its blocks take each image's values in the first dimension, and nothing else there.
    batched_in_omni: bool = False  # vLLM-Omni runs both guidance branches in one pass.
    unguided_scale: float = 1  # Its pipeline runs no negative branch up to this `guidance_scale`.
    # Whether a call with these arguments runs further branches, where no one scale says so.
    is_guided: Callable[[Any, Mapping[str, Any]], bool] | None = None
    guidance_argument: str = "guidance_scale"  # Its pipeline takes a base's `guidance` under this name.
    sensitive_stack: str | None = None  # The path of the blocks that vLLM-Omni's authors leave unquantized.


FAMILIES: list[Family] = []


def register(family: Family) -> None:
    FAMILIES.append(family)


def of_denoiser(class_name: str) -> Family | None:
    return next((family for family in FAMILIES if class_name in family.denoisers), None)


def of_pipeline(class_name: str) -> Family | None:
    return next((family for family in FAMILIES if re.fullmatch(family.pipelines, class_name)), None)


def recognise(names: Collection[str]) -> Family | None:
    """The family of a denoiser with these tensors. One that has another's signs and more of its own wins."""
    text = "\n".join(names)
    found = [family for family in FAMILIES if all(re.search(sign, text, re.MULTILINE) for sign in family.signs)]
    return max(found, key=lambda family: len(family.signs), default=None)
