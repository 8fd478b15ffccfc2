"""What a file of weights holds, by its tensors' names."""

import enum
import re
from collections.abc import Collection

from lowvram_init.integrations import families

ADAPTER_SIGN = r"\.lora[._](up|down|A|B)\b|_lora\.(up|down)\.|\.(lokr_[wt]|hada_[wt])\d|\.diff(_b)?\b"
ALL_IN_ONE_PREFIX = "diffusion_model."


class Kind(enum.Enum):
    """Each value is what a message calls it."""

    LORA = "a LoRA"
    CONTROLNET = "a ControlNet"
    DENOISER = "a DiT or UNet"
    VAE = "a VAE"
    TEXT_ENCODER = "a text encoder or language model"
    IMAGE_ENCODER = "an image encoder"
    UPSCALER = "an upscaler"
    EMBEDDING = "a textual inversion embedding"
    UNKNOWN = "a model of no family that lowvram knows"


_CONTROLNET = r"controlnet_(\w+_)?blocks\.|input_hint_block\.|^control_(model|layers)\."
# The first that a file has counts.
_SIGNS = {
    Kind.TEXT_ENCODER: r"token_embd\.|embed_tokens\.|encoder\.block\.0\.|token_embedding\.|^shared\.weight|\bwte\.",
    Kind.VAE: r"^(\w*vae\.|first_stage_model\.)?decoder\.",
    Kind.IMAGE_ENCODER: r"^(vision_model|visual|v\.blk)\.",
    Kind.UPSCALER: r"^(model\.1\.sub|body\.0\.rdb1|conv_first|(model\.)?upsampler)\.",
    Kind.EMBEDDING: r"^(emb_params|clip_[lg])$",
}


def kind_of(names: Collection[str]) -> Kind:
    text = "\n".join(names)
    # A few DiTs have low-rank layers of their own.
    if 3 * len(re.findall(ADAPTER_SIGN, text)) > len(names):
        return Kind.LORA
    if re.search(_CONTROLNET, text, re.MULTILINE):
        return Kind.CONTROLNET
    if ALL_IN_ONE_PREFIX in text or families.recognise(names):
        return Kind.DENOISER
    return next((kind for kind, sign in _SIGNS.items() if re.search(sign, text, re.MULTILINE)), Kind.UNKNOWN)
