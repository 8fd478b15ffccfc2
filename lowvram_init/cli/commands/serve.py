"""`lowvram serve`: turn the commands' flags into a `vllm serve` line, and run it in this process."""

import argparse
import importlib.util
import json
import math
import os
import shlex
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from lowvram_init.checkpoint import models_dir
from lowvram_init.cli.commands.target import Target
from lowvram_init.errors import LowVramError, OptionError, UnsupportedError
from lowvram_init.integrations.command_line import take_single_files
from lowvram_init.integrations.plugin import ANY_MODEL
from lowvram_init.integrations.single_files.bases import sampling_defaults
from lowvram_init.planning.quantization import AUTO
from lowvram_init.system.log import logger

# A second one would replace ours in silence.
_OUR_OWN = ("--additional-config", "--load-format", "--model", "--config")
_SECRETS = ("--api-key", "--hf-token")
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run(args: argparse.Namespace) -> tuple[str, int]:
    flags = {_flag(word) for word in args.passed_on}
    _refuse_bad_flags(args, flags)
    target = _target(args)
    command = [*target.serve_command(), *_server_flags(target, flags), *args.passed_on]
    if args.dry_run:
        return shlex.join(command), 0
    if "--uds" not in flags:
        _refuse_taken_port(args.host, args.port)
        threading.Thread(target=_announce, args=(target, flags), daemon=True).start()
    logger.info("Starting the server. This stands for:\n%s", shlex.join(_without_secrets(command)))
    _run_vllm(command)
    return "The server has stopped.", 0


def _flag(word: str) -> str:
    """vLLM also takes underscores, and `--flag.key` for one key of a flag's JSON."""
    return word.partition("=")[0].partition(".")[0].replace("_", "-")


def _refuse_bad_flags(args: argparse.Namespace, flags: set[str]) -> None:
    if importlib.util.find_spec("vllm_omni") is None:
        raise UnsupportedError("lowvram serve needs vLLM-Omni. Install lowvram-init with its [serve] extra.")
    if own := sorted(flags.intersection(_OUR_OWN)):
        raise OptionError(
            f"lowvram serve writes {own[0]} itself. Use its flags, or edit the line that --dry-run prints."
        )
    if "--default-sampling-params" in flags and (args.steps, args.guidance) != (None, None):
        raise OptionError("--default-sampling-params replaces --steps and --guidance. Give one or the others.")
    if args.steps is not None and args.steps < 1:
        raise OptionError(f"--steps {args.steps} must be 1 or more.")
    if args.guidance is not None and not (math.isfinite(args.guidance) and args.guidance >= 0):
        raise OptionError(f"--guidance {args.guidance} must be a number from 0 up. 1 means none.")
    if not 0 < args.port < 65536:
        raise OptionError(f"--port {args.port} must be from 1 to 65535.")


def _target(args: argparse.Namespace) -> Target:
    target = Target(argparse.Namespace(**vars(args) | {"quantization": args.quantization or AUTO}))
    if target.unserved_class:
        raise UnsupportedError(
            f"vLLM-Omni has no {target.unserved_class}, so it cannot serve this model. In Python:\n"
            f"{target.python_line(None)}"
        )
    if not target.is_pipeline:
        raise UnsupportedError(
            f"{args.model} has no model_index.json, so it is no diffusion pipeline. For a language model, run "
            f"{shlex.join(['vllm', 'serve', args.model, '--load-format', 'lowvram'])}."
        )
    if args.lora_dir is None and (folder := _lora_folder(target)):
        target.given["lora_dir"] = str(folder)
    return target


def _lora_folder(target: Target) -> Path | None:
    root = target.given_options.models_dir
    if root is None and target.file and not target.file.location.repository.hub:
        root = models_dir.root_around(target.file.path)
    return root and models_dir.lora_folder(root)


def _server_flags(target: Target, passed_on: set[str]) -> list[str]:
    args = target.args
    name = Path(target.file.name).stem if target.file else args.model
    words = ["--served-model-name", *(args.served_model_name or [name]), ANY_MODEL]
    defaults = sampling_defaults(target.repository, target.file, args.steps, args.guidance)
    if defaults and "--default-sampling-params" not in passed_on:
        words += ["--default-sampling-params", json.dumps({"0": defaults})]
    return [*words, "--host", args.host, "--port", str(args.port)]


def _without_secrets(command: Sequence[str]) -> list[str]:
    """For the log, which people paste into reports."""
    words, flag = [], ""
    for word in command:
        if word.startswith("--"):
            flag = _flag(word)
            words.append(f"{flag}=SECRET" if flag in _SECRETS and "=" in word else word)
        else:
            words.append("SECRET" if flag in _SECRETS else word)
    return words


def _refuse_taken_port(host: str, port: int) -> None:
    """A language model's server often has the default one."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise OptionError(
            f"Cannot listen on {host}, port {port} ({error.strerror}). Choose another with --port or --host."
        ) from error


def _announce(target: Target, flags: set[str]) -> None:
    """vLLM starts to listen only once the model is loaded."""
    host, port = _LOOPBACK.get(target.args.host, target.args.host), target.args.port
    while not _is_listening(host, port):
        time.sleep(0.5)
    from lowvram_init.integrations.omni.example_request import curl_line

    address = f"{'https' if '--ssl-certfile' in flags else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    needs_key = "--api-key" in flags or bool(os.environ.get("VLLM_API_KEY"))
    logger.info("Ready. Try it:\n%s", curl_line(address, target.repository.pipeline_class() or "", needs_key))


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _run_vllm(command: list[str]) -> None:
    """In this process, the imports are paid for once, and a refusal is one message."""
    from lowvram_init.integrations.omni.in_process import run_command_line

    take_single_files()
    try:
        run_command_line(command)
    except SystemExit as stop:
        if isinstance(stop.__cause__, LowVramError):
            raise stop.__cause__ from None
        raise
