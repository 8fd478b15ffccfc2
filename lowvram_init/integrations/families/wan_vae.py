"""The original names of Wan's VAE, which Qwen-Image and Krea 2 share. diffusers' converter lacks Wan2.2's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lowvram_init.integrations.families.renames import renamed

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = (
    (r"^conv1\.", "quant_conv."), (r"^conv2\.", "post_quant_conv."), (r"^(\w+coder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."), (r"\.head\.2\.", ".conv_out."), (r"\.shortcut\.", ".conv_shortcut."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."), (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.residual\.0\.", ".norm1."), (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."), (r"\.residual\.6\.", ".conv2."),
    # Wan2.2 has a list for each level.
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.downsamples\.", ".down_blocks."),
)  # fmt: skip
_IN_ONE_LIST = re.compile(r"^decoder\.upsamples\.(\d+)\.")


def rename(checkpoint: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    resnets = config.get("num_res_blocks", 2) + 1

    def by_level(found: re.Match[str]) -> str:
        """Wan2.1's decoder has each level's resnets, and then its upsampler."""
        level, place = divmod(int(found[1]), resnets + 1)
        return f"decoder.up_blocks.{level}." + ("upsamplers.0." if place == resnets else f"resnets.{place}.")

    return {_IN_ONE_LIST.sub(by_level, renamed(name, _NAMES)): tensor for name, tensor in checkpoint.items()}
