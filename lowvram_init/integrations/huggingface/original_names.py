"""What it takes to learn a model's original names, where its converter alone does not give them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from lowvram_init.integrations import families
from lowvram_init.integrations.families.family import Converter
from lowvram_init.integrations.families.renames import renamed
from lowvram_init.integrations.huggingface import converters

_OPEN_CLIP = (
    (r"^resblocks\.", "encoder.layers."), (r"\.attn\.", ".self_attn."), (r"\.ln_([12])\.", r".layer_norm\1."),
    (r"\.c_fc\.", ".fc1."), (r"\.c_proj\.", ".fc2."), (r"^ln_final\.", "final_layer_norm."),
    (r"^token_embedding\.", "embeddings.token_embedding."),
)  # fmt: skip
_UNET = (
    (r"^conv_in\.", "input_blocks.0.0."), (r"^conv_norm_out\.", "out.0."), (r"^conv_out\.", "out.2."),
    (r"^time_embedding\.", "time_embed."), (r"^(add|class)_embedding\.", "label_emb.0."),
    (r"\.linear_1\.", ".0."), (r"\.linear_2\.", ".2."),
    (r"^mid_block\.resnets\.0\.", "middle_block.0."), (r"^mid_block\.attentions\.0\.", "middle_block.1."),
    (r"^mid_block\.resnets\.1\.", "middle_block.2."),
)  # fmt: skip
_RESNET = (
    (r"\.norm1\.", ".in_layers.0."), (r"\.conv1\.", ".in_layers.2."), (r"\.time_emb_proj\.", ".emb_layers.1."),
    (r"\.norm2\.", ".out_layers.0."), (r"\.conv2\.", ".out_layers.3."), (r"\.conv_shortcut\.", ".skip_connection."),
)  # fmt: skip
_UNET_PART = re.compile(r"(down|up)_blocks\.(\d+)\.(resnets|attentions|downsamplers|upsamplers)\.(\d+)\.(.*)")


def find_converter(config: Mapping[str, Any]) -> Converter | None:
    if "_class_name" in config:
        return converters.find_converter(str(config["_class_name"]))
    return _from_open_clip if "clip" in str(config.get("model_type")) else None


def seeds(names: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """Empty for a converter that renames whatever it is given."""
    family = families.of_denoiser(str(config.get("_class_name")))
    rules = family.seeds if family else ()
    return sorted({found.expand(to) for name in names for rule, to in rules if (found := re.fullmatch(rule, name))})


def _from_open_clip(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for name, tensor in checkpoint.items():
        own = renamed(name, _OPEN_CLIP)
        if fused := re.fullmatch(r"(.*)\.in_proj[._](weight|bias)", own):
            thirds = zip("qkv", tensor.chunk(3), strict=True)
            converted |= {f"{fused[1]}.{part}_proj.{fused[2]}": third for part, third in thirds}
        else:
            converted[own] = tensor
    return converted


def unet_names(names: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """A UNet's names by those of LDM, which numbers its blocks in one sequence. It fuses and reorders nothing.

    diffusers' converter counts the tensors of each block to tell what they are, so it needs all these names first.
    """
    if config.get("_class_name") != "UNet2DConditionModel":
        return {}
    parts = [part for name in names if (part := _UNET_PART.fullmatch(name))]
    resnets = {(part[1], int(part[2]), part[4]) for part in parts if part[3] == "resnets"}
    attended = {(part[1], int(part[2])) for part in parts if part[3] == "attentions"}

    def resnets_before(side: str, block: int) -> int:
        return sum(own == side and number < block for own, number, _ in resnets)

    def in_sequence(part: re.Match[str]) -> str:
        side, block, kind, rest = part[1], int(part[2]), part[3], part[5]
        if kind == "downsamplers":
            return f"input_blocks.{resnets_before(side, block + 1) + block + 1}.0.{rest.replace('conv', 'op')}"
        if kind == "upsamplers":
            return f"output_blocks.{resnets_before(side, block + 1) - 1}.{1 + ((side, block) in attended)}.{rest}"
        number = resnets_before(side, block) + int(part[4])
        place = f"input_blocks.{number + block + 1}" if side == "down" else f"output_blocks.{number}"
        return f"{place}.{int(kind == 'attentions')}.{rest}"

    originals = {}
    for name in names:
        part = _UNET_PART.fullmatch(name)
        original = in_sequence(part) if part else renamed(name, _UNET)
        originals[renamed(original, _RESNET) if ".resnets." in name else original] = name
    return originals
