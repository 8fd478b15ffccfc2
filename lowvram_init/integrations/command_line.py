"""MODEL on the command line of `vllm serve`: check it early, and keep a single file from upstream's readers."""

import argparse
import atexit
import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import wrapt

from lowvram_init.errors import LowVramError
from lowvram_init.integrations.single_files import open_model
from lowvram_init.integrations.single_files.model_file import is_model_file, open_model_file

# With any of these, upstream finds the model in ways of its own.
_OTHER_WAYS = ("--hf-token", "--download-dir", "--model-class-name", "--config", "--help", "-h")


@contextlib.contextmanager
def _as_one_message() -> Iterator[None]:
    try:
        yield
    except LowVramError as error:
        raise SystemExit(f"lowvram: {error}") from error


def refuse_missing_model(load_format: str, words: Sequence[str]) -> None:
    """`words` follow the program's name. Upstream would find a slip only after all its imports."""
    take_single_files()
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
    with _as_one_message():
        (open_model_file if is_model_file(model) else open_model)(model, given.revision)


@functools.cache
def take_single_files() -> None:
    wrapt.register_post_import_hook(_wrap_validate, "vllm_omni.entrypoints.cli.serve")


def _wrap_validate(module: ModuleType) -> None:
    """Before it makes its engine, upstream would read the whole file into memory, as a config in JSON."""
    stock = getattr(getattr(module, "OmniServeCommand", None), "validate", None)
    if stock is None:
        return  # The guard reports a missing patch point, and only to those who ask for lowvram.

    @functools.wraps(stock)
    def validate(self: Any, args: Any) -> None:
        from lowvram_init.integrations.omni import entry

        model = args.model_tag or args.model
        if entry.is_our_file(model, vars(args)):
            until_the_end = contextlib.ExitStack()  # A server's process has one model.
            atexit.register(until_the_end.close)
            with _as_one_message():
                args.model = args.model_tag = until_the_end.enter_context(entry.serving_file(model, vars(args)))
            args.served_model_name = args.served_model_name or [model]
        stock(self, args)

    module.OmniServeCommand.validate = validate
