"""Stable Diffusion 3 and 3.5."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lowvram_init.integrations.families import flux_1
from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import PLAIN_ATTENTION, DenoiserTraits, Tensors

if TYPE_CHECKING:
    from lowvram_init.checkpoint.sources import Checkpoint

_TEXT_IN = r"(^|\.)context_embedder\.weight$"
_LARGE, _MEDIUM = {_TEXT_IN: (2432, 4096)}, {_TEXT_IN: (1536, 4096)}
_SECOND_ATTENTION = r"\.attn2\.(proj|to_out\.0)\.weight$"
_CLIP_NORM = re.compile(r"(.*?)(text_model\.)?final_layer_norm\.weight")


def _with_a_projection(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """SD3 reads CLIP-L unprojected, so its files have no projection, where diffusers' model has an identity matrix."""
    import torch

    from lowvram_init.checkpoint.stored import StoredTensor

    if config.get("hidden_act") != "quick_gelu":  # CLIP-G has a projection of its own.
        return checkpoint
    added = {}
    for name, norm in checkpoint.items():
        if found := _CLIP_NORM.fullmatch(name):
            shape = (norm.numel, norm.numel)
            identity = StoredTensor.computed(shape, torch.float32, lambda own: torch.eye(len(own)), norm)
            added[f"{found[1]}text_projection.weight"] = identity
    return added | checkpoint


register(
    Family(
        name="Stable Diffusion 3",
        pipelines=r"StableDiffusion3\w+",
        denoisers=("SD3Transformer2DModel",),
        signs=(r"joint_blocks\.0\.x_block\.|pos_embed\.pos_embed$",),
        bases=(
            Base("stabilityai/stable-diffusion-3.5-large", 20, 4, _LARGE, file_name=r"3.?5.large(?!.*turbo)"),
            Base("stabilityai/stable-diffusion-3.5-large-turbo", 4, 1, _LARGE, file_name="turbo"),
            Base("stabilityai/stable-diffusion-3.5-medium", 40, 4.5, _MEDIUM | {_SECOND_ATTENTION: (1536, 1536)}),
            Base("stabilityai/stable-diffusion-3-medium-diffusers", 28, 7, _MEDIUM | {_SECOND_ATTENTION: None}),
        ),
        file_names={
            "text_encoder": ("clipl",),
            "text_encoder_2": ("clipg",),
            "text_encoder_3": flux_1.T5_FILES,
            "vae": ("sd3vae", "sd35vae"),
        },
        readers={"CLIPTextModelWithProjection": _with_a_projection},
        seeds=(
            (r"transformer_blocks\.(\d+)\.(attn2?)\..*", r"joint_blocks.\1.x_block.\2.qkv.weight"),
            (r"transformer_blocks\.(\d+)\.attn\.norm_q\.weight", r"joint_blocks.\1.x_block.attn.ln_q.weight"),
        ),
        denoiser=DenoiserTraits(1.5, PLAIN_ATTENTION, Tensors(4, 2), encoded_tokens=256, joined_tokens=256 + 77),
        rowwise=True,
    )
)
