"""What the tests of the video families' files share."""

import functools

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from templates import ltx, wan

FAMILIES = ["ltx-2.3", pytest.param("ltx-2.5", marks=pytest.mark.exhaustive)]
PICTURE = Image.effect_mandelbrot((128, 128), (-2, -1.5, 1, 1.5), 50).convert("RGB")


@functools.cache
def _written(root, family):
    return wan.write(root) if family == wan.FAMILY else ltx.write(root, family)


def stand_ins(tmp_path_factory, family):
    """The folder that has `ComfyUI`, and the family's base. All the families' files lie together, as a user's do."""
    root = tmp_path_factory.getbasetemp() / "video"
    return root, _written(root, family)


def wan_files(root):
    """The unquantized ones."""
    files = {
        "transformer": wan.dit_file(root, "high", "bf16"),
        "transformer_2": wan.dit_file(root, "low", "bf16"),
        "text_encoder": wan.file(root, "text_encoders/umt5_xxl_bf16"),
        "vae": wan.file(root, "vae/wan_2.1_vae"),
    }
    return {name: str(path) for name, path in files.items()}


def wan_loras(root):
    """Their names tell which DiT each is for."""
    return [str(wan.lora_file(root, noise)) for noise in ("high", "low")]


def wan_dit_with_lora(root, noise):
    """Its tensors under diffusers' names, by diffusers' own converter."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    tensors, lora = load_file(wan.dit_file(root, noise, "bf16")), load_file(wan.lora_file(root, noise))
    for layer in (name.removesuffix(".alpha") for name in lora if name.endswith(".alpha")):
        up, down, alpha = (lora[f"{layer}.{end}"] for end in ("lora_up.weight", "lora_down.weight", "alpha"))
        name = layer.removeprefix("diffusion_model.") + ".weight"
        tensors[name] = torch.addmm(tensors[name].float(), up, down, alpha=alpha.item() / len(down)).bfloat16()
    return convert_wan_transformer_to_diffusers(tensors)
