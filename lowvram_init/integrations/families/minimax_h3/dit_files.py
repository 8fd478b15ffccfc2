"""The DiT's files and LoRAs under the original names, in either row order."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint, open_checkpoint
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError
from lowvram_init.integrations.families.minimax_h3 import row_order
from lowvram_init.integrations.families.minimax_h3.pruned import TABLE
from lowvram_init.integrations.families.minimax_h3.row_order import RowOrder
from lowvram_init.integrations.families.renames import renamed
from lowvram_init.quant.formats.nf4 import Nf4

_NAMES = (
    (r"^blocks\.", "transformer_blocks."), (r"^token_refiner\.blocks\.", "token_refiner.refiner_blocks."),
    (r"^time_embedder\.proj_in\.", "time_embedder.linear_1."),
    (r"^time_embedder\.proj_out\.", "time_embedder.linear_2."),
    (r"^video_patch_proj\.", "proj_in."), (r"^audio_patch_proj\.", "audio_proj_in."),
    (r"^condition_proj\.", "context_embedder."), (r"^final_layer\.(adaln_proj\.)?(norm|linear)\.", r"norm_out.\2."),
    (r"^final_layer\.video_out\.", "proj_out."), (r"^final_layer\.audio_out\.", "audio_proj_out."),
    (r"\.attn\.([qk])_norm\.", r".attn.norm_\1."), (r"\.attn\.out_proj\.", ".attn.to_out.0."),
    (r"\.mlp\.fc1\.", ".ff.net.0.proj."), (r"\.mlp\.fc2\.", ".ff.net.2."),
)  # fmt: skip
_FIRST_QKV = "blocks.0.attn.qkv_proj.weight"
_RELEASED_FILE = re.compile(r"(model|lowvram)(-\d+-of-\d+)?\.safetensors")
_COMFY_FILE = re.compile(r"minimax_h3_(fl2va|ref2va)_bf16\.safetensors")
_COMFY_PREFIX = "model.diffusion_model."
_FIRST_TURBO = re.compile(r"minimax_h3_(fl2v|ref2v)_turbo_4step_v0\.1(_bf16)?\.safetensors")
_PEFT_DOWN = ".lora_A.default.weight"
_PUBLISHED_HEAD = 128  # A LoRA does not show the width of a head.


def to_diffusers(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    """For stacked rows. diffusers has the value before the gate, and tensors with its names pass unchanged."""
    converted: dict[str, Tensor] = {}
    for name, tensor in checkpoint.items():
        own = renamed(name, _NAMES)
        if ".attn.qkv_proj." in name:
            thirds = zip("qkv", tensor.chunk(3), strict=True)
            converted |= {own.replace("qkv_proj", f"to_{part}"): third for part, third in thirds}
        else:
            converted[own] = torch.cat(tensor.chunk(2)[::-1]) if ".mlp.fc1." in name else tensor
    return converted


def read_dit(tensors: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """With stacked rows, and without the rotary table, which both libraries compute."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("rope.inv_freq")}
    head = config.get("attention_head_dim", _PUBLISHED_HEAD)
    fused = {name: tensor for name, tensor in tensors.items() if name.endswith(".attn.qkv_proj.weight")}
    if any(len(tensor.shape) != 2 or not tensor.numel or tensor.shape[0] % (3 * head) for tensor in fused.values()):
        return tensors  # The audit names those that are misshapen.
    if _find_order(tensors, fused, head, Path(config["_name_or_path"])) is RowOrder.STACKED:
        return tensors
    return tensors | {name: row_order.as_stacked(tensor, head) for name, tensor in fused.items()}


