"""Run any constructor with its parameters on the meta device. Buffers and computed tables stay real."""

from __future__ import annotations

import contextlib
import re
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lowvram_init.errors import CheckpointError
from lowvram_init.model.model import WeightSlice
from lowvram_init.system.patching import patched

_CASTS = {"to", "cuda", "cpu", "float", "half", "bfloat16", "contiguous", "detach", "__get__"}
_SHAPE_ONLY = {"__set__", "requires_grad_", "empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros"}
_NO_TENSORS = (int, torch.Size, torch.dtype, torch.device, type(None))  # what most calls return
_ABOUT_META = re.compile(r"\bmeta\b|set_data", re.IGNORECASE)
_building = threading.RLock()  # the patches are process-wide


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, also to and from meta. The object, its class and its attributes stay."""
    grad = tensor.requires_grad and data.is_floating_point()
    replacement = Tensor._make_subclass(type(tensor), data.detach(), grad)
    vars(replacement).update(vars(tensor))
    torch.utils.swap_tensors(tensor, replacement)


def replace_layer(owner: nn.Module, name: str, layer: nn.Module) -> None:
    """The old layer gives up its parameters. vLLM's point back to their layer, which would then be loaded too."""
    for module in owner.get_submodule(name).modules():
        module._parameters.clear()
    owner.set_submodule(name, layer)


def is_in_place(operator: str) -> bool:
    return operator.endswith("_") and not operator.endswith("__")


def needs_real_tensors(error: BaseException) -> bool:
    """Whether PyTorch raised it because a tensor was on the meta device. Only the text tells."""
    return _ABOUT_META.search(str(error)) is not None


class Skeleton(TorchFunctionMode):
    """One construction. Parameters are numbered as they are registered, so a second one can keep some `real`."""

    def __init__(self, real: Container[int] = ()) -> None:
        super().__init__()
        self.real = real
        self.numbers: dict[Tensor, int] = {}
        self.slices: dict[Tensor, list[WeightSlice]] = {}
        self.needed: set[int] = set()  # routed parameters whose values the constructor used
        self.written: set[int] = set()  # deferred parameters that it copied values into
        self.is_paused = False
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        thread = threading.get_ident()

        def on_register(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if threading.get_ident() == thread and not self.is_paused:
                self.modules.add(module)
                self._defer(parameter)

        # A graph, such as a weight norm's, would hold parameters whose data must be replaced.
        with _building, torch.device("cpu"), torch.no_grad(), patched(torch, "load", _refuse_pickle), self:
            hook = nn.modules.module.register_module_parameter_registration_hook(on_register)
            try:
                yield
            finally:
                hook.remove()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a part that another loader fills, on the host."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def route(self, tensor: Tensor, slices: list[WeightSlice]) -> None:
        """Say where a deferred parameter's values will come from."""
        self.slices[tensor] = slices
        vars(tensor.untyped_storage())["routed"] = True

    def _defer(self, parameter: nn.Parameter) -> None:
        if parameter in self.numbers:
            return
        number = self.numbers[parameter] = len(self.numbers)
        if number not in self.real:
            with torch._C.DisableTorchFunction():  # Watching these calls too would slow the whole construction.
                shape, stride = parameter.shape, parameter.stride()
                replace_data(parameter, torch.empty_strided(shape, stride, dtype=parameter.dtype, device="meta"))
                _tags(parameter)["number"] = number
        elif not parameter.is_meta:
            parameter.data = parameter.data.cpu()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        if self.is_paused or not isinstance(first, Tensor | list | tuple):
            return func(*args, **kwargs)
        if isinstance(first, Tensor) and (first.is_meta or isinstance(first, nn.Parameter)):
            return self._on_parameter(func, name, first, args, kwargs)
        return self._watched(func, name, args, kwargs)

    def _on_parameter(
        self, func: Callable[..., Any], name: str, parameter: Tensor, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name in ("cuda", "cpu"):
            return parameter
        if name == "to":
            return self._watched(func, name, (parameter,), _without_move(args[1:], kwargs))
        # `Module.to` keeps a parameter's identity, and so its ties, only where `.data` can be assigned.
        if name == "_has_compatible_shallow_copy_type":
            return True
        if not parameter.is_meta:
            return self._watched(func, name, args, kwargs)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._assign(parameter, args[1])
        if name == "empty_like":  # how a model that built itself on meta allocates parameters, to register them
            return func(*args, **kwargs | {"device": "cpu"})
        if is_in_place(name) and name not in _SHAPE_ONLY:
            return self._skip_write(name, parameter)
        return self._watched(func, name, args, kwargs)

    def _skip_write(self, name: str, parameter: Tensor) -> Tensor:
        """Most are initialisers: there is nothing to do, and meta kernels are slow to import."""
        if _tags(parameter).get("routed"):
            self._note(self.needed, parameter)
        elif name == "copy_":
            self._note(self.written, parameter)
        return parameter

    def _watched(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run it, and note the stored parameters whose values went into the result."""
        result = func(*args, **kwargs)
        if isinstance(result, _NO_TENSORS):
            return result
        if isinstance(result, Tensor) and result.is_meta and name in _CASTS:
            _tags(result).update(_tags(args[0]))
        elif name not in _SHAPE_ONLY and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor) and leaf.is_meta and _tags(leaf).get("routed"):
                    self._note(self.needed, leaf)
        return result

    def _assign(self, parameter: Tensor, data: Tensor) -> None:
        if data is not parameter:
            replace_data(parameter, data if data.is_meta else data.cpu())
        if not data.is_meta:
            self.slices.pop(parameter, None)

    def number_of(self, tensor: Tensor) -> int | None:
        return self.numbers.get(tensor, _tags(tensor).get("number"))

    def _note(self, numbers: set[int], tensor: Tensor) -> None:
        if (number := self.number_of(tensor)) is not None:
            numbers.add(number)


def _without_move(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Tensor.to`, less any real device: the plan decides where parameters go."""
    parse: Any = torch._C._nn._parse_to
    device, dtype, _, layout = parse(*args, **{key: value for key, value in kwargs.items() if key != "copy"})
    meta = device if device is not None and device.type == "meta" else None
    return {"device": meta, "dtype": dtype, "memory_format": layout or torch.preserve_format}


def _tags(tensor: Tensor) -> dict[str, Any]:
    """Tags sit on the storage, so that `.data` and views of a parameter carry them too."""
    return vars(tensor.untyped_storage())


def _refuse_pickle(file: object, *args: object, **kwargs: object) -> NoReturn:
    raise CheckpointError(
        f"The model asks to unpickle {getattr(file, 'name', file)}. A pickle can run code, so lowvram never opens one. "
        "Use a safetensors release of the model, or the stock loader."
    )
