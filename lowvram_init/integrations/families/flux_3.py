"""FLUX.3-klein, which diffusers has from 0.43, as a modular pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lowvram_init.integrations.families import flux_2, krea_2
from lowvram_init.integrations.families.family import Base, Family, register

if TYPE_CHECKING:
    from lowvram_init.checkpoint.sources import Checkpoint

_SECOND_TIME = r"(ref_time_in\.in_layer|target_timestep_embedder\.linear_1)\.weight$"


def _without_training_heads(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    return {name: tensor for name, tensor in checkpoint.items() if "repa_projectors." not in name}


register(
    Family(
        name="FLUX.3",
        pipelines=r"Flux3\w+",
        denoisers=("Flux3Transformer2DModel",),
        signs=(r"early_stream_modulations\.image\.",),
        bases=(
            Base("black-forest-labs/flux-3-image-klein-base", steps=50, guidance=3.5, shapes={_SECOND_TIME: None}),
            Base("black-forest-labs/flux-3-image-klein", steps=16, guidance=1, shapes={_SECOND_TIME: (3072, 256)}),
        ),
        file_names={
            "text_encoder": krea_2.QWEN3_VL_4B_FILES,
            "prompt_upsampler": ("*flux3promptupsampler",),
            "vae": flux_2.VAE_FILES,
        },
        readers={"Flux3Transformer2DModel": _without_training_heads, **flux_2.VAE_READERS},
        config_changes=flux_2.VAE_CHANGES,
        hidden_states={"Qwen3VLForConditionalGeneration": 32},
    )
)
