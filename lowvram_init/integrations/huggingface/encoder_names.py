"""A text encoder's tensors under transformers' names, from ComfyUI's, OpenCLIP's or llama.cpp's."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor
from lowvram_init.model.input_scales import with_input_scale

_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer)\.)+")
# llama.cpp's names, as patterns, and what they stand for. The first whose result the model has counts.
_QWEN = (
    ("token_embd", "embed_tokens"), ("output_norm", "norm"), ("output", "lm_head"),
    (r"blk\.(\d+)\.attn_([qkv])", r"layers.\1.self_attn.\2_proj"),
    (r"blk\.(\d+)\.attn_output", r"layers.\1.self_attn.o_proj"),
    (r"blk\.(\d+)\.attn_([qk]_norm)", r"layers.\1.self_attn.\2"),
    (r"blk\.(\d+)\.attn_norm", r"layers.\1.input_layernorm"),
    (r"blk\.(\d+)\.ffn_norm", r"layers.\1.post_attention_layernorm"),
    (r"blk\.(\d+)\.ffn_(gate|up|down)", r"layers.\1.mlp.\2_proj"),
    (r"v\.blk\.(\d+)\.attn_qkv", r"visual.blocks.\1.attn.qkv"),
    (r"v\.blk\.(\d+)\.attn_out", r"visual.blocks.\1.attn.proj"),
    (r"v\.blk\.(\d+)\.ln([12])", r"visual.blocks.\1.norm\2"),
    (r"v\.blk\.(\d+)\.ffn_up", r"visual.blocks.\1.mlp.linear_fc1"),
    (r"v\.blk\.(\d+)\.ffn_down", r"visual.blocks.\1.mlp.linear_fc2"),
    (r"v\.blk\.(\d+)\.ffn_(gate|up|down)", r"visual.blocks.\1.mlp.\2_proj"),
    (r"mm\.0", "visual.merger.linear_fc1"), (r"mm\.2", "visual.merger.linear_fc2"),
    (r"mm\.([02])", r"visual.merger.mlp.\1"),
    (r"v\.post_ln", "visual.merger.norm"), (r"v\.post_ln", "visual.merger.ln_q"),
    (r"v\.position_embd", "visual.pos_embed"), (r"v\.patch_embd", "visual.patch_embed.proj"),
    (r"v\.deepstack\.(\d+)\.fc([12])", r"visual.deepstack_merger_list.\1.linear_fc\2"),
    (r"v\.deepstack\.(\d+)\.norm", r"visual.deepstack_merger_list.\1.norm"),
)  # fmt: skip
_T5 = (
    ("token_embd", "shared"), (r"enc\.output_norm", "encoder.final_layer_norm"),
    (r"enc\.blk\.(\d+)\.attn_([qkvo])", r"encoder.block.\1.layer.0.SelfAttention.\2"),
    (r"enc\.blk\.(\d+)\.attn_rel_b", r"encoder.block.\1.layer.0.SelfAttention.relative_attention_bias"),
    (r"enc\.blk\.(\d+)\.attn_norm", r"encoder.block.\1.layer.0.layer_norm"),
    (r"enc\.blk\.(\d+)\.ffn_norm", r"encoder.block.\1.layer.1.layer_norm"),
    (r"enc\.blk\.(\d+)\.ffn_gate", r"encoder.block.\1.layer.1.DenseReluDense.wi_0"),
    (r"enc\.blk\.(\d+)\.ffn_up", r"encoder.block.\1.layer.1.DenseReluDense.wi_1"),
    (r"enc\.blk\.(\d+)\.ffn_down", r"encoder.block.\1.layer.1.DenseReluDense.wo"),
)  # fmt: skip
# OpenCLIP's names, which the second encoder of an SDXL checkpoint has.
_OPEN_CLIP = (
    ("token_embedding", "embeddings.token_embedding"), ("positional_embedding", "embeddings.position_embedding"),
    ("ln_final", "final_layer_norm"), ("text_projection", "text_projection"),
    (r"transformer\.resblocks\.(\d+)\.ln_([12])", r"encoder.layers.\1.layer_norm\2"),
    (r"transformer\.resblocks\.(\d+)\.attn\.(\w+_proj)", r"encoder.layers.\1.self_attn.\2"),
    (r"transformer\.resblocks\.(\d+)\.mlp\.c_fc", r"encoder.layers.\1.mlp.fc1"),
    (r"transformer\.resblocks\.(\d+)\.mlp\.c_proj", r"encoder.layers.\1.mlp.fc2"),
)  # fmt: skip
# Gemma 3 has two more norms in a layer, and so calls the one before its feed-forward otherwise.
_GEMMA_3 = (
    (r"blk\.(\d+)\.post_attention_norm", r"layers.\1.post_attention_layernorm"),
    (r"blk\.(\d+)\.ffn_norm", r"layers.\1.pre_feedforward_layernorm"),
    (r"blk\.(\d+)\.post_ffw_norm", r"layers.\1.post_feedforward_layernorm"),
    *_QWEN,
)
# By `model_type`. Only known ones are here, since llama.cpp may change values in ways that names do not show.
_GGUF_NAMES = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen2_5_vl", "qwen3_vl", "mistral3"), _QWEN),
    **dict.fromkeys(("t5", "umt5"), _T5),
    "gemma3": _GEMMA_3,
}
_DEEPSTACK = re.compile(r"(?<=^v\.deepstack\.)\d+")


def without_wrappers(name: str) -> str:
    """What stays of a name across transformers' versions and classes."""
    return _WRAPPERS.sub("", name)


