"""The `lowvram` command: its arguments, its output and its exit status."""

import argparse
import contextlib
import errno
import gc
import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from lowvram_init.cli.status import few_collections
from lowvram_init.errors import LowVramError
from lowvram_init.integrations.libraries import Explained
from lowvram_init.integrations.patch_points import installed
from lowvram_init.system.patching import patched

_ABOUT = {
    "serve": "start the server, through vllm serve, to which other flags are passed on",
    "plan": "say where each weight would go and whether the model fits, without reading a weight",
    "measure": "load in a fresh process, and report peak memory and time",
    "verify": "compare a quantized pipeline's image with the unquantized one's",
    "export": "write a quantized folder that loads faster and needs almost no host memory",
    "doctor": "print versions, the card, the plugin's state and each kernel's verdict",
}


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a safetensors or GGUF file, a folder or a Hub id")
    parser.add_argument("--base", help="for one file: the folder or Hub id with its configs; default: its family's")
    parser.add_argument(
        "--models-dir",
        metavar="DIR",
        help="for one file: where its encoders and VAE are; default: the folder around it",
    )
    parser.add_argument(
        "-q", "--quantization", metavar="Q", help="auto, int8, int8-convrot, fp8, int4, or JSON by component"
    )
    parser.add_argument("--ignore", action="append", metavar="GLOB", help="layers to leave unquantized; repeatable")
    parser.add_argument("--include", action="append", metavar="GLOB", help="kept layers to quantize too; repeatable")
    parser.add_argument(
        "--component",
        action="append",
        metavar="NAME=SOURCE",
        help="take a component's weights from a file, a folder or the Hub; repeatable",
    )
    parser.add_argument("--lora", action="append", metavar="SOURCE[:SCALE]", help="a LoRA to add; repeatable")
    parser.add_argument("--unused", action="append", metavar="GLOB", help="stored tensors to leave out; repeatable")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--dtype", help="default: bfloat16 for a pipeline, and the stored one for a single model")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the Python code that comes with MODEL")


def _add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=("omni", "diffusers"), help="default: omni where it is installed")
    parser.add_argument("--variant", help="as in model.VARIANT.safetensors (diffusers backend)")
    parser.add_argument("--device", help="default: the card, if there is one")


