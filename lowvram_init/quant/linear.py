"""`nn.Linear` on the stored layout."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from lowvram_init.quant.kernels import Kernel


class QuantizedLinear(nn.Linear):
    """`weight` holds the codes and `weight_scale` the scales: plain parameters, which any offloader can move."""

    weight_scale: nn.Parameter
    kernel: Kernel

    def forward(self, input: Tensor) -> Tensor:
        return self.kernel.run(input, self.weight, self.weight_scale, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.kernel.format.name}, kernel={self.kernel.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `model.half()` would flush small scales to zero. It leaves integers alone.
        self.weight_scale.data = self.weight_scale.data.view(torch.int32)
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight_scale.data = self.weight_scale.data.view(torch.float32)


class TorchLinears:
    """How to recognise and convert linear layers. An integration with other layer classes extends it."""

    def is_linear(self, module: nn.Module) -> bool:
        return type(module) is nn.Linear  # a subclass may use its weight in ways that we cannot see

    def use_kernel(self, layer: nn.Module, kernel: Kernel) -> None:
        layer.__class__ = QuantizedLinear
        cast(QuantizedLinear, layer).kernel = kernel
