"""Layers whose weights are held in a format."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowvram_init.quant.kernels.base import Kernel
from lowvram_init.system.lazy_tensor import LazyTensor

BRANCH = ("branch_down", "branch_up")  # a low-rank change beside a weight that must not be rounded again
_READ_ONLY = (
    "This weight is quantized, so it can be read but not changed. Use the loras option, fuse_lora, or a new parameter "
    "in its place; or keep the layer unquantized, with ignore."
)


class QuantizedParameter(NamedTuple):
    """How one of a layer's parameters is held."""

    kernel: Kernel
    names: tuple[str, ...]  # the plain parameters that hold it, its own name first
    like: Tensor  # on the meta device: its true shape and dtype


def with_branch(output: Tensor, x: Tensor, layer: nn.Module) -> Tensor:
    down, up = (layer._parameters.get(name) for name in BRANCH)
    return output if down is None or up is None else output + F.linear(F.linear(x, down.to(x.dtype)), up.to(x.dtype))


class QuantizedLayer(nn.Module):
    """`parameters()` and `state_dict()` give the format's tensors, which any offloader can move.

    The attribute gives the weight's values, decoded when they are used, so the layer's own code works unchanged.
    """

    quantized: dict[str, QuantizedParameter]

    def stored(self, name: str = "weight") -> list[Tensor]:
        return [cast(Tensor, self._parameters[own]) for own in self.quantized[name].names]

    def __getattr__(self, name: str) -> Any:
        # accelerate's hooks move parameters through their attributes, and must get the stored ones.
        if name in self.__dict__.get("quantized", ()) and "_old_forward" not in self.__dict__:
            return self._decoded(name) if torch.compiler.is_compiling() else self._lazily_decoded(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("quantized", ()):
            if getattr(value, "held_in", None) is self._parameters[name]:  # tying it again
                return
            if isinstance(value, nn.Parameter) and value.is_floating_point():
                for own in (*self.quantized.pop(name).names[1:], *BRANCH):
                    self._parameters.pop(own, None)
        super().__setattr__(name, value)

    def _decoded(self, name: str) -> Tensor:
        kernel, _, like = self.quantized[name]
        values = kernel.format.decode_layer(self.stored(name), like.shape[-1], like.dtype).view(like.shape)
        down, up = (self._parameters.get(own) for own in BRANCH)
        return values if down is None or up is None else values + up.to(like.dtype) @ down.to(like.dtype)

    def _lazily_decoded(self, name: str) -> Tensor:
        (kernel, _, like), codes = self.quantized[name], self.stored(name)[0]
        lazy = LazyTensor.like(like, codes.device, lambda: self._decoded(name), _READ_ONLY)
        vars(lazy).update(_is_param=True, held_in=codes)

        def expert(index: int) -> Tensor:
            rows = slice(index * like.shape[1], (index + 1) * like.shape[1])
            return kernel.format.decode([tensor[rows] for tensor in self.stored(name)], like.dtype)

        lazy.compute_row = expert if like.dim() == 3 else None
        return lazy

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `model.half()` would flush small scales to zero. It leaves integers alone.
        held = {own: self._parameters[own] for parameter in self.quantized.values() for own in parameter.names}
        scales = {
            own: tensor.dtype for own, tensor in held.items() if tensor is not None and tensor.is_floating_point()
        }
        self._reinterpret({own: torch.int32 if dtype.itemsize == 4 else torch.int16 for own, dtype in scales.items()})
        try:
            super()._apply(fn, recurse)
        finally:
            self._reinterpret(scales)
        for name, parameter in self.quantized.items():
            dtype = fn(torch.empty(0, dtype=parameter.like.dtype, device="cpu")).dtype
            self.quantized[name] = parameter._replace(like=parameter.like.to(dtype))
        return self

    def _reinterpret(self, dtypes: dict[str, torch.dtype]) -> None:
        for name, dtype in dtypes.items():
            parameter = cast(Tensor, self._parameters[name])
            parameter.data = parameter.data.view(dtype)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    """Multiplies through its kernel."""

    @property
    def kernel(self) -> Kernel:
        return self.quantized["weight"].kernel

    def forward(self, input: Tensor) -> Tensor:
        if "weight" not in self.quantized:  # somebody has replaced it
            return super().forward(input)
        return with_branch(self.kernel.run(input, self.stored(), self.bias), input, self)

    def extra_repr(self) -> str:
        kernels = (f", format={own.kernel.format.name}, kernel={own.kernel.label}" for own in self.quantized.values())
        return super().extra_repr() + "".join(kernels)


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    """Decodes only the rows that are looked up."""

    def forward(self, input: Tensor) -> Tensor:
        if "weight" not in self.quantized:
            return super().forward(input)
        kernel, _, like = self.quantized["weight"]
        rows = [tensor.index_select(0, input.reshape(-1)) for tensor in self.stored()]
        return kernel.format.decode(rows, like.dtype).view(*input.shape, self.embedding_dim)


@functools.cache
def _quantized_class(cls: type) -> type[nn.Module]:
    if cls in (nn.Linear, nn.Embedding):
        return QuantizedLinear if cls is nn.Linear else QuantizedEmbedding
    # A subclass comes before QuantizedLinear, so that its own `forward` runs and reaches ours through `super`.
    bases = (cls, QuantizedLinear) if issubclass(cls, nn.Linear) else (QuantizedLayer, cls)
    return type(f"Quantized{cls.__name__}", bases, {})


class TorchLinears:
    """How to recognise and convert layers. An integration with other layer classes extends it."""

    def is_linear(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear) and not isinstance(module, QuantizedLayer)

    def is_table(self, module: nn.Module) -> bool:
        return type(module) is nn.Embedding and module.max_norm is None

    def use_kernel(self, layer: nn.Module, parameter: QuantizedParameter) -> None:
        if not isinstance(layer, QuantizedLayer):
            layer.__class__ = _quantized_class(cast(type, type(layer)))
        vars(layer).setdefault("quantized", {})[parameter.names[0]] = parameter
