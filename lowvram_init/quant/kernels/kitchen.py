"""What comfy-kitchen's kernels share. The package is imported only where one of them is tried."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lowvram_init.errors import first_line
from lowvram_init.quant.kernels.base import Cards, Kernel, LayerShape


class KitchenKernel(Kernel):
    """One of comfy-kitchen's operators, where its CUDA backend would run it.

    For any other call the package falls back, in silence, to code that is slower than our own.
    """

    name = "comfy-kitchen"
    cards = Cards(oldest=(7, 5), nvidia_only=True)
    operator: ClassVar[str]

    @abc.abstractmethod
    def arguments(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> dict[str, Any]:
        """The operator's, by name."""

    def why_not(self, shape: LayerShape, device: torch.device) -> str | None:
        if shape.out_features % 16 or shape.in_features % 16:
            return f"{shape.out_features} x {shape.in_features} is not a multiple of 16 each way"
        specs = self.format.tensors(128, shape.in_features)  # its rules ask no more of the number of rows
        tensors = [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs]
        x = torch.empty(2, shape.in_features, dtype=shape.dtype, device=device)
        try:
            from comfy_kitchen.registry import registry

            backend = registry.get_capable_backend(self.operator, self.arguments(x, tensors, None))
        except Exception as error:  # its import loads compiled libraries, which fail in many ways
            return f"comfy-kitchen raised {first_line(error)}"
        return None if backend == "cuda" else f"comfy-kitchen would use its {backend} backend"
