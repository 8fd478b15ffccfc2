"""PyTorch's older weight norm keeps its result as an attribute, which would be left on the meta device or the card."""

import functools
from collections.abc import Iterable
from typing import Any, cast

from torch import nn
from torch.nn.utils.weight_norm import WeightNorm


def compute_normed_weights_on_use(modules: Iterable[nn.Module]) -> None:
    """A property takes the place of the attribute and its hook. The parameters stay as checkpoints name them."""
    for module in list(modules):
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, WeightNorm):
                del module._forward_pre_hooks[key], vars(module)[hook.name]
                module.__class__ = _normed_class(cast(type, type(module)), hook.name, hook.dim)


@functools.cache
def _normed_class(cls: type, name: str, dim: int) -> Any:
    members = {name: property(WeightNorm(name, dim).compute_weight), "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)
