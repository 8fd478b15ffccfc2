"""`fuse_lora` on a quantized layer: the LoRA becomes the layer's own low-rank branch, and nothing is rounded."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.quant.linear import BRANCH, QuantizedLinear


@functools.cache
def install() -> None:
    """PEFT offers no way in, so we watch for its wrappers being put around our layers."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


class _Method:
    """Bound weakly: in a cycle, an unloaded adapter would stay on the card until the collector runs."""

    def __init__(self, function: Callable[..., None], wrapper: nn.Module) -> None:
        self._function, self._wrapper = function, weakref.ref(wrapper)
        self.__signature__ = inspect.signature(functools.partial(function, None))  # diffusers looks for adapter_names

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._function(self._wrapper(), *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Method, (self._function, self._wrapper())  # so that a copy is bound to the copy


def _on_registration(wrapper: nn.Module, name: str, layer: nn.Module | None) -> None:
    is_lora = type(wrapper).__module__ == "peft.tuners.lora.layer"
    if is_lora and name == "base_layer" and isinstance(layer, QuantizedLinear):
        vars(wrapper)["merge"] = _Method(_merge, wrapper)
        vars(wrapper)["unmerge"] = _Method(_unmerge, wrapper)


def _merge(wrapper: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    names = wrapper.active_adapters if adapter_names is None else adapter_names
    names = [name for name in names if name in wrapper.lora_A and name not in wrapper.merged_adapters]
    if variants := [name for name in names if name in wrapper.lora_variant]:
        raise UnsupportedError(
            f"The adapter {variants[0]!r} is not a plain LoRA, so leave it unfused. It works as it is."
        )
    layer = wrapper.base_layer
    for name in names:
        down, up = wrapper.lora_A[name].weight.data, wrapper.lora_B[name].weight.data * wrapper.scaling[name]
        if safe_merge and not (down.isfinite().all() and up.isfinite().all()):
            raise CheckpointError(f"The adapter {name!r} holds NaN or infinity. Unload it.")
        if wrapper.lora_bias[name]:
            layer.bias.data += wrapper.lora_B[name].bias * wrapper.scaling[name]
        before = [layer._parameters.get(own) for own in BRANCH]
        vars(wrapper).setdefault("earlier_branches", []).append(before)
        _set_branch(layer, _joined(before[0], down, dim=0), _joined(before[1], up, dim=1))
        wrapper.merged_adapters.append(name)


def _unmerge(wrapper: Any) -> None:
    while wrapper.merged_adapters:
        name = wrapper.merged_adapters.pop()
        if wrapper.lora_bias[name]:
            wrapper.base_layer.bias.data -= wrapper.lora_B[name].bias * wrapper.scaling[name]
        _set_branch(wrapper.base_layer, *wrapper.earlier_branches.pop())


def _joined(before: Tensor | None, added: Tensor, dim: int) -> nn.Parameter:
    values = added.clone() if before is None else torch.cat([before, added.to(before.dtype)], dim)
    return nn.Parameter(values, requires_grad=False)


def _set_branch(layer: nn.Module, *parameters: nn.Parameter | None) -> None:
    for name, parameter in zip(BRANCH, parameters, strict=True):
        layer.register_parameter(name, parameter)
