"""Check MODEL as soon as `vllm serve` loads its plugins. Upstream would find a slip only after all its imports."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Sequence

from lowvram_init.errors import CheckpointError
from lowvram_init.integrations.single_files import open_model

# With any of these, upstream finds the model in ways of its own.
_OTHER_WAYS = ("--hf-token", "--download-dir", "--model-class-name", "--config", "--help", "-h")


def refuse_missing_model(load_format: str, words: Sequence[str]) -> None:
    """`words` follow the program's name."""
    if list(words[:1]) != ["serve"] or len(words) < 2 or words[1].startswith("-"):
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--load-format", "--load_format", nargs="?")
    parser.add_argument("--revision", nargs="?")
    given, others = parser.parse_known_args(words[2:])
    flags, model = {word.partition("=")[0].replace("_", "-") for word in others}, words[1]
    if given.load_format != load_format or "--omni" not in flags or flags.intersection(_OTHER_WAYS):
        return
    if "://" in model or "VLLM_USE_MODELSCOPE" in os.environ or multiprocessing.parent_process() is not None:
        return
    try:
        open_model(model, given.revision)
    except CheckpointError as error:
        sys.exit(f"lowvram: {error}")
