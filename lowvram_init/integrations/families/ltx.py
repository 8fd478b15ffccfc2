"""LTX-2, LTX-2.3 and LTX-2.5, which make video with sound."""

from collections.abc import Mapping
from typing import Any

from lowvram_init.integrations.families import ltx_files, ltx_omni, towers
from lowvram_init.integrations.families.family import Base, Family, register
from lowvram_init.model.activation_traits import BlockTokens, DecoderTraits, DenoiserTraits, Tensors

_MODULATIONS = {
    "temb": "time_embed",
    "temb_ca_scale_shift": "av_cross_attn_video_scale_shift",
    "temb_ca_gate": "av_cross_attn_video_a2v_gate",
}
_BLOCK = BlockTokens(
    axes=dict.fromkeys(("hidden_states", "video_rotary_emb", "ca_video_rotary_emb", *_MODULATIONS), -2),
    attention="attn1",
    other_attention="video_to_audio_attn",
    pair_masks=("self_attention_mask", "a2v_cross_attention_mask", "v2a_cross_attention_mask"),
    modulations=_MODULATIONS,
)
_UPSAMPLER = "LTX2LatentUpsamplerModel"
_VERSION_2_5 = {r"(^|\.)transformer_blocks\.0\.ff\.net\.2\.bias$": None}
_VERSION_2_3 = {r"(^|\.)keyframes_abs_pos_embedding$": None, r"(^|\.)caption_projection\.": None}
# The two versions' VAEs have the same shapes, so each knows only its own names.
_FILES_2_3 = {
    "text_encoder": ("gemma312bit", "gemma312bitqat*"),
    "connectors": ("ltx23*embeddingsconnectors", "ltx23textprojection"),
    "vae": ("ltx23*videovae",),
    **dict.fromkeys(("audio_vae", "vocoder"), ("ltx23*audiovae",)),
}
_FILES_2_5 = {
    "text_encoder": ("gemma412bwithprojltx25",),
    "vae": ("ltx25videovaeconv",),
    **dict.fromkeys(("audio_vae", "vocoder"), ("ltx25audiovae",)),
}


def _is_guided(pipeline: Any, arguments: Mapping[str, Any]) -> bool:
    """vLLM-Omni's undistilled pipelines have further branches at any scale. In diffusers the sound has a scale too."""
    if hasattr(pipeline, "pipeline_kind"):
        return pipeline.pipeline_kind in ("one_stage", "two_stage")
    return any((arguments.get(name) or 1) > 1 for name in ("guidance_scale", "audio_guidance_scale"))


register(
    Family(
        name="LTX-2",
        pipelines=r"LTX2\w+",
        denoisers=("LTX2VideoTransformer3DModel",),
        signs=(r"\.audio_to_video_attn\.", r"\.audio_scale_shift_table$"),
        optional_components=("prompt_enhancer", "diffusion_decoder"),
        extra_components={ltx_omni.UPSAMPLER: ("ltx2", _UPSAMPLER)},
        bases=(
            Base("diffusers/LTX-2.3-Diffusers", 30, 3, _VERSION_2_3, file_names=_FILES_2_3),
            Base("diffusers/LTX-2.3-Distilled-Diffusers", 8, 1, _VERSION_2_3, "distill", _FILES_2_3),
            Base("Lightricks/LTX-2.5-Diffusers", 8, 1, _VERSION_2_5, file_names=_FILES_2_5),
        ),
        converters={"LTX2VideoTransformer3DModel": ltx_files.convert_transformer},
        readers={
            "LTX2VideoTransformer3DModel": ltx_files.read_transformer,
            "LTX2TextConnectors": ltx_files.read_connectors,
            "AutoencoderKLLTX2Video": ltx_files.read_vae,
            "AutoencoderKLLTX2Audio": ltx_files.read_audio_vae,
            "LTX2Vocoder": ltx_files.read_vocoder,
            "LTX2VocoderWithBWE": ltx_files.read_vocoder,
            _UPSAMPLER: ltx_files.read_upsampler,
            "Gemma3ForConditionalGeneration": ltx_files.read_gemma_3,
            "Gemma4UnifiedForConditionalGeneration": ltx_files.read_gemma_4,
        },
        alterations={"Gemma3ForConditionalGeneration": towers.drop_if_missing},
        config_changes={_UPSAMPLER: ltx_files.upsampler_config},
        omni_builder=ltx_omni.build_pipeline,
        patch_points={
            "diffusers/models/transformers/transformer_ltx2.py": ("dispatch_attention_fn",),
            "vllm_omni/diffusion/data.py": ("model", "model_class_name", "extras"),
            "vllm_omni/diffusion/models/ltx2/ltx2_components.py": (
                "detect_ltx_model_version",
                "ltx2_use_conv_vae",
            ),
            "vllm_omni/diffusion/models/ltx2/ltx2_runtime.py": ("pipeline_kind", "pipeline_recipe", "do_guidance"),
        },
        denoiser=DenoiserTraits(
            held=5,
            attention=Tensors(24),
            feed_forward=Tensors(20, 2),
            encoded_tokens=1024,
            joined_tokens=0,
            modulation=14,
            block_tokens={"LTX2VideoTransformerBlock": _BLOCK},
            stacked_copies=4.5,
            guided_rows=4,
            is_usually_guided=False,
            usual_size=(1280, 704, 121),
        ),
        decoders={"LTX2VideoDecoder3d": DecoderTraits(maps=5.5, holds_all_frames=True)},
        rowwise=True,
        batched_in_omni=True,
        is_guided=_is_guided,
    )
)
