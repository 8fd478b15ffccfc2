"""Renaming tensors by a list of patterns and replacements, which apply one after another."""

import re
from collections.abc import Iterable


def renamed(name: str, rules: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
