"""Faults in a model's config files that its constructor would not name."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError

MOST_LAYERS = 4096
_LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|\w*layers_per_block|depth|(en|de)coder_layers")
_NUMBER = re.compile(r"(num|n|d)_\w+|\w+_(dim|size|channels|heads|layers|eps)|dim")


def _entries(repository: Repository) -> Iterator[tuple[Path, str, object]]:
    """Each key and value of each component's config, and of the configs nested in it."""
    for path in sorted([*repository.folder.glob("config.json"), *repository.folder.glob("*/config.json")]):
        with contextlib.suppress(CheckpointError):  # whoever needs the file reports it
            pending = list(repository.read_json(path).items())
            while pending:
                key, value = pending.pop()
                yield path, key, value
                pending += value.items() if isinstance(value, dict) else ()


def refuse_endless(repository: Repository) -> None:
    for path, key, value in _entries(repository):
        if _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > MOST_LAYERS:
            raise CheckpointError(
                f"{path} has {key!r}: {value:,}, and the limit is {MOST_LAYERS:,} layers. Correct that value."
            )


def wrong_type(repository: Repository) -> str | None:
    """For a build that has failed: a size that is not a number, in words."""
    for path, key, value in _entries(repository):
        is_fraction = isinstance(value, float) and not key.endswith("_eps")
        if _NUMBER.fullmatch(key) and (isinstance(value, str | dict) or is_fraction):
            kind = "a number" if key.endswith("_eps") else "a whole number"
            return f"{path} has {key!r}: {value!r}, where {kind} belongs. Correct that value."
    return None
