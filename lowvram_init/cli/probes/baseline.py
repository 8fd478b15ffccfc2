"""What `measure --baseline` compares with where there is no vLLM-Omni: `from_pretrained`, then `.to(device)`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowvram_init.checkpoint.shards import variants
from lowvram_init.cli import backend
from lowvram_init.cli.commands.target import Target
from lowvram_init.integrations.huggingface import pipelines, single
from lowvram_init.integrations.huggingface.models import stored_dtype
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.system.phases import phase


def classes(target: Target) -> dict[str, Any]:
    """By subfolder."""
    if target.is_pipeline:
        return pipelines.component_classes(target.repository, target.options.trust_remote_code)[1]
    checkpoints, trusted = CheckpointSet(target.repository), target.options.trust_remote_code
    return {target.subfolder: single.model_class(checkpoints, target.subfolder, target.args.variant, trusted)}


def load(target: Target) -> dict[str, nn.Module]:
    """Unquantized: these libraries have no quantization by our names."""
    repository, modules = target.repository, {}
    for subfolder, cls in classes(target).items():
        name = Path(subfolder).name or "model"
        variant = target.args.variant if target.args.variant in variants(repository.names(subfolder)) else None
        checkpoint = CheckpointSet(repository).open(repository, subfolder, variant)
        dtype = target.dtype or (torch.bfloat16 if target.is_pipeline else stored_dtype(checkpoint))
        with phase(f"load.{name}"):
            folder = repository.readable_folder / subfolder
            model = cls.from_pretrained(folder, dtype=dtype, variant=variant, use_safetensors=True)
            modules[name] = model.to(backend.device(target))
    return modules
