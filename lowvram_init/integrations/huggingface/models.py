"""`from_pretrained`, less the reading: build one model on meta and route its checkpoint's tensors."""

import copy
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import UnsupportedError
from lowvram_init.integrations.huggingface.alterations import alter
from lowvram_init.integrations.huggingface.hub_kernels import drop_hub_kernels
from lowvram_init.model.assembly import BuildContext
from lowvram_init.model.checkpoints import read_whole
from lowvram_init.model.model import WeightSlice
from lowvram_init.system.dtypes import FLOATS, default_dtype


def is_transformers_class(cls: type) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and issubclass(cls, module.PreTrainedModel)


def build_deferred(
    context: BuildContext,
    cls: Any,
    repository: Repository,
    subfolder: str,
    dtype: torch.dtype | None,
    variant: str | None = None,
    **overrides: Any,
) -> nn.Module:
    """Call it inside `Skeleton.building`."""
    checkpoint = context.checkpoints.open(repository, subfolder, variant)
    folder = repository.folder / subfolder
    if is_transformers_class(cls):
        model = _transformers_model(cls, repository, subfolder, checkpoint, dtype, overrides)
        alter(model, checkpoint, repository)
        names = _transformers_names(model, checkpoint)
        if names is None:
            return _load_ordinarily(context, model, repository, subfolder, checkpoint, variant)
    else:
        model = _diffusers_model(cls, repository, subfolder, dtype or stored_dtype(checkpoint), overrides)
        alter(model, checkpoint, repository)
        names = dict(checkpoint)
        model._fix_state_dict_keys_on_load(names)
    _route(context, model, names, folder)
    return model.eval()


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    if any(tensor.is_quantized for tensor in checkpoint.values()):  # its few float32 tensors say nothing
        checkpoint = {name: tensor for name, tensor in checkpoint.items() if tensor.file.trusted}
    floats = [tensor for tensor in checkpoint.values() if tensor.dtype in FLOATS and not tensor.is_quantized]
    return max(floats, key=lambda tensor: tensor.nbytes).dtype if floats else torch.bfloat16


def _diffusers_model(cls: Any, repository: Repository, subfolder: str, dtype: torch.dtype, overrides: Any) -> Any:
    with default_dtype(dtype):
        model = cls.from_config(repository.read_config(repository.folder / subfolder / "config.json"), **overrides)
    model.register_to_config(_name_or_path=repository.name)
    kept = cls._keep_in_fp32_modules or []
    for name, tensor in model.state_dict(keep_vars=True).items():
        _cast(tensor, torch.float32 if set(name.split(".")) & set([kept] if isinstance(kept, str) else kept) else dtype)
    return model


def _transformers_model(
    cls: Any, repository: Repository, subfolder: str, checkpoint: Checkpoint, dtype: torch.dtype | None, overrides: Any
) -> Any:
    from transformers import GenerationConfig, PreTrainedConfig

    folder = repository.folder / subfolder
    stored = repository.read_json(folder / "config.json")  # first, for our error if it is unreadable
    asked = dict(overrides)
    readable = repository.readable_folder / subfolder
    config = overrides.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, overrides = cls.config_class.from_pretrained(readable, return_unused_kwargs=True, **overrides)
    drop_hub_kernels(config, stored, asked)
    config.name_or_path = repository.name
    dtype = dtype or config.dtype or stored_dtype(checkpoint)
    model = cls._from_config(config, dtype=dtype, **{k: v for k, v in overrides.items() if k != "name_or_path"})
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                _cast(tensor, wide)
    _compute_tables_again(model, model)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(readable)
    return model


def _compute_tables_again(module: nn.Module, owner: Any) -> None:
    """As `from_pretrained` does, outside the model's dtype: sines of bfloat16 positions are far off."""
    owner = module if is_transformers_class(type(module)) else owner
    if module._non_persistent_buffers_set and not list(module.parameters(recurse=False)):
        with torch.no_grad():
            owner._init_weights(module)
    for child in module.children():
        _compute_tables_again(child, owner)


def _is_another_tasks_head(model: Any, name: str) -> bool:
    """A layer beside the blocks, which the class does not have."""
    *path, _ = name.split(".")
    for part in path:
        if part.isdigit():
            return False
        if not isinstance(model := getattr(model, part, None), nn.Module):
            return True
    return False