def rename(checkpoint: Checkpoint, expected: Collection[str], config: Mapping[str, Any]) -> Checkpoint:
    """Tensors that the model does not have keep their own names."""
    model_type = str(config.get("model_type"))
    known = {without_wrappers(name): name for name in expected}
    known |= {with_input_scale(own): with_input_scale(name) for own, name in known.items() if name.endswith(".weight")}
    renamed: Checkpoint = {}
    rules: Sequence[tuple[str, str]] = _GGUF_NAMES.get(model_type, ())
    if model_type == "clip_text_model" and "model.positional_embedding" in checkpoint:
        checkpoint, rules = _open_clip_layers(checkpoint), _OPEN_CLIP
    elif model_type == "mistral3":
        checkpoint = _with_rotary_halves(checkpoint, config.get("text_config", {}).get("head_dim") or 128)
    elif model_type == "gemma3":
        checkpoint = _with_norms_less_one(checkpoint)
    for name, stored in _with_vision_parts_joined(checkpoint).items():
        layer, _, leaf = name.rpartition(".")
        spellings = [f"{found.expand(to)}.{leaf}" for rule, to in rules if (found := re.fullmatch(rule, layer))]
        own = next((known[one] for one in (without_wrappers(name), *spellings) if one in known), name)
        own = name if own in renamed else own  # two files with one tensor: the audit names the second
        renamed[own] = stored.renamed(own)
    return renamed


def _open_clip_layers(checkpoint: Checkpoint) -> Checkpoint:
    """OpenCLIP fuses q, k and v, and has two bare matrices in place of layers, with the projection transposed."""
    tensors = {}
    for full_name, stored in checkpoint.items():
        name = full_name.removeprefix("model.")
        layer, _, leaf = name.partition(".in_proj_")
        if leaf and stored.shape and stored.shape[0] % 3 == 0:
            rows = stored.shape[0] // 3
            for index, part in enumerate("qkv"):
                tensors[f"{layer}.{part}_proj.{leaf}"] = StoredTensor.joined(name, [Rows(stored, index * rows, rows)])
        elif name == "text_projection" and len(stored.shape) == 2:
            tensors["text_projection.weight"] = stored.transposed()
        elif name == "positional_embedding":
            tensors["positional_embedding.weight"] = stored
        else:
            tensors[name] = stored
    return tensors


def _with_rotary_halves(checkpoint: Checkpoint, head: int) -> Checkpoint:
    """In Mistral's q and k, llama.cpp keeps the two rows that rotate together side by side. Codes stay codes."""

    def evens_then_odds(rows: torch.Tensor) -> torch.Tensor:
        return rows.view(-1, head // 2, 2, rows.shape[1]).transpose(1, 2).reshape(rows.shape)

    def reordered(stored: StoredTensor) -> StoredTensor:
        if stored.format:
            return StoredTensor.quantized(stored.name, stored.shape, stored.format, [*map(reordered, stored.parts)])
        return StoredTensor.computed(stored.shape, stored.dtype, evens_then_odds, stored)

    rotated = {name: t for name, t in checkpoint.items() if re.fullmatch(r"blk\.\d+\.attn_[qk]\.weight", name)}
    return checkpoint | {name: reordered(t) for name, t in rotated.items() if t.shape[1:] and t.shape[0] % head == 0}


def _with_norms_less_one(checkpoint: Checkpoint) -> Checkpoint:
    """Gemma's norms add one to their weights as they run, and llama.cpp stores the sums."""
    tensors = dict(checkpoint)
    for name, stored in checkpoint.items():
        if re.fullmatch(r"(blk\.\d+\.\w+|output)_norm\.weight", name):
            tensors[name] = StoredTensor.computed(stored.shape, torch.float32, lambda sums: sums.float() - 1, stored)
    return tensors


def _with_vision_parts_joined(checkpoint: Mapping[str, StoredTensor]) -> Checkpoint:
    """An `mmproj` file splits the patch embedding by frame, may split q, k and v, and numbers mergers by block."""
    tensors = dict(checkpoint)
    if "v.patch_embd.weight" in tensors and "v.patch_embd.weight.1" in tensors:
        frames = tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")
        if frames[0].shape == frames[1].shape:
            shape = (*frames[0].shape[:2], 2, *frames[0].shape[2:])
            stacked = StoredTensor.computed(shape, torch.float32, lambda *f: torch.stack(f, 2).float(), *frames)
            tensors["v.patch_embd.weight"] = stacked
    for name in [name for name in tensors if name.startswith("v.blk.") and ".attn_q." in name]:
        parts = [name.replace(".attn_q.", f".attn_{part}.") for part in "qkv"]
        if all(part in tensors and tensors[part].shape == tensors[name].shape for part in parts):
            runs = [Rows(tensors[part], 0, tensors.pop(part).shape[0]) for part in parts]
            tensors[name.replace(".attn_q.", ".attn_qkv.")] = StoredTensor.joined(name, runs)
    blocks = sorted({int(found[0]) for name in tensors if (found := _DEEPSTACK.search(name))})
    return {_DEEPSTACK.sub(lambda m: str(blocks.index(int(m[0]))), name): stored for name, stored in tensors.items()}
