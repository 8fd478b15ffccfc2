"""The Python interface."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lowvram_init.integrations.huggingface import pipelines, serving, single
from lowvram_init.integrations.libraries import Explained
from lowvram_init.integrations.single_files import open_configs, open_model, with_components
from lowvram_init.loading.cache import rebuilding_damaged_entries
from lowvram_init.loading.model_loader import Loader
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options, is_source
from lowvram_init.system import device as devices

Source = str | os.PathLike[str]
Sources = Source | Sequence[Source]
Loras = Sequence[Source | Mapping[str, Any]]
Dtype = torch.dtype | str


@Explained()
def load(
    model: Source,
    *,
    subfolder: str | None = None,
    weights: Sources | None = None,
    loras: Loras | None = None,
    quantization: str | Mapping[str, Any] | object | None = None,
    device: str | int | torch.device | None = None,
    dtype: Dtype | None = None,
    revision: str | None = None,
    variant: str | None = None,
    ignore: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    unused: Sequence[str] | None = None,
    kernel: str | None = None,
    cache_dir: Source | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """Load the diffusers or transformers model that a config names, whole, onto one device, in eval mode.

    `model` is a folder or a Hub id, and `weights` a file to take in place of its own. `quantization` is a format's name
    or a torchao config. `device` defaults to the card if there is one, and `dtype` to the checkpoint's own.
    `docs/options.md` describes the rest.
    """
    started = time.perf_counter()
    given: dict[str, Any] = {"ignore": ignore, "include": include, "unused": unused, "kernel": kernel, "loras": loras}
    components = None if weights is None else {Path(subfolder or "").name or "model": weights}
    options = Options.parse(given | {"cache_dir": cache_dir, "components": components}, quantization)
    options = dataclasses.replace(options, trust_remote_code=trust_remote_code is True)
    runtime = RuntimeConfig(devices.resolve(device), Mode.WHOLE)

    def attempt() -> Any:
        built = single.build(open_model(model, revision), options, subfolder or "", dtype, variant)
        loader = Loader(built, options, runtime, started)
        serving.look_after(built, loader.execute(loader.plan()))
        return built.components[0].module

    with _hub_access(local_files_only):
        return rebuilding_damaged_entries(attempt)


@Explained()
def load_pipeline(
    model: Source,
    *,
    base: Source | None = None,
    models_dir: Source | None = None,
    components: Mapping[str, Sources] | None = None,
    loras: Loras | None = None,
    quantization: str | Mapping[str, Any] | object | None = None,
    device: str | int | torch.device | None = None,
    dtype: Dtype | Mapping[str, Dtype] = torch.bfloat16,
    revision: str | None = None,
    variant: str | None = None,
    vram: str | int | None = None,
    ram: str | int | None = None,
    reserve: str | int | None = None,
    size: str | None = None,
    references: int | None = None,
    ignore: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    unused: Sequence[str] | None = None,
    kernel: str | None = None,
    cache_dir: Source | None = None,
    watch: bool = True,
    prompt_cache: bool = True,
    pipeline_class: type | None = None,
    torch_dtype: Dtype | Mapping[str, Dtype] | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
    **named: Any,
) -> Any:
    """Load a diffusers pipeline with as much on the card as fits `vram`, and the rest streamed.

    `model` is a folder, a Hub id or one file of weights. A file takes its configs from `base`, and its encoders and
    VAE from `models_dir`, which default to its family's repository and to the ComfyUI folder around it.

    Other keywords are components, as for `from_pretrained`: each an object, a source of weights, or None. Call the
    result as usual, and leave its placement alone: no `.to()`, and none of diffusers' offload methods.
    """
    started = time.perf_counter()
    sources = {name: value for name, value in named.items() if is_source(value)}
    objects = {name: value for name, value in named.items() if name not in sources}
    given: dict[str, Any] = {"vram": vram, "ram": ram, "reserve": reserve, "size": size, "loras": loras}
    given |= {"ignore": ignore, "include": include, "unused": unused, "kernel": kernel, "cache_dir": cache_dir}
    given["components"] = {**components, **sources} if isinstance(components, Mapping) else components or sources
    given |= {"base": base, "models_dir": models_dir, "prompt_cache": prompt_cache}
    options = Options.parse(given | {"watch": watch, "references": references}, quantization)
    options = dataclasses.replace(options, trust_remote_code=trust_remote_code is True)
    runtime = RuntimeConfig(devices.resolve(device))

    def attempt() -> Any:
        repository, file = open_configs(model, revision, options.base)
        whole = with_components(options, repository, file, settled=objects)
        pipeline, built = pipelines.build(
            repository, whole, torch_dtype or dtype, variant, False, objects, pipeline_class
        )
        loader = Loader(built, whole, runtime, started)
        return serving.wrap_call(pipeline, built, loader.execute(loader.plan()))

    with _hub_access(local_files_only):
        return rebuilding_damaged_entries(attempt)


def _hub_access(local_files_only: bool) -> contextlib.AbstractContextManager[None]:
    if not local_files_only:
        return contextlib.nullcontext()
    from lowvram_init.checkpoint import hub

    return hub.offline()