def _add_placement_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vram", metavar="SIZE", help="the card's budget, as in 16GiB; default: its free memory")
    parser.add_argument("--ram", metavar="SIZE", help="the host's budget; default: its available memory")
    parser.add_argument("--reserve", metavar="SIZE", help="free card memory to leave to the desktop; default: 512MiB")
    parser.add_argument("--gpu-memory-utilization", type=float, metavar="F", help="the budget as a part of the card")
    parser.add_argument("--size", metavar="WxH", help="the request to keep room for; default: 1024x1024")
    parser.add_argument("--references", type=int, metavar="N", help="reference images in that request; default: 0")
    parser.add_argument("--kernel", help="reference, compiled, w8a8, or one of those that `doctor` lists")
    parser.add_argument("--cache-dir", metavar="DIR", help="keep the quantized weights there, and map them from it")
    offload = parser.add_mutually_exclusive_group()
    offload.add_argument("--enable-cpu-offload", action="store_true", help="as for vllm serve")
    offload.add_argument("--enable-layerwise-offload", action="store_true", help="as for vllm serve")


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Or a flag of vLLM's could be taken for the start of one of ours.
    parser.set_defaults(backend=None, variant=None, device=None)
    parser.add_argument("--steps", type=int, metavar="N", help="for requests that give none; default: the base's usual")
    parser.add_argument(
        "--guidance", type=float, metavar="G", help="likewise, as ComfyUI counts it: a CFG of 1 is none"
    )
    parser.add_argument("--lora-dir", metavar="DIR", help="the LoRAs that requests can name; default: the file's own")
    parser.add_argument(
        "--keep-alive",
        default=300,
        metavar="SECONDS",
        help="free the card when idle for so long; default: 300; -1: never",
    )
    parser.add_argument("--no-watch", dest="watch", action="store_const", const=False, help="let NaN through")
    parser.add_argument(
        "--no-prompt-cache", dest="prompt_cache", action="store_const", const=False, help="encode each prompt anew"
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument(
        "--served-model-name", "--served_model_name", nargs="+", metavar="NAME", help="what /v1/models lists"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the vllm serve line, and start nothing")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lowvram", description="Load diffusion pipelines on small GPUs.")
    parser.add_argument("--version", action="version", version=f"lowvram-init {installed('lowvram-init')}")
    commands = parser.add_subparsers(dest="command", required=True)
    sub = {name: commands.add_parser(name, help=about, description=about) for name, about in _ABOUT.items()}
    for command in sub.values():
        command.add_argument("--verbose", action="store_true", help="show other libraries' warnings too")
    for name in ("serve", "plan", "measure", "verify", "export"):
        _add_model_arguments(sub[name])
    for name in ("plan", "measure", "verify", "export"):
        _add_backend_arguments(sub[name])
    for name in ("serve", "plan", "measure", "verify"):
        _add_placement_arguments(sub[name])
    for name in ("plan", "measure", "verify"):
        sub[name].add_argument("--json", action="store_true", help="print JSON in place of text")
    _add_server_arguments(sub["serve"])
    for name in ("plan", "measure"):
        sub[name].add_argument("--subfolder", help="one model of a pipeline, loaded whole")
    sub["plan"].add_argument("--card", metavar="NAME", help='a card that need not be here: "RTX 3060", or 12GB')
    sub["plan"].add_argument("--compare", action="store_true", help="one table of cards by formats")
    sub["measure"].add_argument("--baseline", action="store_true", help="measure the stock loader too")
    sub["measure"].add_argument("--plot", metavar="FILE.png", help="draw memory over time")
    sub["verify"].add_argument("--prompt", default="A red fox in the snow, a photograph")
    sub["verify"].add_argument("--steps", type=int, default=20)
    sub["verify"].add_argument("--enforce-eager", action="store_true", help="as for vllm serve: do not compile")
    sub["verify"].add_argument("--seed", type=int, default=0)
    sub["verify"].add_argument("--out", default="lowvram-verify.png", metavar="FILE.png", help="both images")
    sub["verify"].add_argument("--reference", metavar="MODEL", help="for an export: default, the model it came from")
    sub["export"].add_argument("out", metavar="OUT", help="the folder to write")
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = make_parser()
    args, others = parser.parse_known_args(words)
    if args.command != "serve":
        return parser.parse_args(words)
    if others and (not others[0].startswith("-") or words.index(others[0]) < words.index(args.model)):
        # The value of a flag that only vLLM knows would be taken for MODEL, and looked up on the Hub.
        parser.error(f"{others[0]} is out of place. Give MODEL first, in quotes if its path has spaces.")
    args.passed_on = others
    return args


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Libraries log to stdout, some of them from C, and stdout is for the result alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _only_our_warnings() -> Iterator[None]:
    """Libraries set their own levels and handlers as they are imported, so their records are lowered instead."""
    stock = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = stock(*args, **kwargs)
        # The server logs a traceback for each of our errors, whose message is printed or answered anyway.
        is_our_error = isinstance(record.exc_info, tuple) and isinstance(record.exc_info[1], LowVramError)
        if ((record.levelno or 0) < logging.ERROR or is_our_error) and not str(record.name).startswith("lowvram_init"):
            record.levelno = logging.NOTSET - 1
        return record

    def report_thread(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, LowVramError):  # The engine hands that on to the main thread.
            threading.__excepthook__(failure)

    logging.setLogRecordFactory(make_record)
    try:
        with warnings.catch_warnings(), patched(threading, "excepthook", report_thread):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.setLogRecordFactory(stock)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    if not args.verbose:
        for name in ("VLLM_LOGGING_LEVEL", "TORCH_CPP_LOG_LEVEL"):
            os.environ.setdefault(name, "ERROR")
    try:
        with _stdout_to_stderr(), contextlib.nullcontext() if args.verbose else _only_our_warnings(), Explained():
            with few_collections():
                command = importlib.import_module(f"lowvram_init.cli.commands.{args.command}")
            output, status = command.run(args)
    except LowVramError as error:
        print(f"lowvram: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENAMETOOLONG):
            raise
        print(f"lowvram: {error.filename} cannot be used ({error.strerror}). Choose another path.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(output)
    if argv is None:  # the process ends now, and need not walk all that torch has made
        gc.freeze()
    return int(status)
