"""Options that are misspelt or misplaced, which vLLM-Omni would drop in silence."""

import contextlib
import difflib
from collections.abc import Mapping
from pathlib import Path

import yaml  # type: ignore[import-untyped]

from lowvram_init.errors import OptionError
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.planning.options import KEYS

_PARENT = "additional_config"
_OURS_ALONE = ("vram", "ram", "reserve", "loras")  # the others may mean something to upstream
_FORM = f"Write {_PARENT}, under it {LOAD_FORMAT}, and under that the options, each level indented further."


def refuse_misplaced(config: object, where: str, parent: str = "") -> None:
    if isinstance(config, list):
        for item in config:
            refuse_misplaced(item, where, parent)
    for key, value in config.items() if isinstance(config, Mapping) else ():
        if (parent, key) == (_PARENT, LOAD_FORMAT):
            continue
        if difflib.get_close_matches(str(key).lower(), [LOAD_FORMAT], cutoff=0.8):
            raise OptionError(f"{where} has {key!r} where it would be ignored. {_FORM}")
        if key in (KEYS if parent == _PARENT else _OURS_ALONE):
            raise OptionError(f"{where} has {key!r} outside {LOAD_FORMAT}, where it would be ignored. {_FORM}")
        refuse_misplaced(value, where, str(key))


def check_deploy_file(path: str) -> None:
    with contextlib.suppress(OSError, yaml.YAMLError):  # upstream also finds files by name, and has parsed this one
        refuse_misplaced(yaml.safe_load(Path(path).read_bytes()), path)
