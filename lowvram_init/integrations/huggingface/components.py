"""The `components` option: one model's weights from another file or folder, under the names that its class has."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint, open_checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor
from lowvram_init.errors import CheckpointError, LowVramError, OptionError, UnsupportedError, first_line
from lowvram_init.integrations import families
from lowvram_init.integrations.conventions import RECOMPUTED
from lowvram_init.integrations.families import towers
from lowvram_init.integrations.families.renames import renamed
from lowvram_init.integrations.huggingface import converters, encoder_names, original_names
from lowvram_init.integrations.huggingface.alterations import alter, families_of, may_alter
from lowvram_init.integrations.huggingface.loras import LoraSet
from lowvram_init.integrations.huggingface.markers import apply_markers, without_markers
from lowvram_init.integrations.huggingface.pipeline_index import PipelineIndex
from lowvram_init.integrations.huggingface.skeletons import Expected, Shapes, expected_of, skeleton
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.planning.options import Lora

# What an all-in-one file puts in front of each of its models.
_PREFIX = re.compile(
    r"(model\.)?diffusion_model\.|vae\.|first_stage_model\.|text_encoders\.[^.]+\.|cond_stage_model\."
    r"|conditioner\.embedders\.\d+\."
)
# Where two of its encoders fit a component equally well, the prefix decides.
_USUAL_PREFIXES = {"text_encoder": ("embedders.0.", "clip_l."), "text_encoder_2": ("embedders.1.", "clip_g.")}
# A tokenizer's files, CLIP's positions and training heads, a layer that Z-Image never calls, and unused logits.
_SPARE = re.compile(
    r"(.*\.)?(spiece_model|tekken_model|tokenizer_json|hf_asset__.*|position_ids|logit_scale|text_projection\.weight"
    r"|norm_final\.weight|(lm_head|output)\.weight)"
)
# Trainers and mergers leave these in a checkpoint: running averages, a VAE's losses, and tables of the noise schedule.
_FROM_TRAINING = re.compile(
    r"model_ema\..*|loss\..*|logvar|betas|\w*alphas_cumprod(_prev)?|posterior_\w+"
    r"|(denoiser|(model\.)?model_sampling)\.(log_)?sigmas"
)
_HEAD = "lm_head.weight"
_PADDED_TO = {"nvfp4": 16, "mxfp8": 32}
_LEAST_SHARE = 0.5  # A file with less of a model is taken for another model's.


class _Target(NamedTuple):
    """The model that a file is to fill."""

    name: str
    class_name: str
    config: Mapping[str, Any]
    expected: Expected | None  # None where the class is not installed
    families: Sequence[families.Family]

    @property
    def shapes(self) -> Shapes | None:
        return self.expected.shapes if self.expected else None


class _Reading(NamedTuple):
    """A file's tensors under a model's names."""

    tensors: Checkpoint
    target: _Target  # Its config has the changes.
    changes: Mapping[str, Any]
    share: float


class Fit(NamedTuple):
    """How well a file fills a component."""

    share: float  # It counts the model's tensors that are there in the right shapes.
    is_whole: bool | None  # None where the class is not installed, so that no shapes are known.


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
        reading = _best_reading(tensors, target)
        _refuse_misfit(reading, list(tensors), " and ".join(sources))
        apply_markers(tensors, repository, subfolder, target.class_name, alone=only is not None)
        path = repository.folder / subfolder / "config.json"
        if not path.exists():
            repository.amend(path, {"_class_name": target.class_name})
        if reading.changes:
            repository.amend(path, reading.changes)
        replaced[subfolder] = _under_published_names(_with_head(reading, " and ".join(sources)), target)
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


def fitter(repository: Repository, subfolder: str) -> Callable[[Checkpoint], Fit]:
    """A function that tells from a file's header how well it fills this component. It changes no config."""
    entry = (repository.pipeline_index() or {}).get(subfolder)
    if isinstance(entry, list) and len(entry) == 3:  # A modular index may point to another repository.
        _, repository, subfolder, _ = PipelineIndex(repository).part(subfolder)
    target = _target(repository, subfolder)

    def fit(tensors: Checkpoint) -> Fit:
        share = 0.0
        try:
            reading = _best_reading(tensors, target)
            share = reading.share
            if target.expected is None:
                return Fit(share, None)
            return Fit(share, share >= _LEAST_SHARE and _is_whole(reading, repository))
        except LowVramError:
            return Fit(share, False)

    return fit


def _is_whole(reading: _Reading, repository: Repository) -> bool:
    tensors, target = _with_head(reading, ""), reading.target
    if target.expected and _agree(tensors, target.expected):
        return True
    model = skeleton(target.class_name, target.config) if may_alter(target.class_name, tensors, repository) else None
    if model is None:
        return False
    with torch.device("meta"):
        alter(model, tensors, repository)
    return _agree(tensors, Expected.by(model))


def _agree(tensors: Checkpoint, expected: Expected) -> bool:
    there = {*tensors, *(source for name, source in expected.tied.items() if name in tensors)}
    there |= {name for name, source in expected.tied.items() if source in there}
    odd = (expected.shapes.keys() - there) | (tensors.keys() - expected.shapes.keys())
    odd -= {name for pattern in RECOMPUTED for name in fnmatch.filter(odd, pattern)}
    if not all(any(re.search(pattern, name) for pattern in expected.optional) for name in odd):
        return False
    return all(expected.shapes.get(name, stored.shape) == stored.shape for name, stored in tensors.items())


