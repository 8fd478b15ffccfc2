"""The names and shapes of a model's tensors, from its config alone."""

import functools
import importlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

Shapes = Mapping[str, tuple[int, ...]]


class Expected(NamedTuple):
    """What a model asks of its file."""

    shapes: Shapes
    tied: Mapping[str, str]  # A file needs only one tensor of each pair.
    optional: tuple[str, ...]  # These patterns match tensors that may be missing or surplus.

    @classmethod
    def by(cls, model: nn.Module) -> "Expected":
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        missing = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
        surplus = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return cls(shapes, dict(getattr(model, "all_tied_weights_keys", {})), (*missing, *surplus))


def skeleton(class_name: str, config: Mapping[str, Any]) -> nn.Module | None:
    """None where the class is not installed."""
    from accelerate import init_empty_weights

    from_diffusers = "_class_name" in config
    cls = getattr(importlib.import_module("diffusers" if from_diffusers else "transformers"), class_name, None)
    if cls is None and class_name.startswith("LTX2"):
        cls = getattr(importlib.import_module("diffusers.pipelines.ltx2"), class_name, None)
    if cls is None:
        return None
    settings = json.loads(json.dumps({key: value for key, value in config.items() if key != "quantization_config"}))
    with torch.random.fork_rng(devices=[]), init_empty_weights():
        return cls.from_config(settings) if from_diffusers else cls(cls.config_class.from_dict(settings))


def expected_of(class_name: str, config: Mapping[str, Any]) -> Expected | None:
    return _expected_of(class_name, json.dumps(config))


@functools.lru_cache(maxsize=16)
def _expected_of(class_name: str, config: str) -> Expected | None:
    model = skeleton(class_name, json.loads(config))
    return None if model is None else Expected.by(model)
