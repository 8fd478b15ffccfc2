"""The `loras` option: read each file, in whatever naming, into low-rank changes to the stored tensors."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import LowRank, as_rows
from lowvram_init.errors import CheckpointError, first_line, listed
from lowvram_init.integrations.huggingface.encoder_names import without_wrappers
from lowvram_init.planning.options import Lora
from lowvram_init.quant.formats.base import all_finite

_KEY = re.compile(
    r"(?P<layer>.+?)\.(lora_(?P<side>[AB])(\.default)?|(lora_linear_layer\.|lora\.|lora_)(?P<way>down|up))"
    r"\.(?P<leaf>weight|bias)"
)
# diffusers' oldest names for an encoder's attention.
_OLD_LAYERS = {f"to_{part}_lora.": f"{part}_proj.lora." for part in ("q", "k", "v", "out")}


@dataclasses.dataclass(frozen=True)
class _Change:
    lora: str
    name: str  # of the stored tensor
    delta: LowRank


class LoraSet:
    """All the changes, by component."""

    def __init__(self, repository: Repository, loras: Sequence[Lora], only: str | None = None) -> None:
        """`only` is the subfolder of a model that is loaded alone."""
        self._changes: dict[str, list[_Change]] = {}
        index = repository.folder / "model_index.json"
        pipeline = str(repository.read_json(index).get("_class_name")) if index.exists() else ""
        components = [path.parent.name for path in repository.folder.glob("*/config.json")]
        main = only if only is not None else next((n for n in ("transformer", "unet") if n in components), "")
        for lora in loras:
            for layer, leaf, delta in _read(lora, pipeline):
                head, _, rest = layer.partition(".")
                component, layer = (head, rest) if head in (*components, "transformer") else (main, layer)
                component = (lora.component or main) if component in (main, "transformer") else component
                self._changes.setdefault(component, []).append(_Change(lora.path, f"{layer}.{leaf}", delta))

    def apply(self, subfolder: str, checkpoint: Checkpoint) -> Checkpoint:
        changed, misfits = dict(checkpoint), []
        names = {without_wrappers(name): name for name in checkpoint}
        for change in self._changes.get(subfolder, ()):
            name = change.name if change.name in checkpoint else names.get(without_wrappers(change.name), "")
            shape = (len(change.delta.up), change.delta.down.shape[1])
            if name and as_rows(changed[name].shape) == shape:
                changed[name] = changed[name].plus(change.delta)
            else:
                cause = f"is {list(changed[name].shape)}, not {list(shape)}" if name else "does not exist"
                misfits.append(f"{change.lora}: {subfolder or 'model'}.{change.name} {cause}")
        if misfits:
            whole = len(misfits) == len(self._changes[subfolder])
            cause = "was made for another model" if whole else "matches this model only in part"
            raise CheckpointError(f"A LoRA {cause}:{listed(misfits)}\nUse one that was made for this model.")
        return changed

    def refuse_unapplied(self, opened: Sequence[str]) -> None:
        for component, changes in self._changes.items():
            if component not in opened:
                raise CheckpointError(
                    f"{changes[0].lora} changes {component!r}, which this load does not read from a checkpoint, so it "
                    "would apply only in part. Load the whole pipeline from files, or use another LoRA."
                )


def _find_file(source: str) -> tuple[WeightFile, dict[str, Any]]:
    """The file, and PEFT's config if there is one beside it."""
    location = locate(source)
    names = [name for name in location.names if location.file or name.endswith(".safetensors")]
    if len(names) != 1:
        found = ", ".join(names) or "none, and a pickle is never opened"
        raise CheckpointError(f"The LoRA {source} must be one safetensors file. Name one: it has {found}.")
    config = location.folder / "adapter_config.json"
    is_peft = names[0].startswith("adapter_model") and config.exists()
    settings = location.repository.read_json(config) if is_peft else {}
    return location.repository.open_file(location.folder / names[0]), settings


