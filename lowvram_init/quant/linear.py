"""`nn.Linear` and `nn.Embedding` over a format's tensors."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from lowvram_init.quant.formats import Format
from lowvram_init.quant.kernels.base import Kernel


class QuantizedLayer(nn.Module):
    """Its format's tensors are plain parameters, which any offloader can move."""

    format: Format
    tensor_names: tuple[str, ...]

    def stored(self) -> list[Tensor]:
        return [cast(Tensor, self._parameters[name]) for name in self.tensor_names]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `model.half()` would flush small scales to zero. It leaves integers alone.
        scales = [name for name in self.tensor_names if cast(Tensor, self._parameters[name]).dtype == torch.float32]
        self._reinterpret(scales, torch.int32)
        try:
            return super()._apply(fn, recurse)
        finally:
            self._reinterpret(scales, torch.float32)

    def _reinterpret(self, names: list[str], dtype: torch.dtype) -> None:
        for name in names:
            parameter = cast(Tensor, self._parameters[name])
            parameter.data = parameter.data.view(dtype)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    """Multiplies through its kernel."""

    kernel: Kernel

    def forward(self, input: Tensor) -> Tensor:
        return self.kernel.run(input, self.stored(), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.name}, kernel={self.kernel.name}"


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    """Decodes only the rows that are looked up."""

    values_dtype: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        rows = [tensor.index_select(0, input.reshape(-1)) for tensor in self.stored()]
        return self.format.decode(rows, self.values_dtype).view(*input.shape, self.embedding_dim)


class TorchLinears:
    """How to recognise and convert layers. An integration with other layer classes extends it."""

    def is_linear(self, module: nn.Module) -> bool:
        return type(module) is nn.Linear  # a subclass may use its weight in ways that we cannot see

    def is_table(self, module: nn.Module) -> bool:
        return type(module) is nn.Embedding and module.max_norm is None

    def use_kernel(self, layer: nn.Module, kernel: Kernel, names: tuple[str, ...], dtype: torch.dtype) -> None:
        """`names` are the layer's parameters that hold the weight, whose values are in `dtype`."""
        layer.__class__ = QuantizedEmbedding if self.is_table(layer) else QuantizedLinear
        vars(layer).update(kernel=kernel, format=kernel.format, tensor_names=names, values_dtype=dtype)
