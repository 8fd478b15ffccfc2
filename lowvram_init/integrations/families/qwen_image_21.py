"""Qwen-Image-2.1."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lowvram_init.integrations.families.family import USUAL_PROMPT, Base, Family, register
from lowvram_init.model.activation_traits import DecoderTraits, DenoiserTraits, Tensors

if TYPE_CHECKING:
    from torch import Tensor


def _split_gate_up(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    """The diffusers that vLLM-Omni pins lacks the model, and so its converter."""
    converted = {}
    for name, tensor in checkpoint.items():
        if name.endswith("img_mlp.gate_up.weight"):
            gate, up = tensor.chunk(2)
            converted[name.replace("gate_up", "gate_layer")] = gate
            converted[name.replace("gate_up", "proj")] = up
        else:
            converted[name] = tensor
    return converted


register(
    Family(
        name="Qwen-Image-2.1",
        pipelines=r"QwenImage21\w+",
        denoisers=("QwenImage21Transformer2DModel",),
        signs=(r"txt_in\.text_norm\.weight$",),
        bases=(
            Base("Qwen/Qwen-Image-2.1", steps=25, guidance=1, file_name=r"^qwen.?image.?2.?1(?!.*turbo)"),
            Base("Qwen/Qwen-Image-2.1-Turbo", steps=8, guidance=1, file_name="turbo"),
        ),
        file_names={"text_encoder": ("qwen3vl8b", "qwen3vl8binstruct"), "vae": ("qwenimage21vae",)},
        converters={"QwenImage21Transformer2DModel": _split_gate_up},
        laid_out_as={"AutoencoderKLQwenImage21": "AutoencoderKLWan"},
        # The gate is as large as the hidden state, and the rotary embedding works in complex float32. Eager on CUDA,
        # four such modulation tensors are held through the step: the count assumes that its fused norms save more.
        denoiser=DenoiserTraits(
            held=2.6,
            attention=Tensors(13),
            feed_forward=Tensors(6, 4),
            batches_guidance=False,
            encoded_tokens=USUAL_PROMPT,
            joined_tokens=USUAL_PROMPT,
        ),
        # On CUDA too: 10 with its fused norm, and 3 for a workspace that holds a convolution's input and output.
        decoders={"QwenImage21Decoder3d": DecoderTraits(maps=13)},
        guidance_argument="true_cfg_scale",
    )
)
