"""What a model's code holds while it runs. `benchmarks/check_estimates.py` compares the result with measured peaks.

The counts are for eager code with no fused norms or rotary embeddings, as on the software card. CUDA's fused kernels
and compiled blocks hold less, which the first request's measurement corrects.
"""

import dataclasses
from typing import Any

import torch
from torch import nn

from lowvram_init.integrations import families, latent_geometry
from lowvram_init.model.activation_traits import (
    CAUSAL_DECODER,
    PLAIN_DECODER,
    ActivationTraits,
    DecoderTraits,
    DenoiserTraits,
    EncoderTraits,
    Tensors,
)
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component

_VISION_STATES = 12  # beside each layer's: the pixels in two types, and the features that the language model takes


def activation_traits(component: Component) -> ActivationTraits:
    module = component.module
    if component.role is Role.DIT:
        return ActivationTraits(denoiser=_denoiser(module), geometry=latent_geometry.of_denoiser(module))
    if component.role is Role.ENCODER:
        return ActivationTraits(encoder=_encoder(module))
    if component.role is Role.VAE:
        return ActivationTraits(decoder=_decoder(module), geometry=latent_geometry.of_vae(module))
    return ActivationTraits()


def _denoiser(module: nn.Module) -> DenoiserTraits:
    family, config = families.of_denoiser(type(module).__name__), getattr(module, "config", None)
    from_diffusers = type(module).__module__.startswith("diffusers.")
    traits = (family and family.denoiser) or _unet(module) or DenoiserTraits()
    return dataclasses.replace(
        traits,
        batches_guidance=traits.batches_guidance and (from_diffusers or bool(family and family.batched_in_omni)),
        guided_rows=2 if from_diffusers else traits.guided_rows,  # diffusers runs any further branches apart.
        is_usually_guided=vars(module).get("_lowvram_guided", traits.is_usually_guided),  # Its pipeline may have said.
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
    # Gemma 4's layers differ in their heads, and its config refuses to give one size for all.
    differ = getattr(text, "is_heterogeneous", False)
    layers = text.per_layer_config if differ else [text] * _number(text, "num_hidden_layers")
    patch = (_number(vision, "depth") + _VISION_STATES) * _number(vision, "hidden_size") * size
    return EncoderTraits(
        most_tokens=_number(text, "max_position_embeddings") or None,
        cached_token=2 * sum(map(_key_width, layers)) * size,
        image_token=patch * _number(vision, "spatial_merge_size") ** 2,
    )


def _key_width(layer: object) -> int:
    head = _number(layer, "head_dim") or _number(layer, "hidden_size") // max(1, _number(layer, "num_attention_heads"))
    return _number(layer, "num_key_value_heads") * head


def _number(config: object, name: str) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else 0


def _decoder(vae: nn.Module) -> DecoderTraits:
    decoder, config = getattr(vae, "decoder", None), getattr(vae, "config", None)
    known = {"Decoder": PLAIN_DECODER}
    for family in families.FAMILIES:
        known |= family.decoders
    last = getattr(decoder, "conv_out", None)
    last = getattr(last, "conv", last)  # Causal convolutions often wrap a plain one.
    if not isinstance(last, nn.Conv2d | nn.Conv3d):
        is_stock = type(vae).__module__.startswith("diffusers.")  # H3's subclass for the server goes clip by clip.
        return known.get(type(decoder).__name__, DecoderTraits()) if is_stock else DecoderTraits()
    if getattr(config, "mel_bins", None):  # A spectrogram is tiny beside the pictures.
        return DecoderTraits()
    unknown = DecoderTraits(cached_maps=CAUSAL_DECODER.cached_maps if isinstance(last, nn.Conv3d) else 0)
    upcast = last.weight.dtype == torch.float16 and getattr(config, "force_upcast", False)  # as SDXL's pipeline does
    pixel = last.in_channels * (4 if upcast else last.weight.element_size())
    return dataclasses.replace(
        known.get(type(decoder).__name__, unknown), pixel=pixel // max(1, _number(config, "patch_size")) ** 2
    )
