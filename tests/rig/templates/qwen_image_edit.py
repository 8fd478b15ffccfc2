"""Qwen-Image-Edit-2511, and the files of its ComfyUI template."""

import diffusers
import torch
import transformers
from original_names import to_original

from templates import writing
from templates.comfy_folder import Template, put

TINY = {
    "transformer": {"num_layers": 3, "num_attention_heads": 2, "joint_attention_dim": 256},
    "text_encoder": writing.VL_IDS | {key: value for key, value in writing.TEXT.items() if key != "head_dim"} | {
        "bos_token_id": 0, "eos_token_id": 0,
        "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2,
                          "out_hidden_size": 256, "fullatt_block_indexes": []},
    },
    "vae": {"base_dim": 4},
}  # fmt: skip


def write(out, full=False):
    tokenizer = writing.qwen_tokenizer()
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 224**2})
    others = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        "tokenizer": tokenizer,
        "processor": transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor()),
    }
    base, tiny = out / "Qwen-Image-Edit-2511", None if full else TINY
    states = writing.write_pipeline(base, "qwen-image-edit-2511", tiny, "QwenImageEditPlusPipeline", others)
    dit = states["transformer"] | {"__index_timestep_zero__": torch.zeros(0)}
    encoder = writing.renamed(states["text_encoder"], writing.VL_NAMES)
    files = {
        "transformer": put(out, "transformer", "qwen_image_edit_2511_bf16", dit),
        "text_encoder": put(out, "text_encoder", "qwen_2.5_vl_7b", encoder),
        "vae": put(out, "vae", "qwen_image_vae", to_original("wan-vae", states["vae"])),
    }
    dit = writing.quantized(dit, "^transformer_blocks", "convrot")
    encoder = writing.quantized(encoder, r"^model\.layers|^visual", "fp8", old=True)
    quantized = {
        "transformer": put(out, "transformer", "qwen_image_edit_2511_int8_convrot", dit),
        "text_encoder": put(out, "text_encoder", "qwen_2.5_vl_7b_fp8_scaled", encoder),
    }
    return Template(base, files, quantized)