def _cast(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.is_floating_point() and tensor.dtype != dtype:
        tensor.data = tensor.data.to(dtype)


def _transformers_names(model: Any, checkpoint: Checkpoint) -> dict[str, StoredTensor] | None:
    """The checkpoint under the model's names. None where transformers merges or splits tensors as it loads."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    converters = [step for step in conversions if isinstance(step, WeightConverter)]
    state, names = model.state_dict(keep_vars=True), {}
    for key in sorted(checkpoint, key=dot_natural_key):
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if converted is not None and name in state:
            return None
        names[key if name not in state and key in state else name] = checkpoint[key]
    return names


def _load_ordinarily(
    context: BuildContext,
    skeleton: Any,
    repository: Repository,
    subfolder: str,
    checkpoint: Checkpoint,
    variant: str | None,
) -> nn.Module:
    is_replaced = repository.folder / subfolder in context.checkpoints.replaced
    if is_replaced or not all(tensor.is_plain for tensor in checkpoint.values()):
        raise UnsupportedError(
            f"transformers merges the tensors of {type(skeleton).__name__} as it loads them, so they must come "
            "from the model's own folder, unquantized and with no LoRA."
        )
    del context.checkpoints.by_folder[repository.folder / subfolder]  # so that an export copies its files as they are
    for tensor in checkpoint.values():
        tensor.file.fetch()
    with context.skeleton.paused():
        model, found = type(skeleton).from_pretrained(
            repository.readable_folder / subfolder, config=skeleton.config, dtype=skeleton.config.dtype,
            variant=variant, use_safetensors=True, output_loading_info=True,
            use_kernels=False,  # transformers 5.27 downloads kernels from the Hub by default
        )  # fmt: skip
    for name in sorted(found["missing_keys"]):
        context.audit.missing(repository.folder / subfolder, name)
    for name in sorted(checkpoint.keys() & found["unexpected_keys"]):
        context.audit.surplus(checkpoint[name], Path(subfolder).name)
    return model


def _matches(patterns: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _route(context: BuildContext, model: Any, names: dict[str, StoredTensor], folder: Path) -> None:
    state: dict[str, Tensor] = model.state_dict(keep_vars=True)
    sources: dict[Tensor, StoredTensor] = {}
    for name, tensor in state.items():
        if (stored := names.get(name)) is None:
            continue
        if stored.shape != tuple(tensor.shape):
            context.audit.misfit(stored, f"but the model needs {list(tensor.shape)}")
            context.audit.blamed.add(tensor)
        elif tensor in sources and _differ(context, sources[tensor], stored):
            path, _, leaf = name.rpartition(".")  # the config says tied and the file does not: transformers unties
            state[name] = nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype), tensor.requires_grad)
            setattr(model.get_submodule(path), leaf, state[name])
            sources[state[name]] = stored
        else:
            sources.setdefault(tensor, stored)
    for name, tensor in state.items():
        optional = _matches(getattr(model, "_keys_to_ignore_on_load_missing", None), name)
        if tensor not in sources and tensor not in context.audit.blamed and not optional:
            context.audit.missing(folder, name)
            context.audit.blamed.add(tensor)
    # A class that is only a part of the stored model, such as its base, is known to drop the rest.
    stored_classes = getattr(model.config, "architectures", None) or [type(model).__name__]
    parts = None if type(model).__name__ in stored_classes else {name.partition(".")[0] for name in state}
    surplus = sorted(names.keys() - state.keys())
    may_drop = is_transformers_class(type(model)) and not context.audit.blamed & {*state.values()}
    heads = [name for name in surplus if may_drop and _is_another_tasks_head(model, name)]
    if heads:
        context.audit.notes.append(f"{folder.name}: left out {len(heads)} tensors of another task, such as {heads[0]}.")
    for name in (name for name in surplus if name not in heads):
        elsewhere = parts is not None and name.partition(".")[0] not in parts
        if not elsewhere and not _matches(model._keys_to_ignore_on_load_unexpected, name):
            context.audit.surplus(names[name], folder.name)
    for tensor, stored in sources.items():
        if tensor.is_meta:
            context.skeleton.route(tensor, [WeightSlice.whole(stored)])
        elif not context.checkpoints.plan_only:  # a buffer or a parameter that the caller may use at once
            tensor.data = read_whole(stored, isinstance(tensor, nn.Parameter)).to(tensor.dtype)


def _differ(context: BuildContext, one: StoredTensor, other: StoredTensor) -> bool:
    """Judged by their first rows, since a plan reads no whole weight."""
    if context.checkpoints.plan_only and not (one.path.exists() and other.path.exists()):
        return False
    return not torch.equal(*(tensor.read_rows(0, min(tensor.shape[0], 8)).float() for tensor in (one, other)))
