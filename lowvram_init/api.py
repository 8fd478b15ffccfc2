"""The Python interface."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowvram_init import device as devices
from lowvram_init.assembly import Shelf
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.hosts.huggingface import pipelines, single
from lowvram_init.loading import Load, Setting
from lowvram_init.options import Options
from lowvram_init.plan import Mode


def load(
    model: str | os.PathLike[str],
    *,
    subfolder: str | None = None,
    quantization: str | Mapping[str, Any] | object | None = None,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    ignore: Sequence[str] | None = None,
    unused: Sequence[str] | None = None,
    kernel: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Load the diffusers or transformers model that a config names, whole, onto one device, in eval mode.

    `model` is a folder or a Hub id. `quantization` is "fp8", "int8" or a torchao config. `device` defaults to the card
    if there is one, and `dtype` to the checkpoint's own. `docs/options.md` describes the rest.
    """
    started = time.perf_counter()
    options = Options.parse(
        {"ignore": ignore, "unused": unused, "kernel": kernel, "cache_dir": cache_dir}, quantization
    )
    setting = Setting(devices.resolve(device), Mode.WHOLE)
    built = single.build(Shelf(Repository(model, revision)), options, subfolder or "", dtype, variant)
    Load(built, options, setting, started).run()
    return built.components[0].module


def load_pipeline(
    model: str | os.PathLike[str],
    *,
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
    unused: Sequence[str] | None = None,
    kernel: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Load a diffusers pipeline with as much on the card as fits `vram`, and the rest streamed.

    Call the result as usual, and leave its placement alone: no `.to()`, and none of diffusers' offload methods.
    """
    started = time.perf_counter()
    given = {"vram": vram, "ram": ram, "reserve": reserve, "size": size, "ignore": ignore, "unused": unused}
    options = Options.parse(given | {"kernel": kernel, "cache_dir": cache_dir}, quantization)
    setting = Setting(devices.resolve(device))
    pipeline, built = pipelines.build(Shelf(Repository(model, revision)), options, dtype, variant)
    return pipelines.attend(pipeline, Load(built, options, setting, started).run())
