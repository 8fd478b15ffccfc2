"""What a parameter is while its group is off the card: its true shape and dtype, and a way back for whoever uses it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_NEED_NO_VALUES = {
    "__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "element_size",
    "is_floating_point", "is_complex", "is_inference", "get_device", "requires_grad_", "new_empty", "new_zeros",
    "new_ones", "new_full", "new_tensor",
}  # fmt: skip
_VALUE_PROPERTIES = (Tensor.data, Tensor.T, Tensor.mT, Tensor.H, Tensor.mH, Tensor.real)


class Offloaded(Tensor):
    """Mixed into a parameter's class. Any use of its values first brings its group to the card."""

    resident_class: type[Tensor]
    fetch: Callable[[str], bool]  # takes the operator's name, and says whether the values are now there

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_value = any(getattr(func, "__self__", None) is descriptor for descriptor in _VALUE_PROPERTIES)
        if is_value or name not in _NEED_NO_VALUES:
            offloaded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Offloaded)]
            if offloaded and offloaded[0].fetch(name):
                return func(*args, **kwargs)  # which comes back here for any other group's
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


@functools.cache
def _offloaded_class(cls: type) -> type[Tensor]:
    return type(cls.__name__, (Offloaded, cls), {"resident_class": cls})


class Placeholders:
    """One element of each dtype for a whole load: one for each tensor would keep the pages that offloading frees."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._elements: dict[torch.dtype, Tensor] = {}

    def like(self, tensor: Tensor) -> Tensor:
        """NaN, for code that gets past us. A tensor inside another's subclass cannot be watched, so it is empty."""
        dtype = tensor.dtype
        if not isinstance(tensor, nn.Parameter):
            return torch.empty(0, dtype=dtype, device=self._device)
        if dtype not in self._elements:
            value = torch.nan if dtype.is_floating_point else 0
            self._elements[dtype] = torch.full((), value, dtype=dtype, device=self._device)
        return self._elements[dtype].expand(tensor.shape)


def set_placeholder(tensor: Any, placeholder: Tensor, fetch: Callable[[str], bool]) -> None:
    if issubclass(type(tensor), nn.Parameter) and not issubclass(type(tensor), Offloaded):
        vars(tensor)["fetch"] = fetch
        tensor.__class__ = _offloaded_class(tensor.__class__)
    with torch._C.DisableTorchFunctionSubclass():
        tensor.data = placeholder


def set_values(tensor: Any, values: Tensor) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        tensor.data = values
    if issubclass(type(tensor), Offloaded):
        tensor.__class__ = tensor.resident_class
        del vars(tensor)["fetch"]
