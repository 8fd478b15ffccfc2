"""MiniMax H3. The modules beside this record import torch, so each is imported when its function is first called."""

import importlib
from collections.abc import Callable
from typing import Any

from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import BlockTokens, DecoderTraits, DenoiserTraits, Tensors

_DIFFUSERS_DIT, _OMNI_DIT = "MiniMaxH3Transformer3DModel", "MiniMaxH3DiTModel"
_VIDEO_VAE, _AUDIO_VAE = "AutoencoderKLMiniMaxH3", "AutoencoderKLMiniMaxH3Audio"
_OMNI = "vllm_omni/diffusion/models/minimax_h3"
_BLOCKS = {
    "MiniMaxH3TransformerBlock": BlockTokens(
        axes={"hidden_states": 1, "adaln_indices": 0, "rotary_emb": 0}, attention="attn", pair_masks=("attention_mask",)
    ),
    "MiniMaxH3DiTBlock": BlockTokens(axes={"x": 0, "combined_indices": 0, "rope_table": 0}, attention="attn"),
}


def _on_use(module: str, function: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*args, **kwargs)

    return call


register(
    Family(
        name="MiniMax H3",
        pipelines=r"(MiniMaxH3(Modular)?|TaoMateH3)Pipeline",
        denoisers=(_DIFFUSERS_DIT, _OMNI_DIT),
        optional_components=("transformer_ref",),
        signs=(r"token_refiner\.", r"(^|\.)audio_(patch_proj|proj_in)\.", r"\.adaln_proj\.linear\."),
        bases=(Base("MiniMaxAI/MiniMax-H3", steps=20, guidance=1),),
        file_names={
            "text_encoder": ("qwen3vl32bminimaxh3", "qwen3vl32bminimaxh3awq", "qwen3vl32b", "qwen3vl32binstruct"),
            "vae": ("minimaxh3videovae",),
            "audio_vae": ("minimaxh3audiovae",),
        },
        converters=dict.fromkeys((_DIFFUSERS_DIT, _OMNI_DIT), _on_use("dit_files", "to_diffusers")),
        readers={
            **dict.fromkeys((_DIFFUSERS_DIT, _OMNI_DIT), _on_use("dit_files", "read_dit")),
            _VIDEO_VAE: _on_use("vae_files", "read_video_vae"),
        },
        alterations={
            _DIFFUSERS_DIT: _on_use("pruned", "alter_diffusers_dit"),
            _OMNI_DIT: _on_use("pruned", "alter_omni_dit"),
            _VIDEO_VAE: _on_use("vae_files", "take_statistics"),
            _AUDIO_VAE: _on_use("vae_files", "alter_audio_vae"),
            "MiniMaxH3Qwen3VLEncoder": _on_use("omni_encoder", "alter_encoder"),
        },
        hidden_states={"Qwen3VLForConditionalGeneration": 50},
        omni_builder=_on_use("omni_pipeline", "build_pipeline"),
        diffusers_layout=_on_use("release", "for_diffusers"),
        lora_reader=_on_use("dit_files", "read_lora"),
        patch_points={
            f"{_OMNI}/pipeline_minimax_h3.py": (
                "is_minimax_h3_modular", "_minimax_h3_partition_for_task", "_resolve_minimax_h3_model_root",
                "MiniMaxH3VideoVAE", "MiniMaxH3AudioVAE", "_encode_text_hidden", "_dit_modules", "_fasth3", "_vdn",
                "weights_sources", "video_vae", "encoder_component", "decoder_component", "_prepare_request_inputs",
                "extra_args",
            ),
            f"{_OMNI}/minimax_h3_transformer.py": (
                "_diffusers_weights", "MiniMaxH3RuntimeAdalnCache", "time_embedder", "adaln_proj",
            ),
            f"{_OMNI}/encoder.py": ("embed_tokens", "_map_weight_name"),
            "vllm_omni/diffusion/registry.py": ("use_tiling",),
            "diffusers/models/transformers/transformer_minimax_h3.py": (
                "time_proj", "time_embedder", "adaln_proj", "norm_out", "dispatch_attention_fn",
            ),
            "diffusers/models/autoencoders/autoencoder_kl_minimax_h3.py": ("_blend",),
            "diffusers/modular_pipelines/minimax_h3/encoders.py": ("encode_vae_condition",),
        },
        denoiser=DenoiserTraits(
            held=2.2,
            attention=Tensors(14),
            feed_forward=Tensors(4, 3),
            batches_guidance=False,
            encoder_caches=False,
            joined_tokens=1024,  # The prompt, and the 414 tokens of five seconds of sound.
            gathered=4 * 7168 / 5376,
            block_tokens=_BLOCKS,
            usual_size=(864, 480, 124),
        ),
        # Its tiles are small. What counts is a third copy of the video in float32, which diffusers' pipeline makes.
        decoders={"MiniMaxH3VideoViTDecoder3d": DecoderTraits(pixel=12, maps=1, holds_all_frames=True)},
    )
)  # fmt: skip