def _read(lora: Lora, pipeline: str) -> list[tuple[str, str, LowRank]]:
    file, config = _find_file(lora.path)
    metadata = parse_header(file).metadata  # our own messages for a damaged file, before it is downloaded
    file.fetch()
    tensors = {name: tensor.float() for name, tensor in load_file(file.path).items()}
    if spoiled := [name for name, tensor in tensors.items() if not all_finite(tensor)]:
        raise CheckpointError(f"{file.path}: tensor {spoiled[0]!r} holds NaN or infinity. Use another LoRA.")
    if config:
        tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    try:
        settings = config or json.loads(metadata.get("lora_adapter_metadata", "{}"))
        pairs, alphas = _pairs(*_in_diffusers_names(tensors, pipeline))
        fingerprint = json.dumps([file.fingerprint, lora.scale, settings], sort_keys=True)
        changes = []
        for layer, sides in pairs.items():
            down, up = sides["down"].flatten(1), sides["up"].flatten(1)
            if up.shape[1] != len(down):
                raise ValueError(f"the two halves of {layer!r} have different ranks")
            scale = lora.scale * _scaling(layer, len(down), alphas.get(layer), settings)
            changes += _split_gate_up(layer, "weight", LowRank(up * scale, down, fingerprint))
            if "bias" in sides:
                bias = sides["bias"].view(-1, 1) * scale
                changes.append((layer, "bias", LowRank(bias, bias.new_ones(1, 1), fingerprint)))
    except Exception as error:  # on another model's keys, a converter raises whatever it trips over
        raise CheckpointError(
            f"{file.path} is not a plain LoRA for this model ({first_line(error)}). Use one that was made for it, "
            "and not a DoRA, LoHa or LoKr."
        ) from error
    return changes


def _in_diffusers_names(tensors: dict[str, Tensor], pipeline: str) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """The tensors, and the alphas that the converter has not already applied."""
    import diffusers

    if dora := [name for name in tensors if "dora_scale" in name or "lora_magnitude" in name]:
        raise ValueError(f"it holds {dora[0]!r}")  # diffusers would drop it
    if all(_KEY.fullmatch(name) for name in tensors) and all(map(_is_in_diffusers_names, tensors)):
        return tensors, {}
    fallback = diffusers.loaders.QwenImageLoraLoaderMixin if pipeline.startswith("QwenImage") else None
    convert = getattr(getattr(diffusers, pipeline, fallback), "lora_state_dict", None)
    if convert is None:
        return tensors, {}
    found = convert(dict(tensors), return_alphas=True)
    converted, alphas = found[:2] if isinstance(found, tuple) else (found, None)
    sizes = [sum(t.numel() for t in own.values() if t.numel() > 1 and t.any()) for own in (tensors, converted)]
    if sizes[1] < sizes[0]:
        raise ValueError(f"diffusers' converter drops {sizes[0] - sizes[1]:,} of its values")
    return converted, alphas or {}


def _is_in_diffusers_names(name: str) -> bool:
    return name.startswith(("transformer.", "text_encoder")) and ".lora_A." in name.replace(".lora_B.", ".lora_A.")


def _pairs(
    tensors: Mapping[str, Tensor], given_alphas: Mapping[str, Any]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, float]]:
    pairs: dict[str, dict[str, Tensor]] = {}
    alphas = {}
    for name, value in {**tensors, **given_alphas}.items():
        name = name.replace(".processor.", ".")
        for old, new in _OLD_LAYERS.items():
            name = name.replace(old, new if name.startswith("text_encoder") else old.replace("_lora.", ".lora."))
        name = re.sub(r"\.to_out\.(?=lora|alpha)", ".to_out.0.", name) if name.startswith("unet") else name
        if name.endswith(".alpha"):
            alphas[re.sub(r"(\.lora(\.down\.weight)?)?\.alpha$", "", name)] = float(value)
        elif found := _KEY.fullmatch(name):
            side = found["way"] or {"A": "down", "B": "up"}[found["side"]]
            pairs.setdefault(found["layer"], {})["bias" if found["leaf"] == "bias" else side] = value
        else:
            raise ValueError(f"it holds {name!r}")
    if not pairs or alphas.keys() - pairs.keys():
        raise ValueError(f"it has no layer for {min(alphas.keys() - pairs.keys(), default='any change')!r}")
    return pairs, alphas


def _scaling(layer: str, rank: int, alpha: float | None, settings: Mapping[str, Any]) -> float:
    """diffusers records PEFT's settings under each component's name."""
    head = layer.partition(".")[0] + "."
    own = {**settings, **{key.removeprefix(head): value for key, value in settings.items() if key.startswith(head)}}
    patterns = (own.get("alpha_pattern") or {}).items()
    if alpha is None:
        matching = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(matching, own.get("lora_alpha", rank))
    return float(alpha) / (math.sqrt(rank) if own.get("use_rslora") else rank)


def _split_gate_up(layer: str, leaf: str, delta: LowRank) -> list[tuple[str, str, LowRank]]:
    """ComfyUI's Qwen-Image-2.1 has one layer for diffusers' two."""
    if not layer.endswith("img_mlp.gate_up"):
        return [(layer, leaf, delta)]
    halves = zip(("gate_layer", "proj"), torch.chunk(delta.up, 2), strict=True)
    return [(layer.replace("gate_up", name), leaf, dataclasses.replace(delta, up=up)) for name, up in halves]
