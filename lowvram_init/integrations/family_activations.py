"""What each family's code holds while it runs. `benchmarks/check_estimates.py` compares the result with measured peaks.

The counts are for eager code with no fused norms or rotary embeddings, as on the software card. CUDA's fused kernels
and compiled blocks hold less, which the first request's measurement corrects.
"""

import dataclasses
from typing import Any

import torch
from torch import nn

from lowvram_init.model.activation_traits import (
    ActivationTraits,
    DecoderTraits,
    DenoiserTraits,
    EncoderTraits,
    Tensors,
)
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component

_USUAL_PROMPT = 256  # tokens, with the pipeline's template, where it does not pad
# The block's normed input, the query, key and value, the normed query and key, and a norm's float32 temporaries.
_ATTENTION = Tensors(11)
_DENOISERS = {
    # The gate is as large as the hidden state, and the rotary embedding works in complex float32. Eager on CUDA, four
    # such modulation tensors are held through the step: the count assumes that its fused norms and rotation save more.
    "QwenImage21Transformer2DModel": DenoiserTraits(
        2.6, Tensors(13), Tensors(6, 4), batches_guidance=False, encoded_tokens=_USUAL_PROMPT,
        joined_tokens=_USUAL_PROMPT,
    ),
    "QwenImageTransformer2DModel": DenoiserTraits(
        1.5, Tensors(12), Tensors(4, 2), batches_guidance=False, encoded_tokens=_USUAL_PROMPT,
        joined_tokens=_USUAL_PROMPT,
    ),
    # The padding is dropped after the encoder. Both halves of the gated layer, the activation and the product coexist.
    "ZImageTransformer2DModel": DenoiserTraits(2.2, _ATTENTION, Tensors(3, 4), joined_tokens=_USUAL_PROMPT),
    # In these two, single-stream blocks hold the feed-forward's tensors through attention, in no layer of their own.
    "FluxTransformer2DModel": DenoiserTraits(1.3, Tensors(11, 1), Tensors(4, 1.6), batches_guidance=False),
    "Flux2Transformer2DModel": DenoiserTraits(
        1.6, Tensors(5, 4), Tensors(4, 2.6), batches_guidance=False, encoder_caches=False
    ),
    "SD3Transformer2DModel": DenoiserTraits(1.5, _ATTENTION, Tensors(4, 2), encoded_tokens=256, joined_tokens=256 + 77),
    "WanTransformer3DModel": DenoiserTraits(1.3, _ATTENTION, Tensors(3, 2), batches_guidance=False, joined_tokens=0),
}  # fmt: skip
_BATCHED_IN_OMNI = ("ZImageTransformer2DModel",)  # vLLM-Omni runs the others' guidance branches one after another
# The last upsampler's output is two maps wide, and so is its convolution's. A workspace holds both again.
_PLAIN_DECODER = DecoderTraits(maps=9.5)
# Each causal convolution remembers its input, and pads a copy of it in time.
_CAUSAL_DECODER = DecoderTraits(maps=8.5, cached_maps=12.5)
_DECODERS = {
    "Decoder": _PLAIN_DECODER,
    "WanDecoder3d": _CAUSAL_DECODER,
    "QwenImageDecoder3d": _CAUSAL_DECODER,
    # On CUDA too: 10 with its fused norm, and 3 for a workspace that holds a convolution's input and output.
    "QwenImage21Decoder3d": DecoderTraits(maps=13),
}
_VISION_STATES = 12  # beside each layer's: the pixels in two types, and the features that the language model takes


def activation_traits(component: Component) -> ActivationTraits:
    if component.role is Role.DIT:
        return ActivationTraits(denoiser=_denoiser(component.module))
    if component.role is Role.ENCODER:
        return ActivationTraits(encoder=_encoder(component.module))
    if component.role is Role.VAE:
        return ActivationTraits(decoder=_decoder(component.module))
    return ActivationTraits()


def _denoiser(module: nn.Module) -> DenoiserTraits:
    name, config = type(module).__name__, getattr(module, "config", None)
    from_diffusers = type(module).__module__.startswith("diffusers.")
    traits = _DENOISERS.get(name) or _unet(module) or DenoiserTraits()
    return dataclasses.replace(
        traits,
        batches_guidance=traits.batches_guidance and (from_diffusers or name in _BATCHED_IN_OMNI),
        caches_prefix=any(getattr(owner, "causal_condition", False) for owner in (config, module)),
        cache_outlives_steps=from_diffusers,
    )


def _unet(module: nn.Module) -> DenoiserTraits | None:
    """Its hidden state is the first level's feature map, and what it holds are the skip connections."""
    first, levels = getattr(module, "conv_in", None), getattr(module, "down_blocks", None)
    if not isinstance(first, nn.Conv2d) or not levels:
        return None
    scale = 2 if getattr(levels[0], "attentions", None) else 1  # for four times the tokens at half the width
    return DenoiserTraits(
        held=6.3,
        attention=Tensors(10),  # a convolution on three joined maps, with their activation and its workspace
        feed_forward=Tensors(1.5 * scale, 2 * scale),
        width=4 * first.out_channels * first.weight.element_size(),  # a token is 2x2 of the latent's pixels
        encoded_tokens=77,
        joined_tokens=0,
    )


def _encoder(module: nn.Module) -> EncoderTraits:
    config: Any = getattr(module, "config", None)
    kind = str(getattr(config, "model_type", ""))
    size = next((tensor.element_size() for tensor in module.parameters() if tensor.is_floating_point()), 2)
    if kind.endswith("t5"):
        pair = _number(config, "num_heads") * size
        # vLLM-Omni's T5 takes its softmax in float32. transformers' only adds the mask to the bias.
        scores = 3 if type(module).__module__.startswith("transformers.") else 6
        return EncoderTraits(keeps_layers=False, bias_pair=0 if kind == "umt5" else pair, score_pair=scores * pair)
    text, vision = getattr(config, "text_config", config), getattr(config, "vision_config", None)
    head = _number(text, "head_dim") or _number(text, "hidden_size") // max(1, _number(text, "num_attention_heads"))
    patch = (_number(vision, "depth") + _VISION_STATES) * _number(vision, "hidden_size") * size
    return EncoderTraits(
        most_tokens=_number(text, "max_position_embeddings") or None,
        cached_token=2 * _number(text, "num_key_value_heads") * head * _number(text, "num_hidden_layers") * size,
        image_token=patch * _number(vision, "spatial_merge_size") ** 2,
    )


def _number(config: object, name: str) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else 0


def _decoder(vae: nn.Module) -> DecoderTraits:
    decoder, config = getattr(vae, "decoder", None), getattr(vae, "config", None)
    last = getattr(decoder, "conv_out", None)
    if not isinstance(last, nn.Conv2d | nn.Conv3d):
        return DecoderTraits()
    unknown = DecoderTraits(cached_maps=_CAUSAL_DECODER.cached_maps if isinstance(last, nn.Conv3d) else 0)
    upcast = last.weight.dtype == torch.float16 and getattr(config, "force_upcast", False)  # as SDXL's pipeline does
    pixel = last.in_channels * (4 if upcast else last.weight.element_size())
    return dataclasses.replace(
        _DECODERS.get(type(decoder).__name__, unknown), pixel=pixel // max(1, _number(config, "patch_size")) ** 2
    )
