"""SDXL, and its four models in one checkpoint."""

import diffusers
import torch
from make_family import clip_tokenizer
from original_names import to_original

from templates import writing
from templates.comfy_folder import Template

CLIP = {"vocab_size": 576, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
        "projection_dim": 128, "bos_token_id": 0, "eos_token_id": 1}  # fmt: skip
TINY = {
    "unet": {"block_out_channels": [32, 64, 128], "attention_head_dim": [1, 1, 2], "cross_attention_dim": 96,
             "transformer_layers_per_block": [1, 1, 1], "projection_class_embeddings_input_dim": 128 + 6 * 256},
    "text_encoder": CLIP, "text_encoder_2": CLIP | {"hidden_size": 64},
    "vae": {"block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "layers_per_block": 1},
}  # fmt: skip
MODELS = ("unet", "text_encoder", "text_encoder_2", "vae")


def checkpoint(states):
    second = to_original("open-clip", states["text_encoder_2"])
    names = {r"^(text_model\.)?embeddings\.": "", r"position_embedding\.weight": "positional_embedding"}
    second = writing.renamed(second, names | {r"in_proj\.": "in_proj_"})
    second |= {"text_projection": second["text_projection.weight"].T, "logit_scale": torch.ones(())}
    del second["text_projection.weight"]
    first = to_original("clip", states["text_encoder"])
    first["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    return (
        writing.prefixed("model.diffusion_model.", to_original("sdxl", states["unet"]))
        | writing.prefixed("conditioner.embedders.0.transformer.", first)
        | writing.prefixed("conditioner.embedders.1.model.", second)
        | writing.prefixed("first_stage_model.", to_original("ldm-vae", states["vae"]))
    )


def write(out, full=False):
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    others = {"scheduler": scheduler, "tokenizer": clip_tokenizer(), "tokenizer_2": clip_tokenizer()}
    base, tiny = out / "stable-diffusion-xl-base-1.0", None if full else TINY
    states = writing.write_pipeline(base, "sdxl-base-1.0", tiny, "StableDiffusionXLPipeline", others)
    file = writing.publish(out / "ComfyUI/models/checkpoints", "sd_xl_base_1.0", checkpoint(states))
    return Template(base, dict.fromkeys(MODELS, file), {})
