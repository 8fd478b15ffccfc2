"""The `components` option: one model's weights from another file or folder, under the names that its class has."""

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint, open_checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor
from lowvram_init.errors import CheckpointError, OptionError, UnsupportedError, first_line
from lowvram_init.integrations import families
from lowvram_init.integrations.families.family import Reader
from lowvram_init.integrations.huggingface import converters, encoder_names
from lowvram_init.integrations.huggingface.alterations import families_of
from lowvram_init.integrations.huggingface.loras import LoraSet
from lowvram_init.integrations.huggingface.markers import without_markers
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.planning.options import Lora

Shapes = Mapping[str, tuple[int, ...]]
# What an all-in-one file puts in front of each of its models.
_PREFIX = re.compile(
    r"(model\.)?diffusion_model\.|vae\.|first_stage_model\.|text_encoders\.[^.]+\.|cond_stage_model\."
    r"|conditioner\.embedders\.\d+\."
)
# A tokenizer, CLIP's training heads, a layer that Z-Image never calls, and the logits of a class that has none.
_SPARE = re.compile(
    r"(.*\.)?(spiece_model|logit_scale|text_projection\.weight|norm_final\.weight|(lm_head|output)\.weight)"
)
_HEAD = "lm_head.weight"
_PADDED_TO = {"nvfp4": 16, "mxfp8": 32}


class _Target(NamedTuple):
    """The model that a file is to fill."""

    name: str
    class_name: str
    config: Mapping[str, Any]
    shapes: Shapes | None  # None where the class is not installed
    reader: Reader | None


def open_checkpoints(
    repository: Repository,
    components: Mapping[str, Sequence[str]],
    loras: Sequence[Lora] = (),
    plan_only: bool = False,
    only: str | None = None,
) -> CheckpointSet:
    """`components` has the sources of each subfolder that is replaced. `only` is that of a model loaded alone."""
    replaced = {}
    for subfolder, sources in components.items():
        target = _target(repository, subfolder)
        tensors: Checkpoint = {}
        for source in sources:
            found = open_checkpoint(locate(source, subfolder))
            if twice := sorted(found.keys() & tensors.keys()):
                raise OptionError(f"{source} and another source of {target.name} both hold {twice[0]!r}. Name one.")
            tensors |= found
        tensors = without_markers(tensors, repository, subfolder, target.class_name)
        replaced[subfolder] = _adapted(tensors, target, " and ".join(sources))
    changes = LoraSet(repository, loras, only, plan_only) if loras else None
    return CheckpointSet(repository, plan_only, replaced, changes)


def refuse_unread(checkpoints: CheckpointSet) -> None:
    """The base model's own weights must never stand in, in silence, for those that the user named."""
    if checkpoints.changes:
        checkpoints.changes.refuse_unapplied()
    for folder in checkpoints.replaced:
        if folder not in checkpoints.by_folder:
            raise UnsupportedError(
                f"This pipeline does not load {folder.name!r} in a way that lowvram can redirect, so its weights "
                "cannot be replaced. Leave it out of the components option."
            )


def _target(repository: Repository, subfolder: str) -> _Target:
    path = repository.folder / subfolder / "config.json"
    if not path.exists():
        there = ", ".join(sorted(found.parent.name for found in repository.folder.glob("*/config.json"))) or "none"
        raise OptionError(f"{repository.name} has no component {subfolder!r} with a config.json. It has: {there}.")
    config = repository.read_json(path)
    class_name = str(config.get("_class_name") or next(iter(config.get("architectures") or ()), ""))
    try:
        shapes = _shapes(class_name, config)
    except Exception as error:  # the model's own constructor, on a config from the user's files
        raise CheckpointError(f"{path} does not describe a {class_name} ({first_line(error)}). Mend it.") from error
    reader = next((own.readers[class_name] for own in families_of(repository) if class_name in own.readers), None)
    return _Target(subfolder or "the model", class_name, config, shapes, reader)


