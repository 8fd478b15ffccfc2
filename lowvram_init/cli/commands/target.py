"""The model and options that a command was given, and the backend that would build it. It imports no torch."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import importlib.util
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowvram_init.errors import OptionError
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.integrations.single_files import open_configs, with_components
from lowvram_init.integrations.single_files.opening import refuse_options_for_a_file
from lowvram_init.planning.options import KEYS, Options
from lowvram_init.planning.quantization import read_quantization
from lowvram_init.system.sizes import MIB

if TYPE_CHECKING:
    import torch

OFFLOAD_FLAGS = ("enable_cpu_offload", "enable_layerwise_offload")
_FOR_THE_SERVER = ("lora_dir", "keep_alive")


def _components(flags: list[str] | None) -> dict[str, str | list[str]] | None:
    """A name that is given twice has two files."""
    found: dict[str, list[str]] = {}
    for flag in flags or ():
        name, separator, source = flag.partition("=")
        if not separator:
            raise OptionError(f"--component {flag!r} must be NAME=SOURCE, as in transformer=tune.gguf.")
        found.setdefault(name, []).append(source)
    return {name: sources if len(sources) > 1 else sources[0] for name, sources in found.items()} or None


def _lora(flag: str) -> str | dict[str, Any]:
    source, _, scale = flag.rpartition(":")
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", scale) and source and not os.path.exists(flag):
        return {"path": source, "scale": float(scale)}
    return flag


def _dtype(flag: str) -> torch.dtype | None:
    from lowvram_init.system.dtypes import parse_dtype

    return parse_dtype(flag)


class Target:
    """A command's arguments, checked, with the model's repository opened.

    vLLM-Omni builds the model where it is installed and can serve it, and otherwise diffusers does. `given` keeps the
    options as they were typed, so that the same load can be printed as a command or as a line of Python. Where
    MODEL is one file, `repository` is its base, and `options` has the sources that were found for its components.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        given: dict[str, Any] = dict(vars(args), components=_components(args.component))
        given["loras"] = args.lora and [_lora(flag) for flag in args.lora]
        self.given = {key: given[key] for key in KEYS if given.get(key) is not None}
        self.quantization = read_quantization(args.quantization)
        self.utilization = given.get("gpu_memory_utilization")
        self.given_options = self._parsed_options()
        self.dtype = None if args.dtype is None else _dtype(args.dtype)
        self.offload = {flag: True for flag in OFFLOAD_FLAGS if given.get(flag)}
        self.subfolder = given.get("subfolder") or ""
        self.repository, self.file = open_configs(args.model, args.revision, self.given_options.base)
        if self.file is None:
            refuse_options_for_a_file(self.given_options, args.model)
        elif self.subfolder:
            raise OptionError(f"--subfolder is for a pipeline's folder, and {args.model} is one file. Leave it out.")
        indexed = any(name.endswith("model_index.json") for name in self.repository.names())
        self.is_pipeline = not self.subfolder and (indexed or args.backend == "omni")
        self.unserved_class = self._unserved_class()
        self.uses_omni = self._choose_backend()

    @functools.cached_property
    def _sources(self) -> Mapping[str, tuple[str, ...]]:
        """They are looked for only when they are needed, since that imports diffusers."""
        return with_components(self.given_options, self.repository, self.file).components

    @property
    def options(self) -> Options:
        return dataclasses.replace(self.given_options, components=self._sources, base=None, models_dir=None)

    @property
    def given_for_the_repository(self) -> dict[str, Any]:
        """The keys that load the same model from `repository`."""
        given = {key: value for key, value in self.given.items() if key not in ("base", "models_dir")}
        return given | {"components": {name: list(own) for name, own in self._sources.items()}}

    def _parsed_options(self) -> Options:
        options = Options.parse(self.given, self.quantization, self.utilization)
        return dataclasses.replace(options, trust_remote_code=self.args.trust_remote_code)

    def _unserved_class(self) -> str | None:
        """The pipeline's class, if diffusers has it and vLLM-Omni does not."""
        name = self.repository.pipeline_class()
        return name if name and patch_points.lacks_pipeline(name) and patch_points.is_in_diffusers(name) else None

    def _choose_backend(self) -> bool:
        args, installed = self.args, importlib.util.find_spec("vllm_omni") is not None
        if args.backend == "omni" and not installed:
            raise OptionError("--backend omni needs vLLM-Omni. Install lowvram-init with its [serve] extra.")
        if args.backend == "omni" and (self.subfolder or args.variant or args.device):
            raise OptionError("--subfolder, --variant and --device are for --backend diffusers.")
        added = [name for name in self.given_options.components if not (self.repository.folder / name).is_dir()]
        plain = self.is_pipeline and not args.variant and not args.device and "controlnet" not in added
        omni = args.backend == "omni"
        if args.backend is None:
            omni = installed and plain and not self.unserved_class
        if self.offload and not omni:
            raise OptionError("The offload flags are vLLM-Omni's, and need --backend omni. Leave them out.")
        return omni

    @property
    def building(self) -> str:
        return f"Importing {'vLLM-Omni' if self.uses_omni else 'the libraries'} and building the model"

    def with_quantization(self, quantization: object, include: Sequence[str] = ()) -> Target:
        """The layers that the old one left out stay out. `include` adds to the option."""
        other = copy.copy(self)
        other.given = dict(self.given)
        if self.given_options.ignore:
            other.given["ignore"] = list(self.given_options.ignore)
        if include:
            other.given["include"] = [*self.given_options.include, *include]
        other.quantization = quantization
        other.given_options = other._parsed_options()
        return other

    def output_file(self, name: str) -> Path:
        path = Path(name).expanduser()
        if path.suffix.lower() != ".png" or not path.parent.is_dir() or path.is_dir():
            raise OptionError(f"{name!r} must be a .png file in a folder that exists.")
        if path.resolve().is_relative_to(self.repository.folder.resolve()):
            raise OptionError(f"{name!r} is inside the model's folder. Choose a file outside it.")
        return path

    def python_line(self, card_budget: int | None) -> str:
        """The `load_pipeline` call that carries out the same load."""
        named = {name: vars(self.args)[name] for name in ("revision", "variant", "dtype", "device")}
        own = {key: value for key, value in self.given.items() if key not in _FOR_THE_SERVER}
        given = {"quantization": self.quantization, **named, **own}
        if self.given_options.trust_remote_code:
            given["trust_remote_code"] = True
        if self.utilization is not None and card_budget is not None:  # Python has no such argument
            given["vram"] = f"{card_budget // MIB}MiB"
        keywords = [f"{name}={value!r}" for name, value in given.items() if value is not None]
        return f"lowvram_init.load_pipeline({', '.join([repr(self.args.model), *keywords])})"

    def serve_command(self) -> list[str]:
        """The `vllm serve` line that carries out the same load."""
        model, quantization = self.args.model, self.quantization
        if model.startswith(("~", "-")):
            model = str(self.file.path if self.file else self.repository.folder)
        words = ["vllm", "serve", model, "--omni", "--load-format", LOAD_FORMAT]
        if quantization is not None:
            words += ["--quantization", quantization if isinstance(quantization, str) else json.dumps(quantization)]
        for name in ("revision", "dtype", "gpu_memory_utilization"):
            value = vars(self.args).get(name)
            if value is not None:
                words += ["--" + name.replace("_", "-"), str(value)]
        words += ["--" + flag.replace("_", "-") for flag in self.offload]
        if self.given_options.trust_remote_code:
            words.append("--trust-remote-code")
        return words + (["--additional-config", json.dumps({LOAD_FORMAT: self.given})] if self.given else [])
