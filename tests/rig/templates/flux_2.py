"""FLUX.2-dev, and the files of its ComfyUI template. The base has the small decoder too."""

import re

import diffusers
import torch
import transformers
from original_names import to_original

from templates import writing
from templates.comfy_folder import Template, put

TINY_VAE = {"block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "layers_per_block": 1}
TINY = {
    "transformer": {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 96},
    "text_encoder": {
        "text_config": writing.TEXT | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16,
                                       "num_hidden_layers": 32},
        "vision_config": {"hidden_size": 32, "head_dim": 16, "intermediate_size": 32, "num_attention_heads": 2,
                          "num_hidden_layers": 1, "image_size": 28},
    },
    "vae": TINY_VAE,
}  # fmt: skip
PUBLISHED = {
    r"^model\.language_model\.": "language_model.model.",
    "^lm_head": "language_model.lm_head",
    r"^model\.": "",
}


def processor():
    tokenizer = writing.qwen_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]})
    template = "{% for m in messages %}{{ m.content[0].text[-40:] }}\n{% endfor %}"
    return transformers.PixtralProcessor(transformers.PixtralImageProcessor(), tokenizer, chat_template=template)


def original_vae(state):
    inside = {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"}
    return writing.renamed(to_original("ldm-vae", state), inside)


def write(out, full=False):
    others = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        "tokenizer": processor(),
    }
    base, tiny = out / "FLUX.2-dev", None if full else TINY
    states = writing.write_pipeline(base, "flux.2-dev", tiny, "Flux2Pipeline", others)
    writing.save(base / "text_encoder/model.safetensors", writing.renamed(states["text_encoder"], PUBLISHED))
    widths = [96, 192, 384, 384] if full else [4, 4, 12, 12]
    config = writing.configs("flux.2-dev", tiny)["vae"] | {"decoder_block_out_channels": widths}
    _, vae = writing.write_component(base / "vae", config, hollow=full)
    encoder = writing.renamed(states["text_encoder"], {r"^model\.(vision_tower|multi_modal)": r"\1"} | writing.VL_NAMES)
    encoder = {name: t for name, t in encoder.items() if not re.match(r"lm_head|model\.(norm|layers\.3\d\.)", name)}
    encoder["tekken_model"] = torch.zeros(16, dtype=torch.uint8)
    dit = to_original("klein", states["transformer"])
    files = {
        "transformer": put(out, "transformer", "flux2-dev", dit),
        "text_encoder": put(out, "text_encoder", "mistral_3_small_flux2_bf16", encoder),
        "vae": put(out, "vae", "full_encoder_small_decoder", original_vae(vae)),
    }
    # Which layers the published file keeps in bf16 is not known here.
    fp8 = writing.quantized(dit, r"^single_blocks|_mlp\.", "fp8")
    return Template(base, files, {"transformer": put(out, "transformer", "flux2_dev_fp8mixed", fp8)})