def _shapes(class_name: str, config: Mapping[str, Any]) -> Shapes | None:
    import diffusers
    import transformers
    from accelerate import init_empty_weights

    from_diffusers = "_class_name" in config
    library = diffusers if from_diffusers else transformers
    cls = getattr(library, class_name, None)
    if cls is None and class_name.startswith("LTX2"):
        cls = getattr(importlib.import_module("diffusers.pipelines.ltx2"), class_name, None)
    if cls is None:
        return None
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.random.fork_rng(devices=[]), init_empty_weights():
        model = cls.from_config(settings) if from_diffusers else cls(cls.config_class.from_dict(settings))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _adapted(tensors: Checkpoint, target: _Target, named: str) -> Checkpoint:
    if target.reader:
        tensors = target.reader(tensors, target.config)
    readings = [_fitted(found, target.shapes) for part in _models_in(tensors) for found in _readings(part, target)]
    best = max(readings, key=lambda found: _matches(found, target), default={})
    vision = [name for name in target.shapes or () if "visual." in name]
    if best and _matches(best, target) and vision and not any(name in best for name in vision):
        raise CheckpointError(
            f"{named} lacks the vision tower of {target.name}. Give it a list of two sources, with the file that has "
            "mmproj in its name as the second."
        )
    if _matches(best, target) < 0.5:
        raise CheckpointError(
            f"{named} is not a {target.class_name} of this base model's size, which {target.name} must be: it holds "
            f"{', '.join(map(repr, list(tensors)[:3])) or 'nothing'}. Check the component's name, and the base model."
        )
    return _with_head({name: t for name, t in best.items() if _is_wanted(name, target)}, target, named)


def _is_wanted(name: str, target: _Target) -> bool:
    return name in (target.shapes or ()) or not _SPARE.fullmatch(name)


def _models_in(tensors: Checkpoint) -> Iterator[Checkpoint]:
    """Each with the tensors that are under no prefix, so that none is dropped unseen."""
    models: dict[str, Checkpoint] = {}
    for name, stored in tensors.items():
        prefix = found[0] if (found := _PREFIX.match(name)) else ""
        models.setdefault(prefix, {})[name.removeprefix(prefix)] = stored.renamed(name.removeprefix(prefix))
    bare = models.pop("", {})
    yield from (bare | model for model in models.values()) if models else [bare]


def _readings(tensors: Checkpoint, target: _Target) -> Iterator[Checkpoint]:
    if "_class_name" not in target.config:
        yield encoder_names.rename(tensors, target.shapes or (), str(target.config.get("model_type")))
        return
    if converter := converters.find_converter(target.class_name):
        # Newer ComfyUI files call FLUX's norm scales weights.
        older = {re.sub(r"(?<=\.norm\.)(query|key)_norm\.weight$", r"\1_norm.scale", n): t for n, t in tensors.items()}
        yield from filter(None, [converters.convert(older, converter, target.config)])
    yield tensors


def _matches(tensors: Checkpoint, target: _Target) -> float:
    """The part of the model that is there."""
    if target.shapes:
        return sum(t.shape == target.shapes.get(name) for name, t in tensors.items()) / len(target.shapes)
    # The installed diffusers may lack the class.
    if family := families.of_denoiser(target.class_name):
        return float(families.recognise(tensors) is family)
    return float("Autoencoder" not in target.class_name or "decoder.conv_out.weight" in tensors)


def _fitted(tensors: Checkpoint, shapes: Shapes | None) -> Checkpoint:
    return {name: _in_shape(stored, (shapes or {}).get(name, stored.shape)) for name, stored in tensors.items()}


def _in_shape(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """GGUF drops dimensions of one and merges those past four. NVFP4 and MXFP8 pad both sides."""
    sizes, wanted = ([size for size in own if size != 1] for own in (stored.shape, shape))
    merged = len(shape) == 5 and stored.shape == (shape[0] * shape[1], *shape[2:])
    if sizes == wanted or merged:
        return stored.viewed(shape)
    multiple = _PADDED_TO.get(stored.format.name, 0) if stored.format and len(shape) == 2 else 0
    if not multiple or stored.shape != tuple(-(-size // multiple) * multiple for size in shape):
        return stored
    if stored.shape[1] == shape[1]:
        return StoredTensor.joined(stored.name, [Rows(stored, 0, shape[0])])
    return StoredTensor.computed(shape, torch.float32, lambda values: values[: shape[0], : shape[1]], stored)


def _with_head(tensors: Checkpoint, target: _Target, named: str) -> Checkpoint:
    """Files for image models often leave out the logits' layer."""
    is_tied = target.config.get("tie_word_embeddings", False)
    if _HEAD in tensors or _HEAD not in (target.shapes or ()) or is_tied or not target.shapes:
        return tensors
    some = next(iter(tensors.values()))
    return tensors | {_HEAD: StoredTensor.absent(_HEAD, target.shapes[_HEAD], some.file, named)}