def _find_order(tensors: Checkpoint, fused: Checkpoint, head: int, base: Path) -> RowOrder:
    """What the file says counts most, then what its values show, and last who wrote its kind of file."""
    name = next((name for name in fused if name.endswith(_FIRST_QKV) and "refiner" not in name), None)
    if name is None:
        return RowOrder.STACKED  # It has diffusers' names, or the audit says that this one is missing.
    first = fused[name]
    if stated := row_order.stated_order(first.file):
        return stated
    if any(own.endswith(TABLE) for own in tensors):  # The pruned model comes from ComfyUI alone.
        return RowOrder.STACKED
    if _is_released(first) and first.file.is_remote:
        return RowOrder.INTERLEAVED
    if measured := row_order.order_by_magnitudes(list(fused.values()), head):
        return measured
    if _is_released(first):
        return RowOrder.INTERLEAVED
    if (queries := _first_queries(base, first, head)) and (found := row_order.order_by_likeness(first, queries, head)):
        return found
    has_comfy_format = first.format is not None and not isinstance(first.format, Nf4)  # DiffSynth's files are NF4.
    if has_comfy_format or name.startswith(_COMFY_PREFIX) or _COMFY_FILE.fullmatch(first.path.name):
        return RowOrder.STACKED
    raise row_order.unknown_order(first.path, "ComfyUI's files are stacked, and the release's shards are interleaved.")


def _is_released(tensor: StoredTensor) -> bool:
    """A shard beside the release's own config, or an export of those."""
    config = tensor.path.with_name("config.json")
    if not _RELEASED_FILE.fullmatch(tensor.path.name) or not config.exists():
        return False
    is_as_published = tensor.file.trusted or not tensor.is_quantized
    return is_as_published and Repository(config.parent).read_json(config).get("_class_name") == "MiniMaxH3DiTModel"


def _first_queries(base: Path, like: StoredTensor, head: int) -> StoredTensor | None:
    """Rows that start with the first block's q in the base model, if its weights are on this machine."""
    try:
        tensors = open_checkpoint(Location(Repository(base)))
    except CheckpointError:
        return None
    queries = tensors.get("transformer_blocks.0.attn.to_q.weight")
    if (fused := tensors.get(_FIRST_QKV)) and _is_released(fused):
        queries = row_order.as_stacked(fused, head)
    is_comparable = queries and queries.shape[0] > head and queries.shape[1:] == like.shape[1:]
    return queries if is_comparable else None


def read_lora(tensors: Checkpoint) -> Checkpoint:
    return _with_stacked_rows(tensors | _unwritten_alphas(tensors))


def _unwritten_alphas(tensors: Checkpoint) -> Checkpoint:
    """LightX2V's first turbo LoRA does not say its alpha, and would be 16 times too strong without it."""
    downs = {name: tensor for name, tensor in tensors.items() if name.endswith(_PEFT_DOWN)}
    file = next((tensor.file for tensor in downs.values()), None)
    if file is None or not _FIRST_TURBO.fullmatch(file.path.name) or "alpha" in parse_header(file).metadata:
        return {}
    alphas = {}
    for name, down in downs.items():
        own = name.removesuffix(_PEFT_DOWN) + ".alpha"
        alphas[own] = StoredTensor.computed((), torch.float32, lambda _: torch.tensor(8.0), down).renamed(own)
    return {name: alpha for name, alpha in alphas.items() if name not in tensors}


def _with_stacked_rows(tensors: Checkpoint) -> Checkpoint:
    """Every trainer has them but DiffSynth, which leaves PEFT's adapter name in its keys."""
    fused = {name: tensor for name, tensor in tensors.items() if "qkv_proj." in name}
    if not fused:
        return tensors
    file = next(iter(fused.values())).file
    order = row_order.stated_order(file)
    if order is None and any(".lora_B.default." in name for name in fused):
        hint = "DiffSynth's LoRAs are interleaved if they were trained on the release, and stacked on a ComfyUI file."
        raise row_order.unknown_order(file.path, hint)
    if order is not RowOrder.INTERLEAVED:
        return tensors
    ups = {name: tensor for name, tensor in fused.items() if re.search(r"\.lora_(B|up)\.", name)}
    others = [name for name in fused if name not in ups and not re.search(r"\.(lora_(A|down)\.|alpha$)", name)]
    if others := others + [name for name, up in ups.items() if not up.shape or up.shape[0] % (3 * _PUBLISHED_HEAD)]:
        raise CheckpointError(f"{file.path}: the interleaved rows of {others[0]!r} cannot be put in order. Use a LoRA.")
    return tensors | {name: row_order.as_stacked(up, _PUBLISHED_HEAD) for name, up in ups.items()}
