"""FLUX.3-klein, distilled, and the files of its ComfyUI template. It needs diffusers 0.43."""

import json

import torch
import transformers
from original_names import to_original

from templates import flux_2, writing
from templates.comfy_folder import Template, put

TINY = {
    "transformer": {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256},
    "text_encoder": writing.VL_IDS | {
        "text_config": writing.TEXT | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "bos_token_id": 0,
                                       "eos_token_id": 0, "num_hidden_layers": 33,
                                       "rope_scaling": {"mrope_section": [4, 2, 2]}},
        "vision_config": writing.VL_VISION | {"out_hidden_size": 32},
    },
    "vae": flux_2.TINY_VAE,
}  # fmt: skip
UPSAMPLER = writing.VL_IDS | {
    "architectures": ["Qwen3_5ForConditionalGeneration"], "tie_word_embeddings": False,
    "text_config": writing.TEXT | {"vocab_size": 263, "head_dim": 256, "linear_num_key_heads": 1,
                                   "linear_num_value_heads": 2, "full_attention_interval": 2},
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256},
}  # fmt: skip
# The class's defaults are those of Qwen3.5-9B, apart from these.
FULL_UPSAMPLER = {"architectures": UPSAMPLER["architectures"], "vision_config": {"out_hidden_size": 4096}}


def write(out, full=False):
    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    tokenizer = writing.qwen_tokenizer()
    videos = transformers.Qwen3VLVideoProcessor()
    template = "{% for m in messages %}{{ (m.content | string)[-40:] }}\n{% endfor %}"
    others = {"tokenizer": transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)}
    base, tiny = out / "flux-3-image-klein", None if full else TINY
    states = writing.write_pipeline(base, "flux.3-klein", tiny, "Flux3DistilledModularPipeline", others)
    index = json.loads((base / "model_index.json").read_text()) | {"_blocks_class_name": "Flux3DistilledAutoBlocks"}
    for name, entry in index.items():
        if isinstance(entry, list):
            index[name] = [*entry, {"pretrained_model_name_or_path": str(base), "subfolder": name, "type_hint": entry}]
    pup = out / "flux-3-image-klein-pup"  # The upsampler has a repository of its own.
    entry, upsampler = writing.write_component(pup, FULL_UPSAMPLER if full else UPSAMPLER, hollow=full)
    others["tokenizer"].save_pretrained(pup)
    for name, own in {"prompt_upsampler": entry, "prompt_upsampler_processor": index["tokenizer"][:2]}.items():
        index[name] = [*own, {"pretrained_model_name_or_path": str(pup), "type_hint": own}]
    (base / "model_index.json").unlink()
    (base / "modular_model_index.json").write_text(json.dumps(index, indent=1))
    dit = to_original("flux3", states["transformer"]) | {"repa_projectors.image.0.weight": torch.ones(4, 4)}
    encoder = writing.renamed(states["text_encoder"], writing.VL_NAMES)
    files = {
        "transformer": put(out, "transformer", "flux3-image-klein-bf16", dit),
        "text_encoder": put(out, "text_encoder", "qwen3vl_4b_bf16", encoder),
        "prompt_upsampler": put(out, "text_encoder", "qwen3.5_9b_flux3_prompt_upsampler_bf16", upsampler),
        "vae": put(out, "vae", "flux2-vae", states["vae"]),
    }
    dit, encoder = writing.quantized(dit, "blocks", "convrot"), writing.quantized(encoder, r"^model\.layers", "convrot")
    upsampler = writing.quantized(upsampler, r"\.layers\.(?!.*in_proj_[ab]\.)", "convrot")
    quantized = {
        "prompt_upsampler": put(out, "text_encoder", "qwen3.5_9b_flux3_prompt_upsampler_int8_convrot", upsampler),
        "transformer": put(out, "transformer", "flux3-image-klein-int8-convrot", dit),
        "text_encoder": put(out, "text_encoder", "qwen3vl_4b_int8_convrot", encoder),
    }
    return Template(base, files, quantized)
