"""Krea 2 Turbo, and the files of its ComfyUI template."""

import json

import diffusers
from original_names import to_original

from templates import writing
from templates.comfy_folder import Template, put

TINY = {
    "transformer": {"num_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 512,
                    "text_hidden_dim": 256, "num_text_layers": 2, "text_num_attention_heads": 2,
                    "text_num_key_value_heads": 2, "text_intermediate_size": 256},
    "text_encoder": writing.VL_IDS | {
        "text_config": writing.TEXT | {"bos_token_id": 0, "eos_token_id": 0},
        "vision_config": writing.VL_VISION | {"out_hidden_size": 256},
    },
    "vae": {"base_dim": 4},
}  # fmt: skip


def write(out, full=False):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    others = {"scheduler": scheduler, "tokenizer": writing.qwen_tokenizer()}
    settings = {"text_encoder_select_layers": list(range(2, 36, 3)) if full else [1, 2], "is_distilled": True}
    base = out / "Krea-2-Turbo"
    states = writing.write_pipeline(base, "krea-2", None if full else TINY, "Krea2Pipeline", others, **settings)
    dit = to_original("krea2", states["transformer"])
    dit = {name: tensor.flatten() if name.endswith(".mod.lin") else tensor for name, tensor in dit.items()}
    assert not full or writing.fingerprint(dit) == writing.FINGERPRINTS["krea2_bf16"]
    encoder = writing.renamed(states["text_encoder"], writing.VL_NAMES | {r"^visual\.": "model.visual."})
    files = {
        "transformer": put(out, "transformer", "krea2_turbo_bf16", dit),
        "text_encoder": put(out, "text_encoder", "qwen3vl_4b_bf16", encoder),
        "vae": put(out, "vae", "qwen_image_vae", to_original("wan-vae", states["vae"])),
    }
    fp8 = writing.quantized(dit, r"^blocks|^txtfusion\.\w+_blocks", "fp8")
    markers = [name for name in fp8 if name.endswith(".comfy_quant")]
    layers = {name.removesuffix(".comfy_quant"): writing.MARKERS["fp8"] for name in markers}
    fp8 = {name: tensor for name, tensor in fp8.items() if name not in markers}  # This file lists them in its header.
    header = {"_quantization_metadata": json.dumps({"layers": layers})}
    encoder = writing.quantized(encoder, r"^model\.layers", "fp8")
    quantized = {
        "transformer": put(out, "transformer", "krea2_turbo_fp8_scaled", fp8, header),
        "text_encoder": put(out, "text_encoder", "qwen3vl_4b_fp8_scaled", encoder),
    }
    return Template(base, files, quantized)
