"""Which of a pipeline's models a key is for, by what its trainer put in front of the layer's name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# PEFT, torch.compile and DistributedDataParallel each leave their wrapper's name in a key.
_WRAPPERS = re.compile(r"(^|(?<=\.))(base_model\.model|_orig_mod)\.|^module\.")
_DENOISER = re.compile(
    r"(model\.)?diffusion_model\.|(pipe\.)?(transformer|unet|dit)\.|lora_(unet|transformer)_+|lycoris_(unet_)?"
)
_NUMBERED_ENCODER = re.compile(r"lora_te(\d?)_|(?:lora_)?te(\d?)\.")
_NAMED_ENCODER = re.compile(r"text_encoders\.([^.]+)\.")
# The first whose pattern a flattened key has counts.
_FAMILIES = {
    "FLUX.2": r"stream_modulation|to_qkv_mlp_proj|ff_(context_)?linear_(in|out)",
    "FLUX.1": r"(double|single)_blocks_\d+_((img|txt)_mod|modulation)_|single_transformer_blocks_\d+_(proj_mlp|norm_)",
    "FLUX.1 or FLUX.2": r"(double|single)_blocks_\d|single_transformer_blocks_\d",
    "SDXL or Stable Diffusion": r"(input|output|down|up)_blocks_\d|(middle|mid)_block_",
    "Stable Diffusion 3": r"joint_blocks_\d",
    "Krea 2": r"txtfusion|text_fusion|attn_(w[qkvo]|to_gate)_",
    "Qwen-Image": r"transformer_blocks_\d+_(img|txt)_(mlp|mod)",
    "Z-Image": r"(noise|context)_refiner|layers_\d+_(attention|feed_forward)_",
    "LTX or another video model": r"transformer_blocks_\d+_(audio_)?attn[12]_",
    "Wan": r"blocks_\d+_(self_attn|cross_attn|attn[12]|ffn)_",
    "Qwen-Image, FLUX or Stable Diffusion 3": r"transformer_blocks_\d+_(attn|ff)_",
    "a text encoder or language model": r"layers_\d+_(self_attn|mlp)_|SelfAttention",
}


def guess_family(names: Iterable[str]) -> str | None:
    text = " ".join(names).replace(".", "_")
    return next((family for family, sign in _FAMILIES.items() if re.search(sign, text)), None)


def split_key(key: str, configs: Mapping[str, Mapping[str, Any]], main: str) -> tuple[str, str]:
    """The component and the layer. `configs` are by component, and `main` takes the keys of a DiT or of no model."""
    key = _WRAPPERS.sub("", key)
    if found := _DENOISER.match(key):
        return main, key[found.end() :]
    head, _, rest = key.partition(".")
    if head in configs or re.fullmatch(r"(text_encoder|transformer)(_\d)?", head):
        return head, rest
    if found := _NUMBERED_ENCODER.match(key):
        return _encoder(found[1] or found[2] or "1", configs), key[found.end() :]
    if found := _NAMED_ENCODER.match(key):
        return _encoder(found[1], configs), key[found.end() :]
    return main, key


def _encoder(label: str, configs: Mapping[str, Mapping[str, Any]]) -> str:
    """kohya calls a T5 the third encoder wherever it stands, and ComfyUI calls each encoder by its kind."""
    kinds = {name: str(configs[name].get("model_type")) for name in sorted(configs) if name.startswith("text_encoder")}
    clips = [name for name, kind in kinds.items() if "clip" in kind]
    t5s = [name for name, kind in kinds.items() if "t5" in kind]
    if label.isdigit():
        numbered = "text_encoder" if label == "1" else f"text_encoder_{label}"
        return t5s[0] if label == "3" and numbered not in kinds and t5s else numbered
    if label == "clip_g":
        return "text_encoder_2"
    others = [name for name in kinds if name not in clips + t5s]
    found = clips if label.startswith("clip") else t5s if "t5" in label else others
    return found[0] if found else label
