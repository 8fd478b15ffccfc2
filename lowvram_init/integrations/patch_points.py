"""All that this loader patches in other libraries, or uses of their private parts."""

import importlib
import importlib.util
import inspect
from importlib import metadata
from pathlib import Path

from lowvram_init.errors import UnsupportedError, first_line, listed

_TESTED_VLLM = {"vllm": "0.32.0", "vllm-omni": "0.32.0rc1"}
_TESTED_HUGGINGFACE = {"diffusers": "0.43.0", "transformers": "5.19.0"}
_DIFFUSION = "vllm_omni.diffusion"
_RUNNER = f"{_DIFFUSION}.worker.diffusion_model_runner"
_LOADER = f"{_DIFFUSION}.model_loader.diffusers_loader"
# module, attribute, and the parameters or fields that we use
PATCH_POINTS: list[tuple[str, str, tuple[str, ...]]] = [
    ("vllm_omni.config.resolver", "resolve_omni_config", ("cli_overrides", "stage_overrides")),
    ("vllm_omni.engine.omni_engine_base", "resolve_omni_config", ()),
    (f"{_DIFFUSION}.data", "OmniDiffusionConfig", (
        "diffusion_model_runner_cls", "additional_config", "enable_cuda_graph_decode", "model",
        "quantization_config", "enforce_eager", "model_config", "custom_pipeline_args", "enable_cpu_offload",
        "enable_layerwise_offload", "diffusion_offload_config",
    )),
    ("vllm_omni.quantization.factory", "register_quantization_override", ("method", "builder")),
    (_RUNNER, "DiffusersPipelineLoader", ()),
    (_RUNNER, "DiffusionModelRunner.load_model", ("memory_pool_context_fn", "load_format", "initialize_lora")),
    (_RUNNER, "DiffusionModelRunner._execute_request_list", ("reqs",)),
    (_RUNNER, "DiffusionModelRunner.execute_stepwise", ("scheduler_output",)),
    (_RUNNER, "DiffusionModelRunner.clear_prompt_embed_cache", ()),
    (f"{_DIFFUSION}.distributed.group_coordinator", "GroupCoordinator.broadcast_object", ("obj", "src")),
    (f"{_DIFFUSION}.request", "OmniDiffusionRequest.is_dummy_run", ()),
    (_LOADER, "DiffusersPipelineLoader._init_from_load_format", ("load_format", "target_device")),
    (_LOADER, "DiffusersPipelineLoader._maybe_fuse_distilled_lora", ("model",)),
    (_LOADER, "DiffusersPipelineLoader._apply_skip_softmax_calibration", ("model",)),
    (_LOADER, "DiffusersPipelineLoader.ComponentSource", ("model_or_path", "subfolder", "prefix")),
    (f"{_DIFFUSION}.registry", "_apply_wan_vae_fastpath_if_enabled", ("model", "od_config")),
    (f"{_DIFFUSION}.registry", "_DIFFUSION_MODELS", ()),
    (f"{_DIFFUSION}.lora.loader", "_prepare_lora_delta", ("compute_device",)),
    (f"{_DIFFUSION}.offloader.config", "ResolvedOffload", ("strategy",)),
    (f"{_DIFFUSION}.offloader.module_collector", "ModuleDiscovery.discover", ()),
    (f"{_DIFFUSION}.worker.diffusion_worker", "DiffusionWorker.sleep", ("level",)),
    (f"{_DIFFUSION}.worker.diffusion_worker", "DiffusionWorker.wake_up", ("tags",)),
]  # fmt: skip
# Attributes of instances, and names in modules that are slow to import: the file must still have them.
MENTIONS: dict[str, tuple[str, ...]] = {
    "vllm_omni/entrypoints/omni_base.py": ("init_timeout", "stage_init_timeout"),
    "vllm_omni/diffusion/hooks/base.py": ("_hook_registry",),
    "vllm_omni/diffusion/offloader/config.py": ("_resolved_diffusion_offload",),
    "vllm_omni/diffusion/models/qwen_image_21/autoencoder_kl_qwenimage21.py": ("_tiled_decode_adaptive",),
    "vllm_omni/diffusion/models/qwen_image_21/pipeline_qwen_image_21.py": ("_prompt_embedding_cache",),
    "vllm_omni/inputs/data.py": ("generator", "width", "height"),
    "vllm/model_executor/layers/linear.py": ("quant_method", "weight_loader"),
}
# The same for the libraries that `load` and `load_pipeline` use without vLLM.
HUGGINGFACE_MENTIONS: dict[str, tuple[str, ...]] = {
    "torch/nn/functional.py": ("scaled_dot_product_attention",),
    "diffusers/models/modeling_utils.py": ("from_pretrained", "_fix_state_dict_keys_on_load", "_keep_in_fp32_modules"),
    "diffusers/loaders/single_file_model.py": ("SINGLE_FILE_LOADABLE_CLASSES", "checkpoint_mapping_fn"),
    "diffusers/pipelines/pipeline_utils.py": ("register_modules", "from_pipe", "_reset_stateful_cache"),
    "torch/_dynamo/eval_frame.py": ("_torchdynamo_orig_callable",),
    "torch/nn/modules/module.py": ("_compiled_call_impl", "_call_impl"),
    "peft/tuners/lora/layer.py": ("merge", "unmerge", "merged_adapters", "lora_variant", "lora_bias"),
    "diffusers/utils/dynamic_modules_utils.py": ("get_class_in_module",),
    "transformers/dynamic_module_utils.py": ("get_class_in_module",),
    "transformers/configuration_utils.py": ("name_or_path", "_attn_implementation", "_experts_implementation"),
    "transformers/modeling_utils.py": (
        "from_pretrained", "_from_config", "_get_dtype_plan", "_keys_to_ignore_on_load_missing",
        "_keys_to_ignore_on_load_unexpected", "generation_config", "_init_weights", "save_pretrained",
    ),
}  # fmt: skip


def installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def moved() -> list[str]:
    return [*_moved_attributes(), *_lost_mentions(MENTIONS | HUGGINGFACE_MENTIONS)]


def _moved_attributes() -> list[str]:
    problems = []
    for module, path, parameters in PATCH_POINTS:
        try:
            found = importlib.import_module(module)
        except Exception as error:  # a broken install raises anything
            problems.append(f"{module} cannot be imported ({first_line(error)})")
            continue
        try:
            for name in path.split("."):
                found = getattr(found, name)
        except (ImportError, AttributeError):
            problems.append(f"{module}.{path} is gone")
            continue
        have = inspect.signature(found).parameters if parameters else {}  # type: ignore[arg-type]
        problems += [f"{module}.{path} no longer takes {name}" for name in parameters if name not in have]
    return problems


def _lost_mentions(mentions: dict[str, tuple[str, ...]]) -> list[str]:
    problems = []
    for file, names in mentions.items():
        if (text := _source_text(file)) is not None:  # an optional package, such as peft, may be absent
            problems += [f"{file} no longer has {name}" for name in names if name not in text]
    return problems


def lacks_pipeline(name: str) -> bool:
    """Whether the installed vLLM-Omni has no pipeline of this name. By its text, since importing it takes long."""
    texts = [_source_text(f"vllm_omni/diffusion/{file}") for file in ("registry.py", "data.py")]
    return all(text and f'"{name}"' not in text for text in texts)


def is_in_diffusers(name: str) -> bool:
    return f'"{name}"' in (_source_text("diffusers/__init__.py") or "")


def _source_text(file: str) -> str | None:
    """None where its package is not installed, and empty where that has no such file."""
    package = importlib.util.find_spec(file.partition("/")[0])
    if package is None or package.origin is None:
        return None
    path = Path(package.origin).parents[1] / file
    return path.read_text(encoding="utf-8") if path.exists() else ""


def refusal(problems: list[str], versions: dict[str, str] = _TESTED_VLLM) -> UnsupportedError:
    here = " and ".join(f"{name} {installed(name)}" for name in versions)
    tested = " ".join(f"{name}=={version}" for name, version in versions.items())
    return UnsupportedError(
        f"lowvram-init {installed('lowvram-init')} cannot work with {here}:{listed(problems)}\n"
        f"Upgrade lowvram-init, or install {tested}."
    )


def check() -> None:
    if problems := moved():
        raise refusal(problems)


def check_huggingface() -> None:
    if problems := _lost_mentions(HUGGINGFACE_MENTIONS):
        raise refusal(problems, _TESTED_HUGGINGFACE)
