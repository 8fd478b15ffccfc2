"""Stand-ins for Wan2.2 image to video: a pipeline's folder, and the files of ComfyUI's template."""

import string

import diffusers
import torch
import transformers

from templates.writing import FINGERPRINTS, fingerprint, lora, quantized, renamed, save, write_pipeline

FAMILY = "wan2.2-i2v-a14b"
_DIT = {"num_attention_heads": 2, "text_dim": 256, "ffn_dim": 512, "num_layers": 2}
TINY = {
    "transformer": _DIT, "transformer_2": _DIT, "vae": {"base_dim": 8, "num_res_blocks": 1},
    "text_encoder": {"vocab_size": 128, "d_model": 256, "d_ff": 256, "num_heads": 4, "num_layers": 2},
}  # fmt: skip
DIT_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_(\d)": lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}",
    r"^condition_embedder\.time_proj": "time_projection.1", "attn1": "self_attn", "attn2": "cross_attn",
    r"to_out\.0": "o", r"to_([qkv])": r"\1", "^scale_shift_table": "head.modulation", "^proj_out": "head.head",
    "scale_shift_table": "modulation", r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1", "norm2": "norm3",
}  # fmt: skip


def vae_names(resnets):
    """The original has one list of layers on each side, where diffusers' decoder has blocks."""

    def upsample(found):
        within = resnets + 1 if found[2] == "upsamplers" else int(found[3])
        return f"upsamples.{int(found[1]) * (resnets + 2) + within}"

    return {
        "^quant_conv": "conv1", "^post_quant_conv": "conv2",
        r"(\d)\.norm1\.": r"\1.residual.0.", r"(\d)\.conv1\.": r"\1.residual.2.", r"(\d)\.norm2\.": r"\1.residual.3.",
        r"(\d)\.conv2\.": r"\1.residual.6.", "conv_shortcut": "shortcut", "conv_in": "conv1", "norm_out": "head.0",
        "conv_out": "head.2", r"mid_block\.resnets\.(\d)": lambda m: f"middle.{2 * int(m[1])}",
        r"mid_block\.attentions\.0": "middle.1", "down_blocks": "downsamples",
        r"up_blocks\.(\d)\.(resnets|upsamplers)\.(\d)": upsample,
    }  # fmt: skip


def file(out, name):
    return out / "ComfyUI/models" / f"{name}.safetensors"


def dit_file(out, noise, precision="fp8_scaled"):
    return file(out, f"diffusion_models/wan2.2_i2v_{noise}_noise_14B_{precision}")


def lora_file(out, noise):
    return file(out, f"loras/wan2.2_i2v_lightx2v_4steps_lora_v1_{noise}_noise")


def write(out, full=False):
    """Gives the base's folder. At the full size, only the template's own files are written."""
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters]
    others = {
        "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        "tokenizer": transformers.T5Tokenizer(vocab=[(p, -1.0) for p in pieces], extra_ids=0, model_max_length=512),
    }
    settings = {"boundary_ratio": 0.9, "image_encoder": [None, None], "image_processor": [None, None]}
    states = write_pipeline(out / FAMILY, FAMILY, None if full else TINY, "WanImageToVideoPipeline", others, **settings)
    for noise, name in (("high", "transformer"), ("low", "transformer_2")):
        dit = renamed(states[name], DIT_NAMES)
        if full:
            assert fingerprint(dit) == FINGERPRINTS["wan_i2v_bf16"]
        else:
            save(dit_file(out, noise, "bf16"), dit)
        save(dit_file(out, noise), quantized(dit, "", "fp8", old=True))
        change = lora(dit, "^blocks", 64 if full else 4, ("lora_down", "lora_up"))
        save(lora_file(out, noise), {name: tensor.float() for name, tensor in change.items()})
    umt5 = states["text_encoder"] | {"spiece_model": torch.zeros(16, dtype=torch.uint8)}
    if not full:
        save(file(out, "text_encoders/umt5_xxl_bf16"), umt5)
    scaled = quantized(umt5, r"\.block\.(?!.*relative_attention_bias)", "fp8", old=True)
    save(file(out, "text_encoders/umt5_xxl_fp8_e4m3fn_scaled"), scaled)
    save(file(out, "vae/wan_2.1_vae"), renamed(states["vae"], vae_names(2 if full else 1)))
    return out / FAMILY