def _target(repository: Repository, subfolder: str) -> _Target:
    path = repository.folder / subfolder / "config.json"
    extra = {name: entry for own in families_of(repository) for name, entry in own.extra_components.items()}
    if not path.exists() and subfolder not in extra:
        there = ", ".join(sorted(found.parent.name for found in repository.folder.glob("*/config.json"))) or "none"
        raise OptionError(f"{repository.name} has no component {subfolder!r} with a config.json. It has: {there}.")
    config = repository.read_json(path) if path.exists() else {"_class_name": extra[subfolder][1]}
    config |= {"_name_or_path": str(path.parent)}
    class_name = str(config.get("_class_name") or next(iter(config.get("architectures") or ()), ""))
    try:
        expected = expected_of(class_name, config)
    except Exception as error:  # the model's own constructor, on a config from the user's files
        raise CheckpointError(f"{path} does not describe a {class_name} ({first_line(error)}). Mend it.") from error
    return _Target(subfolder or "the model", class_name, config, expected, families_of(repository))


def _best_reading(tensors: Checkpoint, target: _Target) -> _Reading:
    tensors, class_name = without_markers(tensors), target.class_name
    if reader := next((own.readers[class_name] for own in target.families if class_name in own.readers), None):
        tensors = reader(tensors, target.config)
    changes: dict[str, Any] = {}
    for family in target.families:
        if class_name in family.config_changes:
            changes |= family.config_changes[class_name](tensors, target.config)
    if changes:
        config = {**target.config, **changes}
        target = target._replace(config=config, expected=expected_of(class_name, config))
    models = _models_in(tensors)
    usual = _USUAL_PREFIXES.get(target.name, ())
    parts = [models[prefix] for prefix in sorted(models, key=lambda prefix: not prefix.endswith(usual))]
    readings = [_fitted(found, target.shapes) for part in parts for found in _readings(part, target)]
    best = max(readings, key=lambda found: _matches(found, target))
    spare = {name for name in best if _SPARE.fullmatch(name) or _FROM_TRAINING.fullmatch(name)}
    wanted = {name: t for name, t in best.items() if name in (target.shapes or ()) or name not in spare}
    return _Reading(wanted, target, changes, _matches(best, target))


def _refuse_misfit(reading: _Reading, names: Sequence[str], named: str) -> None:
    target = reading.target
    vision = [name for name in target.shapes or () if "visual." in name]
    if reading.share and vision and not any(name in reading.tensors for name in vision):
        raise CheckpointError(
            f"{named} lacks the vision tower of {target.name}. Give it a list of two sources, with the file that has "
            "mmproj in its name as the second."
        )
    if reading.share < _LEAST_SHARE:
        raise CheckpointError(
            f"{named} is not a {target.class_name} of this base model's size, which {target.name} must be: it holds "
            f"{', '.join(map(repr, names[:3])) or 'nothing'}. Check the component's name, and the base model."
        )


def _models_in(tensors: Checkpoint) -> dict[str, Checkpoint]:
    """By prefix, each with the tensors that are under no prefix, so that none is dropped unseen."""
    models: dict[str, Checkpoint] = {}
    for name, stored in tensors.items():
        prefix = found[0] if (found := _PREFIX.match(name)) else ""
        models.setdefault(prefix, {})[name.removeprefix(prefix)] = stored.renamed(name.removeprefix(prefix))
    bare = models.pop("", {})
    return {prefix: bare | model for prefix, model in models.items()} or {"": bare}


def _readings(tensors: Checkpoint, target: _Target) -> Iterator[Checkpoint]:
    if "_class_name" not in target.config:
        yield encoder_names.rename(tensors, target.shapes or (), target.config)
        return
    if own := original_names.unet_names(target.shapes or (), target.config):
        yield {own.get(name, name): stored.renamed(own.get(name, name)) for name, stored in tensors.items()}
    elif converter := converters.find_converter(target.class_name):
        # Newer ComfyUI files call FLUX's norm scales weights.
        older = {re.sub(r"(?<=\.norm\.)(query|key)_norm\.weight$", r"\1_norm.scale", n): t for n, t in tensors.items()}
        yield from filter(None, [converters.convert(older, converter, target.config)])
    yield tensors


def _matches(tensors: Checkpoint, target: _Target) -> float:
    """The part of the model that is there."""
    if target.shapes:
        counted = {name: own for name, own in target.shapes.items() if not any(part in name for part in towers.PARTS)}
        return sum(t.shape == counted.get(name) for name, t in tensors.items()) / max(len(counted), 1)
    # The installed diffusers may lack the class.
    if family := families.of_denoiser(target.class_name):
        return float(families.recognise(tensors) is family)
    if "Autoencoder" in target.class_name:
        return float("decoder.conv_out.weight" in tensors)
    return float(bool(tensors) and families.recognise(tensors) is None)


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


def _under_published_names(tensors: Checkpoint, target: _Target) -> Checkpoint:
    rules = [rule for family in target.families for rule in family.published_names.get(target.class_name, ())]
    return {renamed(name, rules): stored.renamed(renamed(name, rules)) for name, stored in tensors.items()}


def _with_head(reading: _Reading, named: str) -> Checkpoint:
    """Files for image models often leave out the logits' layer."""
    tensors, target = dict(reading.tensors), reading.target
    is_tied = target.config.get("tie_word_embeddings", False)
    if _HEAD in tensors or _HEAD not in (target.shapes or ()) or is_tied or not target.shapes:
        return tensors
    some = next(iter(tensors.values()))
    return tensors | {_HEAD: StoredTensor.absent(_HEAD, target.shapes[_HEAD], some.file, named)}
