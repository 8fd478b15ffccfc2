"""Layers whose weights are held in a format."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
    is_transposed: bool = False  # the layer's own code expects the transpose of that


# Each takes a weight or an input, an adapter's factors, and the rows and columns of the change that those are for.
Merge = Callable[[Tensor, Sequence[Tensor], slice, slice], Tensor]
Bypass = Merge
Parameters = Mapping[str, Tensor | None]


class Arithmetic(NamedTuple):
    """What an adapter computes from its factors."""

    merge: Merge  # It gives the changed weight, in a new tensor.
    bypass: Bypass | None  # It gives what to add to the layer's output. With None, each call decodes the weight.


class SideAdapter(NamedTuple):
    """An adapter that cannot join a layer's low-rank branch. Its factors are plain parameters of the layer."""

    arithmetic: Arithmetic
    names: tuple[str, ...]
    row: int  # This is the first of the layer's rows that it changes.
    rows: tuple[int, int]  # The start and the end, in the adapter's own matrix.
    columns: tuple[int, int]

    @property
    def end(self) -> int:
        return self.row + self.rows[1] - self.rows[0]

    def run(self, function: Merge, values: Tensor, parameters: Parameters) -> Tensor:
        factors = [cast(Tensor, parameters[name]).to(values.dtype) for name in self.names]
        return function(values, factors, slice(*self.rows), slice(*self.columns))


def side_adapters(layer: nn.Module) -> tuple[SideAdapter, ...]:
    return getattr(layer, "side_adapters", ())


def run_linear(layer: nn.Module, kernel: Kernel, stored: Sequence[Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
    """A quantized layer's output, with all that runs beside its weight."""
    adapters = side_adapters(layer)
    if any(adapter.arithmetic.bypass is None for adapter in adapters):
        weight = kernel.format.decode_layer(stored, x.shape[-1], x.dtype)
        output = F.linear(x, _with_side_adapters(weight, adapters, layer._parameters), bias)
    else:
        output = kernel.run(x, stored, bias)
        for adapter in adapters:
            change = adapter.run(cast(Bypass, adapter.arithmetic.bypass), x, layer._parameters)
            output = output + F.pad(change, (adapter.row, output.shape[-1] - adapter.end))
    down, up = (layer._parameters.get(name) for name in BRANCH)
    return output if down is None or up is None else output + F.linear(F.linear(x, down.to(x.dtype)), up.to(x.dtype))


def with_adapters(weight: Tensor, adapters: Sequence[SideAdapter], parameters: Parameters) -> Tensor:
    """A matrix with these adapters merged into it, and then the branch, if that is among the `parameters`."""
    weight = _with_side_adapters(weight, adapters, parameters)
    down, up = (parameters.get(name) for name in BRANCH)
    return weight if down is None or up is None else torch.addmm(weight, up.to(weight.dtype), down.to(weight.dtype))


def _with_side_adapters(weight: Tensor, adapters: Sequence[SideAdapter], parameters: Parameters) -> Tensor:
    for adapter in adapters:
        changed = adapter.run(adapter.arithmetic.merge, weight[adapter.row : adapter.end], parameters)
        if len(changed) < len(weight):
            changed = torch.cat([weight[: adapter.row], changed, weight[adapter.end :]])
        weight = changed
    return weight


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
                beside = [own for adapter in self.__dict__.pop("side_adapters", ()) for own in adapter.names]
                for own in (*self.quantized.pop(name).names[1:], *BRANCH, *beside):
                    self._parameters.pop(own, None)
        super().__setattr__(name, value)

    def _decoded(self, name: str) -> Tensor:
        kernel, _, like, is_transposed = self.quantized[name]
        values = kernel.format.decode_layer(self.stored(name), like.shape[-1], like.dtype).view(like.shape)
        values = with_adapters(values, side_adapters(self), self._parameters)
        return values.T if is_transposed else values

    def _lazily_decoded(self, name: str) -> Tensor:
        kernel, _, like, is_transposed = self.quantized[name]
        codes = self.stored(name)[0]
        lazy = LazyTensor.like(like.T if is_transposed else like, codes.device, lambda: self._decoded(name), _READ_ONLY)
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
        return run_linear(self, self.kernel, self.stored(), input, self.bias)

    def extra_repr(self) -> str:
        kernels = (f", format={own.kernel.format.name}, kernel={own.kernel.label}" for own in self.quantized.values())
        return super().extra_repr() + "".join(kernels)


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    """Decodes only the rows that are looked up."""

    def forward(self, input: Tensor) -> Tensor:
        if "weight" not in self.quantized:
            return super().forward(input)
        if side_adapters(self):
            return F.embedding(input, self._decoded("weight"))
        kernel, _, like, _ = self.quantized["weight"]
        rows = [tensor.index_select(0, input.reshape(-1)) for tensor in self.stored()]
        values = kernel.format.decode(rows, like.dtype).view(*input.shape, self.embedding_dim)
        down, up = (self._parameters.get(name) for name in BRANCH)
        return values if down is None or up is None else values + F.embedding(input, up) @ down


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
