"""What this loader patches in vLLM and vLLM-Omni, and the private names of theirs that it uses."""

_DIFFUSION = "vllm_omni.diffusion"
_RUNNER = f"{_DIFFUSION}.worker.diffusion_model_runner"
_ENGINE = f"{_DIFFUSION}.diffusion_engine"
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
    (_ENGINE, "get_diffusion_pre_process_func", ("od_config",)),
    (_ENGINE, "supports_request_cancellation", ("od_config",)),
    (f"{_DIFFUSION}.cancellation", "check_request_cancellation", ()),
    (_ENGINE, "_resolve_custom_pipeline_cls", ("custom_pipeline_args",)),
    (_ENGINE, "DiffusionModelRegistry._try_load_model_cls", ()),
    (f"{_DIFFUSION}.request", "OmniDiffusionRequest", ("prompt", "batch_compatibility_key", "cancellation_signal")),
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
    "vllm_omni/entrypoints/cli/serve.py": ("OmniServeCommand", "validate", "model_tag"),
    "vllm_omni/diffusion/hooks/base.py": ("_hook_registry",),
    "vllm_omni/diffusion/offloader/config.py": ("_resolved_diffusion_offload",),
    "vllm_omni/diffusion/models/qwen_image_21/autoencoder_kl_qwenimage21.py": ("_tiled_decode_adaptive",),
    "vllm_omni/diffusion/models/qwen_image_21/pipeline_qwen_image_21.py": ("_prompt_embedding_cache",),
    "vllm_omni/inputs/data.py": (
        "generator", "width", "height", "seed", "num_inference_steps", "num_outputs_per_prompt", "extra_args",
        "lora_request",
    ),
    "vllm_omni/entrypoints/async_omni.py": ("generate", "sleep"),
    "vllm_omni/entrypoints/openai/api_server.py": ("serve_http", "diffusion_engine", "images", "served_model_name"),
    "vllm_omni/diffusion/worker/diffusion_model_runner.py": ("supports_request_cancellation",),
    "vllm_omni/diffusion/models/flux/pipeline_flux.py": ("_current_timestep", "_num_timesteps"),
    "fastapi/routing.py": ("app", "request_response"),
    "vllm/model_executor/layers/linear.py": ("quant_method", "weight_loader"),
}  # fmt: skip
