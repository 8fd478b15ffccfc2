"""Keep a model's config.json from choosing a kernel that transformers would download from the Hub and run."""

import json
from collections.abc import Mapping
from typing import Any

from lowvram_init.system.log import logger

# What transformers has without the Hub. FlashAttention is not here, since it falls back to the Hub's build.
_BUILT_IN = (None, "auto", "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
_CHOICES = ("attn_implementation", "experts_implementation")


def drop_hub_kernels(config: Any, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """`stored` is the file that `config` came from. What the calling code has `asked` for, or set itself, stands."""
    stored_text = json.dumps(stored)
    for choice in _CHOICES:
        name = getattr(config, f"_{choice}")
        if name not in _BUILT_IN and json.dumps(name) in stored_text and not asked.get(choice):
            logger.info("The config's %s, %r, may download code, so transformers' default is used.", choice, name)
            setattr(config, f"_{choice}", {"": None})  # a plain None would also reset the parts' own choices
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            drop_hub_kernels(part, stored, asked)
