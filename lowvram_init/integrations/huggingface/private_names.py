"""What `load` and `load_pipeline` patch or use in other libraries, by file. The file must still have each name."""

HUGGINGFACE_MENTIONS: dict[str, tuple[str, ...]] = {
    "torch/nn/functional.py": ("scaled_dot_product_attention",),
    "diffusers/models/modeling_utils.py": ("from_pretrained", "_fix_state_dict_keys_on_load", "_keep_in_fp32_modules"),
    "diffusers/loaders/single_file_model.py": ("SINGLE_FILE_LOADABLE_CLASSES", "checkpoint_mapping_fn"),
    "diffusers/pipelines/pipeline_utils.py": (
        "register_modules", "from_pipe", "_reset_stateful_cache", "maybe_raise_or_warn",
    ),
    "torch/_dynamo/eval_frame.py": ("_torchdynamo_orig_callable",),
    "torch/nn/modules/module.py": (
        "_compiled_call_impl", "_call_impl", "_forward_hooks", "_forward_pre_hooks", "_global_forward_hooks",
        "_global_forward_pre_hooks",
    ),
    "peft/tuners/lora/layer.py": ("merge", "unmerge", "merged_adapters", "lora_variant", "lora_bias"),
    "diffusers/utils/import_utils.py": ("DummyObject", "_backends"),
    "diffusers/utils/dynamic_modules_utils.py": ("get_class_in_module",),
    "transformers/dynamic_module_utils.py": ("get_class_in_module",),
    "transformers/configuration_utils.py": ("name_or_path", "_attn_implementation", "_experts_implementation"),
    "transformers/modeling_utils.py": (
        "from_pretrained", "_from_config", "_get_dtype_plan", "_keys_to_ignore_on_load_missing",
        "_keys_to_ignore_on_load_unexpected", "generation_config", "_init_weights", "save_pretrained",
    ),
}  # fmt: skip
