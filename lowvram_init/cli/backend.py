"""Build a command's model through the backend that was chosen for it."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from lowvram_init.checkpoint.remote import sampling_settings
from lowvram_init.cli.commands.target import Target
from lowvram_init.cli.status import status
from lowvram_init.integrations.huggingface import pipelines, single
from lowvram_init.integrations.omni import entry, in_process
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.loading.model_loader import Loader
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.loading.sizing import take_inventory
from lowvram_init.planning.inventory import Inventory
from lowvram_init.planning.layouts import Mode
from lowvram_init.system import device as devices


def import_worker(target: Target) -> None:
    """A backend's platform plugins may bring the card itself."""
    if target.uses_omni and "vllm_omni.diffusion.worker" not in sys.modules:
        with status("Importing vLLM-Omni"):
            in_process.import_worker()


def device(target: Target) -> torch.device:
    import_worker(target)
    return devices.resolve(target.args.device)


def omni_config(target: Target, stock: bool = False) -> dict[str, Any]:
    config: dict[str, Any] = {"dtype": target.dtype or torch.bfloat16, "enforce_eager": True, **target.offload}
    config["quantization_config"] = entry.in_upstream_form(target.quantization)
    config["trust_remote_code"] = target.options.trust_remote_code
    if not stock:
        config["additional_config"] = {
            LOAD_FORMAT: target.given_for_the_repository,
            entry.UTILIZATION_KEY: target.utilization,
        }
    return config


@contextlib.contextmanager
def prepared(target: Target, plan_only: bool = False) -> Iterator[tuple[Any, Loader, LoadPlan]]:
    """The skeleton, the loader that would fill it, and its plan."""
    with contextlib.ExitStack() as held:
        with status(target.building):
            if target.uses_omni:
                worker = held.enter_context(in_process.open_worker(target.repository, **omni_config(target)))
                prepared = in_process.prepare(worker, plan_only)
            else:
                prepared = _prepared_by_diffusers(target, plan_only)
        yield prepared


def _prepared_by_diffusers(target: Target, plan_only: bool) -> tuple[Any, Loader, LoadPlan]:
    started, repository, variant = time.perf_counter(), target.repository, target.args.variant
    if target.is_pipeline:
        built, model = pipelines.build(repository, target.options, target.dtype or torch.bfloat16, variant, plan_only)
    else:
        model = single.build(repository, target.options, target.subfolder, target.dtype, variant, plan_only)
        built = model.components[0].module
    runtime = RuntimeConfig(device(target), Mode.FIT if target.is_pipeline else Mode.WHOLE, plan_only=plan_only)
    loader = Loader(model, target.options, runtime, started)
    return built, loader, loader.plan()


def inventory(target: Target) -> Inventory:
    with sampling_settings(), prepared(target, plan_only=True) as (_, loader, planned):
        return planned.inventory or take_inventory(planned.skeleton, loader.options, loader.runtime)
