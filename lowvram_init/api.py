"""The Python interface."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lowvram_init.integrations.huggingface import pipelines, single
from lowvram_init.integrations.single_files import open_model
from lowvram_init.loading.loader import Loader
from lowvram_init.loading.planner import RuntimeConfig
from lowvram_init.planning.options import Options
from lowvram_init.planning.plan import Mode
from lowvram_init.system import device as devices

Source = str | os.PathLike[str]
Sources = Source | Sequence[Source]


def load(
    model: str | os.PathLike[str],
    *,
    subfolder: str | None = None,
    weights: Sources | None = None,
    quantization: str | Mapping[str, Any] | object | None = None,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    ignore: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    unused: Sequence[str] | None = None,
    kernel: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Load the diffusers or transformers model that a config names, whole, onto one device, in eval mode.

    `model` is a folder or a Hub id, and `weights` a file to take in place of its own. `quantization` is a format's name
    or a torchao config. `device` defaults to the card if there is one, and `dtype` to the checkpoint's own.
    `docs/options.md` describes the rest.
    """
    started = time.perf_counter()
    given: dict[str, Any] = {"ignore": ignore, "include": include, "unused": unused, "kernel": kernel}
    components = None if weights is None else {Path(subfolder or "").name or "model": weights}
    options = Options.parse(given | {"cache_dir": cache_dir, "components": components}, quantization)
    runtime = RuntimeConfig(devices.resolve(device), Mode.WHOLE)
    built = single.build(open_model(model, revision), options, subfolder or "", dtype, variant)
    loader = Loader(built, options, runtime, started)
    loader.execute(loader.plan())
    return built.components[0].module


def load_pipeline(
    model: str | os.PathLike[str],
    *,
    components: Mapping[str, Sources] | None = None,
    quantization: str | Mapping[str, Any] | object | None = None,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
    revision: str | None = None,
    variant: str | None = None,
    vram: str | int | None = None,
    ram: str | int | None = None,
    reserve: str | int | None = None,
    size: str | None = None,
    ignore: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    unused: Sequence[str] | None = None,
    kernel: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Load a diffusers pipeline with as much on the card as fits `vram`, and the rest streamed.

    Call the result as usual, and leave its placement alone: no `.to()`, and none of diffusers' offload methods.
    """
    started = time.perf_counter()
    given = {"vram": vram, "ram": ram, "reserve": reserve, "size": size, "ignore": ignore, "include": include}
    options = Options.parse(
        given | {"unused": unused, "kernel": kernel, "cache_dir": cache_dir, "components": components}, quantization
    )
    runtime = RuntimeConfig(devices.resolve(device))
    pipeline, built = pipelines.build(open_model(model, revision), options, dtype, variant)
    loader = Loader(built, options, runtime, started)
    return pipelines.wrap_call(pipeline, loader.execute(loader.plan()))
