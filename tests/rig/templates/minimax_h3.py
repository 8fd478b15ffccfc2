"""Stand-ins for MiniMax H3: diffusers' folder, the release's FL2VA folder, and the files of ComfyUI's template."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import diffusers
import torch
import torch.nn.functional as F
import transformers

from templates import writing
from templates.writing import fused_qkv, gate_first, publish, quantized, renamed

FAMILY = "minimax-h3"
TINY = {
    "transformer": {"num_attention_heads": 4, "hidden_size": 256, "num_layers": 3, "num_refiner_layers": 1,
                    "ffn_dim": 256, "time_embed_hidden_dim": 256, "time_embed_dim": 256},
    # vLLM-Omni insists on this width, and diffusers on more than 50 layers.
    "text_encoder": writing.VL_IDS | {
        "text_config": writing.TEXT | {"hidden_size": 5120, "num_hidden_layers": 51, "head_dim": 16,
                                       "num_attention_heads": 1, "intermediate_size": 16, "bos_token_id": 0,
                                       "eos_token_id": 0, "rope_scaling": {"mrope_section": [4, 2, 2]}},
        "vision_config": writing.VL_VISION,
    },
    "vae": {"block_out_channels": [8] * 6, "layers_per_block": 1, "norm_num_groups": 4, "decoder_num_layers": 2,
            "decoder_num_attention_heads": 4},
    "audio_vae": {"encoder_dim": 2, "latent_dim": 64, "num_attention_heads": 2, "decoder_dim": 128,
                  "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]},
}  # fmt: skip
DIT_NAMES = {
    "^transformer_blocks": "blocks", "refiner_blocks": "blocks", r"linear_1\.": "proj_in.", r"linear_2\.": "proj_out.",
    "^proj_in": "video_patch_proj", "^audio_proj_in": "audio_patch_proj", "^context_embedder": "condition_proj",
    r"^norm_out\.norm": "final_layer.norm", r"^norm_out\.linear": "final_layer.adaln_proj.linear",
    "^proj_out": "final_layer.video_out", "^audio_proj_out": "final_layer.audio_out", r"norm_([qk])\.": r"\1_norm.",
    r"to_out\.0": "out_proj", r"ff\.net\.0\.proj": "mlp.fc1", r"ff\.net\.2": "mlp.fc2",
}  # fmt: skip
VAE_NAMES = {
    "down_blocks": "down", "resnets": "block", r"downsamplers\.0": "downsample", "conv_shortcut": "nin_shortcut",
    r"decoder\.proj_in": "decoder.x_embedder", r"to_out\.0": "to_out", r"ff\.net\.0\.proj": "ff.w1",
    r"ff\.net\.2": "ff.w2",
}  # fmt: skip
LINEARS = r"blocks\.\d+\.(attn|mlp)\."


class Files(NamedTuple):
    """Each mapping is a value for the `components` option."""

    base: Path
    release: Path
    files: dict[str, Path]  # With the base's own values.
    quantized: dict[str, Path]  # The template's four.
    lora: Path
    states: dict[str, dict[str, torch.Tensor]]


def write(out, full=False):
    """Into `out`: the folders `MiniMax-H3`, `release/FL2VA` and `ComfyUI/models`."""
    base, release = out / "MiniMax-H3", out / "release/FL2VA"
    kinds = ("diffusion_models", "text_encoders", "vae", "loras")
    dits, encoders, vaes, loras = (out / "ComfyUI/models" / kind for kind in kinds)
    states = write_folder(base, full)
    write_release(release, base, states)
    dit, encoder = original_dit(states["transformer"]), shortened(states["text_encoder"])
    small = quantized(pruned(dit), "^" + LINEARS, "convrot")
    assert not full or writing.fingerprint(small) == writing.FINGERPRINTS["h3_pruned_int8_convrot"]
    vae = original_vae(states["vae"]) | statistics(base / "vae/config.json")
    audio = publish(vaes, "minimax_h3_audio_vae_fp32", folded(states["audio_vae"], base))
    files = {"audio_vae": audio}
    if not full:  # Beside the template's files, these larger ones would be found first.
        files["transformer"] = publish(dits, "minimax_h3_fl2va_bf16", dit)
        files["text_encoder"] = publish(encoders, "qwen3vl_32b_minimax_h3_bf16", encoder)
        files["vae"] = publish(vaes, "minimax_h3_video_vae_bf16", vae)
    template = {
        "transformer": publish(dits, "minimax_h3_fl2va_pruned_int8_convrot", small),
        "text_encoder": publish(encoders, "qwen3vl_32b_minimax_h3_nvfp4_awq", with_awq(encoder)),
        "vae": publish(vaes, "minimax_h3_video_vae_int8_convrot", vae_in_int8(vae)),
        "audio_vae": audio,
    }
    turbo = writing.lora(dit, LINEARS, 128 if full else 4)
    lora = publish(loras, "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16", turbo)
    return Files(base, release, files, template, lora, states)


def write_folder(folder, full):
    tokenizer = writing.qwen_tokenizer()
    size = (
        {"shortest_edge": 256**2, "longest_edge": 4096**2} if full else {"shortest_edge": 64**2, "longest_edge": 128**2}
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size=size)
    others = {
        "tokenizer": tokenizer,
        "processor": transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor()),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
    }
    states = writing.write_pipeline(folder, FAMILY, None if full else TINY, "MiniMaxH3ModularPipeline", others)
    index = read(folder / "model_index.json") | {"_blocks_class_name": "MiniMaxH3Blocks"}
    for name, entry in index.items():
        if isinstance(entry, list):
            where = {"pretrained_model_name_or_path": str(folder.resolve()), "subfolder": name, "type_hint": entry}
            index[name] = [*entry, where]
    for name in ("model_index.json", "modular_model_index.json"):
        (folder / name).write_text(json.dumps(index, indent=1))
    for name, channels in (("vae", 24), ("audio_vae", 32)):
        steps = torch.arange(channels) / 100
        update(folder / name / "config.json", latents_mean=(steps - 0.1).tolist(), latents_std=(steps + 0.9).tolist())
    update(folder / "text_encoder/config.json", **writing.VL_IDS)  # They are the stand-in tokenizer's.
    return states


def read(path):
    return json.loads(path.read_text())


def update(path, **settings):
    path.write_text(json.dumps(read(path) | settings, indent=1))


def original_dit(state, head=None):
    """With `head`, in the release's row order. Without, in ComfyUI's."""
    tensors = renamed(gate_first(fused_qkv(state, "qkv_proj", head)), DIT_NAMES)
    wide = r"_patch_proj|time_embedder|final_layer\.(video|audio)_out"
    tensors = {name: tensor.float() if re.search(wide, name) else tensor for name, tensor in tensors.items()}
    return tensors | {"rope.inv_freq": 1 / 1e4 ** (torch.arange(16) / 16)}


def pruned(dit, grid=1025, rank=8):
    """Fits SiLU(time embedding) over t in [0, 1] by a mean and `rank` directions, and folds both into each AdaLN."""
    tensors = {name: tensor for name, tensor in dit.items() if not name.startswith("time_embedder")}
    first, second = ([dit[f"time_embedder.proj_{end}.{leaf}"] for leaf in ("weight", "bias")] for end in ("in", "out"))
    if first[0].is_meta:
        mean, basis = second[1], second[0].new_empty(rank, len(second[1]))
        tensors["adaln_t_table"] = mean.new_empty(grid, rank)
    else:
        angles = torch.linspace(0, 1, grid)[:, None] * 1e4 ** -(torch.arange(128) / 128)
        curve = F.silu(F.linear(F.silu(F.linear(torch.cat([angles.cos(), angles.sin()], 1), *first)), *second))
        mean = curve.mean(0)
        basis = torch.linalg.svd(curve - mean, full_matrices=False).Vh[:rank]
        tensors["adaln_t_table"] = (curve - mean) @ basis.T
    for name in [name for name in dit if name.endswith("adaln_proj.linear.weight")]:
        weight, bias = dit[name].float(), name.replace("weight", "bias")
        tensors |= {name: (weight @ basis.T).half(), bias: (dit[bias] + weight @ mean).half()}
    return tensors


def shortened(state):
    encoder = renamed(state, writing.VL_NAMES)
    return {n: t for n, t in encoder.items() if not re.match(r"lm_head|model\.norm|model\.layers\.[56]\d\.", n)}


def with_awq(encoder):
    scales = {}
    for name in [name for name in encoder if name.endswith(("o_proj.weight", "down_proj.weight"))]:
        scale = (torch.rand(encoder[name].shape[1], device=encoder[name].device) * 2 + 0.5).bfloat16()
        scales |= {name: encoder[name] / scale, name.replace("weight", "pre_quant_scale"): scale}
    return quantized(quantized(encoder | scales, r"^model\.layers", "nvfp4"), "embed_tokens", "int8")


def original_vae(state):
    vae = renamed(gate_first(fused_qkv(state, "to_qkv", head=64)), VAE_NAMES)
    return vae | {"decoder.mask_token": torch.zeros_like(vae["decoder.register_tokens"][:, :1])}


def statistics(config):
    return {name: torch.tensor(read(config)[name]) for name in ("latents_mean", "latents_std")}


def vae_in_int8(vae):
    is_wide = re.compile(r"latents_|decoder(?!.*\.weight)").match
    narrowed = {name: tensor.float() if is_wide(name) else tensor.half() for name, tensor in vae.items()}
    return quantized(narrowed, "transformer_blocks", "convrot")


def folded(state, folder):
    """The audio VAE, with each weight norm folded into its weight."""
    audio = {name: tensor.float() for name, tensor in state.items()}
    for name in [name for name in audio if name.endswith("weight_g")]:
        length, direction = audio.pop(name), audio.pop(name[:-1] + "v")
        audio[name[:-2]] = direction if direction.is_meta else torch._weight_norm(direction, length, 0)
    return audio | statistics(folder / "audio_vae/config.json")


def write_release(native, folder, states):
    """Its VAEs' configs have the keys that vLLM-Omni and LightX2V read. The code that they name is not there."""
    dit = publish(native / "transformer", "h3_native", original_dit(states["transformer"], head=128))
    dit.rename(dit.with_name("model.safetensors"))
    config = read(folder / "transformer/config.json")
    widths = {"adaln_out_features": 18 * config["hidden_size"], "final_adaln_out_features": 2 * config["hidden_size"]}
    (native / "transformer/config.json").write_text(json.dumps(config | widths | {"_class_name": "MiniMaxH3DiTModel"}))
    for name in ("tokenizer", "processor", "text_encoder"):
        shutil.rmtree(native / name, ignore_errors=True)
        shutil.copytree(folder / name, native / name, ignore=shutil.ignore_patterns("*.safetensors"))
    (native / "text_encoder/model.safetensors").hardlink_to(folder / "text_encoder/model.safetensors")
    write_release_vaes(native, folder, states)
    (native / "model_index.json").write_text(json.dumps({
        "_class_name": "MiniMaxH3Pipeline", "_diffusers_version": "0.32.2", "scheduler": None,
        "_minimax_h3": {"partition": "fl2va", "tasks": ["t2va", "fl2va"]},
        "transformer": ["diffusers", "MiniMaxH3DiTModel"],
        "text_encoder": ["transformers", "MiniMaxH3Qwen3VLHFEncoder"],
        "video_vae": ["diffusers", "MiniMaxH3VideoVAE"], "audio_vae": ["diffusers", "MiniMaxH3AudioVAE"],
        "tokenizer": ["transformers", "Qwen2TokenizerFast"], "processor": ["transformers", "Qwen3VLProcessor"],
    }))  # fmt: skip


