"""The endings of weight files' names, in every spelling that people have."""

import re

SAFETENSORS = re.compile(r"\.(safetensors|sft)$", re.IGNORECASE)


def is_safetensors(name: str) -> bool:
    return SAFETENSORS.search(name) is not None


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_weight_file(name: str) -> bool:
    return is_safetensors(name) or is_gguf(name)
