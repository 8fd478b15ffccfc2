"""Stand-ins for LTX-2.3 and LTX-2.5: a pipeline's folder, and the files of ComfyUI's templates."""

import shutil

import diffusers

from templates import writing
from templates.writing import (
    TEXT,
    VL_NAMES,
    lora,
    prefixed,
    quantized,
    qwen_tokenizer,
    renamed,
    save,
    write_pipeline,
)

FINGERPRINTS = writing.FINGERPRINTS | {
    "ltx-2.5_bf16": "7960c5dc4626650824e36f65a8e992e9",
    "ltx_upsampler": "aed408774d694a2452f69936c32febb5",
}
_ENDINGS = ("bf16", "comfy-int8-convrot")
_TINY = {
    "transformer": {"num_attention_heads": 2, "attention_head_dim": 128, "cross_attention_dim": 256, "num_layers": 2,
                    "audio_num_attention_heads": 2, "audio_cross_attention_dim": 128, "caption_channels": 256},
    "connectors": {"caption_channels": 256, "text_proj_in_factor": 3, "video_hidden_dim": 256, "audio_hidden_dim": 128,
                   "video_connector_num_attention_heads": 2, "audio_connector_num_attention_heads": 2,
                   "video_connector_num_layers": 1, "audio_connector_num_layers": 1},
    "vae": {"block_out_channels": [16, 32, 64, 64], "decoder_block_out_channels": [16, 32, 32, 64],
            "layers_per_block": [1] * 5, "decoder_layers_per_block": [1] * 5},
    "audio_vae": {"ch_mult": [1, 1, 1], "num_res_blocks": 1},  # Its 128 channels also size the latent statistics.
    "vocoder": {"hidden_channels": 64, "bwe_hidden_channels": 32, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]],
                "bwe_resnet_kernel_sizes": [3], "bwe_resnet_dilations": [[1]]},
    "latent_upsampler": {"mid_channels": 32, "num_blocks_per_stage": 1},
}  # fmt: skip
TINY = {
    "ltx-2.3": _TINY | {"text_encoder": {"text_config": TEXT, "mm_tokens_per_image": 4, "vision_config": {
        "hidden_size": 32, "image_size": 28, "intermediate_size": 64, "num_attention_heads": 2,
        "num_hidden_layers": 1}}},
    "ltx-2.5": _TINY | {"text_encoder": {
        "text_config": TEXT | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 256},
        "vision_config": {"mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32, "patch_size": 2}}},
}  # fmt: skip
DIT_NAMES = {
    "proj_in": "patchify_proj", r"^(audio_)?time_embed\.": r"\1adaln_single.",
    r"prompt_adaln\.": "prompt_adaln_single.",
    r"^av_cross_attn_(video|audio)_scale_shift\.": r"av_ca_\1_scale_shift_adaln_single.",
    r"^av_cross_attn_\w+_(a2v|v2a)_gate\.": r"av_ca_\1_gate_adaln_single.",
    "(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1", r"norm_([qk])\.": r"\1_norm.",
}  # fmt: skip
CONNECTOR_NAMES = {
    r"^(\w+)_connector\.": r"model.diffusion_model.\1_embeddings_connector.", r"norm_([qk])\.": r"\1_norm.",
    "transformer_blocks": "transformer_1d_blocks",
    r"^(\w+)_text_proj_in": r"text_embedding_projection.\1_aggregate_embed",
}  # fmt: skip
STATISTICS = {r"^latents_(mean|std)$": r"per_channel_statistics.\1-of-means"}
VAE_NAMES = {
    r"down_blocks\.(\d)\.(downsamplers\.0\.)?": lambda m: f"down_blocks.{2 * int(m[1]) + bool(m[2])}.",
    r"up_blocks\.(\d)\.(upsamplers\.0\.)?": lambda m: f"up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}.",
    r"^encoder\.mid_block": "encoder.down_blocks.8", r"^decoder\.mid_block": "decoder.up_blocks.0",
    "resnets": "res_blocks", **STATISTICS,
}  # fmt: skip
VOCODER_NAMES = {"upsamplers": "ups", "resnets": "resblocks", "conv_in": "conv_pre", "conv_out": "conv_post",
                 "act_out": "act_post", r"\.downsample\.": ".downsample.lowpass."}  # fmt: skip
GEMMA_NAMES = {
    r"^model\.embed_vision\.multimodal_embedder\.": "multi_modal_projector.",
    r"^model\.embed_audio\.": "audio_projector.",
    r"^model\.(embed_vision|vision_tower)\.": "vision_model.", r"^model\.multi_modal": "multi_modal", **VL_NAMES,
}  # fmt: skip


# The names of the published files, below ComfyUI's `models`. The first of each pair is unquantized.
FILES = {
    "ltx-2.3": {
        "dit": ("checkpoints/ltx-2.3-22b-dev", "checkpoints/ltx-2.3-22b-dev-fp8"),
        "encoder": ("text_encoders/gemma_3_12B_it", "text_encoders/gemma_3_12B_it_fp4_mixed"),
        "upsampler": ("latent_upscale_models/ltx-2.3-spatial-upscaler-x2-1.1",),
        "lora": ("loras/ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16",),
    },
    "ltx-2.5": {
        "dit": tuple(f"diffusion_models/ltx-2.5-22b-distilled-transformer-{end}" for end in _ENDINGS),
        "encoder": tuple(f"text_encoders/gemma4-12b-with-proj-ltx-2.5-{end}" for end in _ENDINGS),
        "upsampler": ("latent_upscale_models/ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0",),
        "vae": ("vae/ltx-2.5-video-vae-conv-bf16",),
        "audio": ("vae/ltx-2.5-audio-vae-bf16",),
    },
}


def file(out, family, kind, is_quantized=False):
    return out / "ComfyUI/models" / f"{FILES[family][kind][-is_quantized]}.safetensors"


def write(out, family="ltx-2.3", full=False):
    """Gives the folder of a distilled base. At the full size, only the templates' own files are written."""

    def put(kind, tensors, in_template=None, fingerprint=None):
        if full and fingerprint:
            assert writing.fingerprint(tensors) == FINGERPRINTS[fingerprint], fingerprint
        if not (full and in_template):
            save(file(out, family, kind), tensors)
        if in_template:
            save(file(out, family, kind, is_quantized=True), in_template)

    others = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "tokenizer": qwen_tokenizer()}
    others["tokenizer"].model_max_length = 1024 if full else 128
    folder = out / family
    states = write_pipeline(folder, family, None if full else TINY[family], "LTX2Pipeline", others)
    own = renamed(states["transformer"], DIT_NAMES)
    dit = prefixed("model.diffusion_model.", own) | renamed(states["connectors"], CONNECTOR_NAMES)
    video = renamed(states["vae"], VAE_NAMES)
    audio = prefixed("audio_vae.", renamed(states["audio_vae"], STATISTICS))
    audio |= prefixed("vocoder.", renamed(states["vocoder"], VOCODER_NAMES))
    gemma = renamed(states["text_encoder"], GEMMA_NAMES)
    put("upsampler", states["latent_upsampler"], fingerprint="ltx_upsampler")
    if family == "ltx-2.5":
        gemma |= {name: dit.pop(name) for name in list(dit) if name.startswith("text_embedding_projection")}
        put("dit", dit, quantized(dit, r"_blocks\.(?!.*to_gate_logits)", "convrot"), "ltx-2.5_bf16")
        put("encoder", gemma, quantized(gemma, r"^model\.layers", "convrot"))
        put("audio", audio, fingerprint="ltx-2.5_audio_vae")
        put("vae", video, fingerprint="ltx-2.5_conv_vae")
        return folder
    shutil.rmtree(folder / "latent_upsampler")  # The published bases of LTX-2.3 have none.
    whole = dit | prefixed("vae.", video) | audio
    kept = "0|1|46|47" if full else "0"  # Which blocks stay in bf16 is inferred from the file's size.
    put("dit", whole, quantized(whole, rf"\.transformer_blocks\.(?!({kept})\.)", "fp8"), "ltx-2.3_bf16")
    # The template's ranks vary by layer, with a mean of 111. The software card skips matmuls only from a rank of 256.
    main = r"blocks\.\d+\.(attn1\.to_(q|k|v|out)|attn2\.to_(q|out)|ff\.|audio_to_video_attn\.to_out)"
    ranks = (59, 256) if full else (4, 8)
    put("lora", lora(own, "", ranks[0], alpha=False) | lora(own, main, ranks[1], alpha=False))
    put("encoder", gemma, quantized(gemma, r"^model\.layers", "nvfp4"))  # The published file mixes formats.
    return folder
