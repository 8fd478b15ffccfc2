"""Krea 2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lowvram_init.integrations.families import qwen_image
from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.integrations.families.renames import renamed

if TYPE_CHECKING:
    from torch import Tensor

QWEN3_VL_4B_FILES = ("qwen3vl4b", "qwen3vl4binstruct")
_NAMES = (
    (r"^first\.", "img_in."), (r"^tmlp\.0", "time_embed.linear_1"), (r"^tmlp\.2", "time_embed.linear_2"),
    (r"^tproj\.1", "time_mod_proj"), (r"^txtmlp\.0", "txt_in.norm"), (r"^txtmlp\.1", "txt_in.linear_1"),
    (r"^txtmlp\.3", "txt_in.linear_2"), (r"^txtfusion\.", "text_fusion."), (r"^blocks\.", "transformer_blocks."),
    (r"^last\.", "final_layer."), (r"\.mod(ulation)?\.lin$", ".scale_shift_table"), (r"\.scale$", ".weight"),
    (r"\.attn\.w([qkv])\.", r".attn.to_\1."), (r"\.attn\.wo\.", ".attn.to_out.0."),
    (r"\.attn\.gate\.", ".attn.to_gate."), (r"\.qknorm\.([qk])norm\.", r".norm_\1."), (r"\.mlp\.", ".ff."),
    (r"\.prenorm\.", ".norm1."), (r"\.postnorm\.", ".norm2."),
)  # fmt: skip


def _rename(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    """The diffusers that vLLM-Omni pins has the model, but no converter for it."""
    converted = {}
    for name, tensor in checkpoint.items():
        converted[renamed(name, _NAMES)] = tensor.view(6, -1) if name.endswith(".mod.lin") else tensor
    return converted


register(
    Family(
        name="Krea 2",
        pipelines=r"Krea2\w+",
        denoisers=("Krea2Transformer2DModel",),
        signs=(r"(txtfusion|text_fusion)\.",),
        bases=(
            Base("krea/Krea-2-Turbo", steps=8, guidance=1, file_name="turbo"),
            Base("krea/Krea-2-Raw", steps=28, guidance=5.5, file_name="raw|base"),
        ),
        file_names={"text_encoder": QWEN3_VL_4B_FILES, "vae": qwen_image.VAE_FILES},
        converters={"Krea2Transformer2DModel": _rename},
        unguided_scale=0,
    )
)
