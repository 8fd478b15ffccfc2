"""LTX-2, LTX-2.3 and LTX-2.5, which make video with sound."""

from lowvram_init.integrations.families import ltx_files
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
_PROMPT_MODULATION = r"(^|\.)transformer_blocks\.0\.prompt_scale_shift_table$"
_FEED_FORWARD_BIAS = r"(^|\.)transformer_blocks\.0\.ff\.net\.2\.bias$"
_VERSION_2_3 = {_PROMPT_MODULATION: (2, 4096), _FEED_FORWARD_BIAS: (4096,)}

register(
    Family(
        name="LTX-2",
        pipelines=r"LTX2\w+",
        denoisers=("LTX2VideoTransformer3DModel",),
        signs=(r"\.audio_to_video_attn\.", r"\.audio_scale_shift_table$"),
        bases=(
            Base("diffusers/LTX-2.3-Distilled-Diffusers", 8, guidance=1, shapes=_VERSION_2_3, file_name="distill"),
            Base("diffusers/LTX-2.3-Diffusers", 30, guidance=3, shapes=_VERSION_2_3, file_name="dev"),
            Base("Lightricks/LTX-2.5-Diffusers", 8, guidance=1, shapes={_FEED_FORWARD_BIAS: None}),
            Base("Lightricks/LTX-2", 40, guidance=3, shapes={_PROMPT_MODULATION: None}),
        ),
        converters={"LTX2VideoTransformer3DModel": ltx_files.convert_transformer},
        readers={
            "LTX2VideoTransformer3DModel": ltx_files.read_transformer,
            "LTX2TextConnectors": ltx_files.read_connectors,
            "AutoencoderKLLTX2Video": ltx_files.read_vae,
            "AutoencoderKLLTX2Audio": ltx_files.read_audio_vae,
            "LTX2Vocoder": ltx_files.read_vocoder,
            "LTX2VocoderWithBWE": ltx_files.read_vocoder,
            "Gemma3ForConditionalGeneration": ltx_files.read_gemma_3,
            "Gemma4UnifiedForConditionalGeneration": ltx_files.read_gemma_4,
        },
        patch_points={"diffusers/models/transformers/transformer_ltx2.py": ("dispatch_attention_fn",)},
        denoiser=DenoiserTraits(
            held=5,
            attention=Tensors(24),
            feed_forward=Tensors(20, 2),
            encoded_tokens=1024,
            joined_tokens=0,
            modulation=14,
            block_tokens={"LTX2VideoTransformerBlock": _BLOCK},
            stacked_copies=4,
            guided_rows=4,
            is_usually_guided=False,
            usual_size=(1280, 704, 121),
        ),
        decoders={"LTX2VideoDecoder3d": DecoderTraits(maps=7, holds_all_frames=True)},
        rowwise=True,
        batched_in_omni=True,
    )
)