def write_release_vaes(native, folder, states):
    video, audio = read(folder / "vae/config.json"), read(folder / "audio_vae/config.json")
    writing.save(native / "video_vae/source/model.safetensors", original_vae(states["vae"]))
    writing.save(native / "audio_vae/model.safetensors", states["audio_vae"])
    width = video["block_out_channels"][0]
    shared = ("latent_channels", "latents_mean", "latents_std")
    files = {
        "video_vae/config.json": {name: video[name] for name in shared} | {
            "_class_name": "MiniMaxH3VideoVAE", "auto_map": {"AutoModel": "modeling.MiniMaxH3VideoVAE"},
            "source_path": "source", "source_safetensors_path": "model.safetensors",
            "vae_clip_length": 17, "vae_token_drop": 3},
        "video_vae/source/config.json": {
            "_class_name": "AutoencoderKLLegacy", "ch": width, "num_res_blocks": video["layers_per_block"],
            "ch_mult": [own // width for own in video["block_out_channels"]], "padding_mode": "reflect",
            "space_down": video["spatial_downsample_factors"], "time_down": video["temporal_downsample_factors"],
            "norm_num_groups": video["norm_num_groups"],
            "vit_decoder_kwargs": {"num_layers": video["decoder_num_layers"], "dim_head": 64,
                                   "heads": video["decoder_num_attention_heads"]}},
        "audio_vae/config.json": {name: audio[name] for name in shared} | {
            "_class_name": "MiniMaxH3AudioVAE", "auto_map": {"AutoModel": "modeling.MiniMaxH3AudioVAE"},
            "sample_rate": 32000, "source_metadata_path": "metadata.json",
            "source_safetensors_path": "model.safetensors"},
        "audio_vae/metadata.json": {"metadata": {"kwargs": {n: v for n, v in audio.items() if n[0] != "_"}}},
    }  # fmt: skip
    for name, values in files.items():
        (native / name).write_text(json.dumps(values, indent=1))
