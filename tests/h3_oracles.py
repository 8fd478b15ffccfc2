"""Code for MiniMax H3's files that owes nothing to ours: DiffSynth's models, and comfy-kitchen's decoders."""

import functools
import importlib
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import transformers
from comfy_kitchen import tensor as kitchen
from safetensors.torch import load_file
from templates import minimax_h3

DIFFSYNTH = Path(sys.prefix, "oracles/diffsynth")
DTYPES = (torch.float32, torch.bfloat16)
PROMPT = torch.arange(20, 30)


_written = functools.cache(minimax_h3.write)


def stand_ins(tmp_path_factory):
    """They are written once for all the files of tests."""
    return _written(tmp_path_factory.getbasetemp() / "minimax-h3")


def diffsynth(name):
    """One of its models' modules. Its packages' own imports, which need pandas and more, are left out."""
    for package, folder in {"diffsynth": DIFFSYNTH, "diffsynth.core": DIFFSYNTH / "core"}.items():
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [str(folder)]
    with mock.patch.dict(os.environ, DIFFSYNTH_ATTENTION_IMPLEMENTATION="torch"):
        return importlib.import_module(f"diffsynth.models.{name}")


def decoded(path):
    """A ComfyUI file's tensors, with its quantized weights in float32."""
    tensors = load_file(path)
    for marker in [name for name in tensors if name.endswith(".comfy_quant")]:
        config, name = json.loads(bytes(tensors.pop(marker))), marker.replace("comfy_quant", "weight")
        codes, scale = tensors[name], tensors.pop(f"{name}_scale")
        if config["format"] == "nvfp4":
            layout, shape = kitchen.TensorCoreNVFP4Layout, (len(codes), 2 * codes.shape[1])
            settings = {"scale": tensors.pop(f"{name}_scale_2"), "block_scale": scale}
        else:
            layout, shape = kitchen.TensorWiseINT8Layout, tuple(codes.shape)
            settings = {"scale": scale, "convrot": config.get("convrot", False)}
        tensors[name] = layout.dequantize(codes, layout.Params(orig_dtype=torch.float32, orig_shape=shape, **settings))
    return tensors


def dit_inputs():
    """For diffusers' DiT: text, sound and video, at timesteps on and between the rows of the pruned DiT's table."""
    torch.manual_seed(1)
    rows = torch.arange(21)
    return {
        "encoder_hidden_states": torch.randn(1, 5, 5120), "audio_hidden_states": torch.randn(1, 4, 32),
        "hidden_states": torch.randn(1, 12, 96), "timestep": torch.tensor([0, 0.3337, 0.999, 1]),
        "timestep_indices": rows % 4, "token_tags": torch.tensor([1] * 5 + [2] * 4 + [0] * 12),
        "position_ids": torch.rand(21, 3) * 9, "text_indices": rows[:5], "audio_indices": rows[5:9],
        "video_indices": rows[9:],
    }  # fmt: skip


def with_lora(tensors, path):
    lora, merged = load_file(path), dict(tensors)
    for key in [name.removesuffix(".alpha") for name in lora if name.endswith(".alpha")]:
        down, up = lora[f"{key}.lora_A.weight"].float(), lora[f"{key}.lora_B.weight"].float()
        name = key.removeprefix("diffusion_model.") + ".weight"
        merged[name] = (tensors[name] + lora[f"{key}.alpha"] / len(down) * up @ down).to(tensors[name].dtype)
    return merged


@functools.cache
@torch.no_grad()
def encoded_prompt(base, path):
    """By dtype, PROMPT after 50 layers of the whole encoder. Its weights have AWQ's factors in their columns."""
    tensors = decoded(path)
    for name in [name for name in tensors if name.endswith("pre_quant_scale")]:
        tensors[name.replace("pre_quant_scale", "weight")] *= tensors.pop(name)
    whole = transformers.Qwen3VLForConditionalGeneration.from_pretrained(base / "text_encoder", dtype=torch.float32)
    text = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name.startswith("model.")}
    assert not whole.model.language_model.load_state_dict(text, strict=False).unexpected_keys
    call = {"input_ids": PROMPT[None], "output_hidden_states": True}
    return {dtype: whole.to(dtype).model(**call).hidden_states[50][0].float() for dtype in DTYPES}


def diffsynth_dit(class_name, tensors):
    """With the tiny sizes. It takes the arguments that vLLM-Omni's does."""
    tiny = minimax_h3.TINY["transformer"]
    width = tiny["hidden_size"]
    dit = getattr(diffsynth("minimax_h3_dit_comfy"), class_name)(
        num_layers=tiny["num_layers"], token_refiner_num_layers=tiny["num_refiner_layers"], hidden_size=width,
        num_attention_heads=tiny["num_attention_heads"], ffn_hidden_size=tiny["ffn_dim"],
        time_embed_hidden_size=tiny["time_embed_hidden_dim"], adaln_out_features=18 * width,
        time_embed_dim=tensors["blocks.0.adaln_proj.linear.weight"].shape[1], final_adaln_out_features=2 * width,
    )  # fmt: skip
    dit.load_state_dict(tensors)
    return dit.requires_grad_(False)


def run_dit(class_name, tensors, inputs):
    """DiffSynth's, on `dit_inputs`."""
    count, text = len(inputs["token_tags"]), len(inputs["text_indices"])
    video, audio = torch.zeros(1, count, 96), torch.zeros(1, count, 32)
    video[:, inputs["video_indices"]] = inputs["hidden_states"]
    audio[:, inputs["audio_indices"]] = inputs["audio_hidden_states"]
    return diffsynth_dit(class_name, tensors)(
        video, audio, inputs["position_ids"][None], inputs["timestep"], inputs["timestep_indices"], None,
        inputs["token_tags"], inputs["encoder_hidden_states"][0],
        *({"position_ids": inputs[f"{kind}_indices"]} for kind in ("video", "audio", "text", "video")),
        *({"cu_seqlens_q": torch.tensor([0, length]), "max_seqlen_q": length} for length in (count, text)),
        skip_mask_out_condition=True,
    )  # fmt: skip


@torch.no_grad()
def run_decoder(tensors, latents):
    """DiffSynth's decoder of the video VAE, with the tiny sizes."""
    tiny = minimax_h3.TINY["vae"]
    decoder = diffsynth("minimax_h3_video_vae").ViT3DDecoder(
        num_layers=tiny["decoder_num_layers"], heads=tiny["decoder_num_attention_heads"], dim_head=64,
        norm_affine=True, qk_norm_affine=False, qk_norm_type="rms_norm", rope_dim_ratio=0.75, rope_theta=100.0,
    )  # fmt: skip
    own = {name.removeprefix("decoder."): tensor for name, tensor in tensors.items() if name.startswith("decoder.")}
    del own["mask_token"]
    wrapped = ("register_tokens", "scale1", "scale2")
    decoder.load_state_dict({name + ".weight" * name.endswith(wrapped): tensor for name, tensor in own.items()})
    return decoder(latents)
