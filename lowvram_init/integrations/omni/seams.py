"""The places in vLLM-Omni that this loader leans on."""

import importlib
import inspect
from importlib import metadata

from lowvram_init.errors import UnsupportedError, listed

TESTED = {"vllm": "0.32.0", "vllm-omni": "0.32.0rc1"}
_DIFFUSION = "vllm_omni.diffusion"
_RUNNER = f"{_DIFFUSION}.worker.diffusion_model_runner"
_LOADER = f"{_DIFFUSION}.model_loader.diffusers_loader"
# module, attribute, and the parameters or fields that we use
SEAMS: list[tuple[str, str, tuple[str, ...]]] = [
    ("vllm_omni.config.resolver", "resolve_omni_config", ("cli_overrides", "stage_overrides")),
    ("vllm_omni.engine.omni_engine_base", "resolve_omni_config", ()),
    (f"{_DIFFUSION}.data", "OmniDiffusionConfig", (
        "diffusion_model_runner_cls", "additional_config", "enable_cuda_graph_decode", "pin_cpu_memory",
    )),
    (_RUNNER, "DiffusersPipelineLoader", ()),
    (_RUNNER, "DiffusionModelRunner.load_model", ("memory_pool_context_fn", "load_format", "initialize_lora")),
    (_RUNNER, "DiffusionModelRunner._execute_request_list", ("reqs",)),
    (_RUNNER, "DiffusionModelRunner.execute_stepwise", ("scheduler_output",)),
    (_LOADER, "DiffusersPipelineLoader._init_from_load_format", ("load_format", "target_device")),
    (_LOADER, "DiffusersPipelineLoader._maybe_fuse_distilled_lora", ("model",)),
    (_LOADER, "DiffusersPipelineLoader._apply_skip_softmax_calibration", ("model",)),
    (_LOADER, "DiffusersPipelineLoader.ComponentSource", ("model_or_path", "subfolder", "prefix")),
    (f"{_DIFFUSION}.registry", "_apply_wan_vae_fastpath_if_enabled", ("model", "od_config")),
    (f"{_DIFFUSION}.lora.loader", "_prepare_lora_delta", ("compute_device",)),
    (f"{_DIFFUSION}.offloader.config", "ResolvedOffload", ("strategy", "pin_memory")),
    (f"{_DIFFUSION}.offloader.module_collector", "ModuleDiscovery.discover", ()),
    (f"{_DIFFUSION}.offloader.offload_plan", "OffloadPlan", ("encoder_block_attrs",)),
    (f"{_DIFFUSION}.offloader.sequential_backend", "SequentialOffloadHook._move_params", ("target_device",)),
    (f"{_DIFFUSION}.worker.diffusion_worker", "DiffusionWorker.sleep", ("level",)),
    (f"{_DIFFUSION}.worker.diffusion_worker", "DiffusionWorker.wake_up", ("tags",)),
]  # fmt: skip


def installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def moved() -> list[str]:
    problems = []
    for module, path, parameters in SEAMS:
        try:
            found = importlib.import_module(module)
            for name in path.split("."):
                found = getattr(found, name)
        except (ImportError, AttributeError):
            problems.append(f"{module}.{path} is gone")
            continue
        have = inspect.signature(found).parameters if parameters else {}  # type: ignore[arg-type]
        problems += [f"{module}.{path} no longer takes {name}" for name in parameters if name not in have]
    return problems


def refusal(problems: list[str]) -> UnsupportedError:
    here = " and ".join(f"{name} {installed(name)}" for name in TESTED)
    tested = " ".join(f"{name}=={version}" for name, version in TESTED.items())
    return UnsupportedError(
        f"lowvram-init {installed('lowvram-init')} cannot work with {here}:{listed(problems)}\n"
        f"Upgrade lowvram-init, or install {tested}."
    )


def check() -> None:
    if problems := moved():
        raise refusal(problems)
