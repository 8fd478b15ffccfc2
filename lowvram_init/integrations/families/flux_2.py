"""FLUX.2-dev and FLUX.2-klein."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lowvram_init.integrations.families import towers
from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import DenoiserTraits, Tensors

if TYPE_CHECKING:
    from lowvram_init.checkpoint.sources import Checkpoint

_TEXT_IN = r"(^|\.)(txt_in|context_embedder)\.weight$"
_KLEIN_4B, _KLEIN_9B, _DEV = {_TEXT_IN: (3072, 7680)}, {_TEXT_IN: (4096, 12288)}, {_TEXT_IN: (6144, 15360)}
_DECODER_LEVEL = re.compile(r"(^|\.)decoder\.(up|up_blocks)\.(\d+)\.(block|resnets)\.0\.conv1\.weight$")
_MISTRAL_NAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.", ""),
)


def _read_vae(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Black Forest Labs keeps the two outermost convolutions inside the encoder and the decoder."""
    return {re.sub(r"(en|de)coder\.(?=(post_)?quant_conv\.)", "", name): t for name, t in checkpoint.items()}


def _decoder_widths(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    """The small decoder reads the same latents with fewer channels."""
    usual = list(config.get("decoder_block_out_channels") or config.get("block_out_channels") or ())
    widths = {}
    for name, tensor in checkpoint.items():
        if found := _DECODER_LEVEL.search(name):
            level = int(found[3])
            widths[level if found[2] == "up" else len(usual) - 1 - level] = tensor.shape[0]
    own = [widths.get(level, 0) for level in range(len(usual))]
    can_build = all(width and width % config.get("norm_num_groups", 32) == 0 for width in own)
    return {"decoder_block_out_channels": own} if can_build and own != usual else {}


def _alter_omni_mistral(model: Any, checkpoint: Checkpoint) -> None:
    """It has no vision tower. A plain embedding is looked up on the host, where vLLM's would take 1.25 GiB of card."""
    from torch import nn

    for name in [name for name in checkpoint if name.startswith(towers.PARTS)]:
        del checkpoint[name]
    text = model.language_model.model
    sharded = text.embed_tokens
    if sharded.tp_size == 1:
        text.embed_tokens = nn.Embedding(model.vocab_size, model.hidden_size, dtype=sharded.weight.dtype)
        del sharded.weight  # It would keep its layer alive, as a part of the model that needs memory.


VAE_FILES = ("flux2vae", "fullencodersmalldecoder")
VAE_READERS = {"AutoencoderKLFlux2": _read_vae}
VAE_CHANGES = {"AutoencoderKLFlux2": _decoder_widths}

register(
    Family(
        name="FLUX.2",
        pipelines=r"Flux2\w+",
        denoisers=("Flux2Transformer2DModel",),
        signs=(r"double_stream_modulation_img\.",),
        bases=(
            Base("black-forest-labs/FLUX.2-klein-4B", 4, 1, _KLEIN_4B, file_name=r"klein.?4b"),
            Base("black-forest-labs/FLUX.2-klein-base-4B", 50, 4, _KLEIN_4B, file_name="base"),
            Base("black-forest-labs/FLUX.2-klein-9B", 4, 1, _KLEIN_9B, file_name=r"klein.?9b(?!.?kv)"),
            Base("black-forest-labs/FLUX.2-klein-base-9B", 50, 4, _KLEIN_9B, file_name="base"),
            Base("black-forest-labs/FLUX.2-klein-9b-kv", 4, 1, _KLEIN_9B, file_name=r"9b.?kv"),
            Base("black-forest-labs/FLUX.2-dev", 20, 4, _DEV),
        ),
        file_names={
            "text_encoder": ("qwen34b", "qwen38b", "mistral3smallflux2", "mistralsmall3224binstruct2506"),
            "vae": VAE_FILES,
        },
        laid_out_as={"AutoencoderKLFlux2": "AutoencoderKL"},
        readers=VAE_READERS,
        alterations={
            "MistralEncoderModel": _alter_omni_mistral,
            "Mistral3ForConditionalGeneration": towers.drop_if_missing,
        },
        config_changes=VAE_CHANGES,
        hidden_states={"Mistral3ForConditionalGeneration": 30, "MistralEncoderModel": 30, "Qwen3ForCausalLM": 27},
        published_names={"Mistral3ForConditionalGeneration": _MISTRAL_NAMES},
        patch_points={"vllm_omni/diffusion/models/mistral_encoder/mistral_encoder.py": ("embed_tokens",)},
        # Single-stream blocks hold the feed-forward's tensors through attention, in no layer of their own.
        denoiser=DenoiserTraits(1.6, Tensors(5, 4), Tensors(4, 2.6), batches_guidance=False, encoder_caches=False),
        rowwise=True,
    )
)
