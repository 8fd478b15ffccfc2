"""What a kernel must say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats import Format

Capability = tuple[int, int]
Matmul = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]  # the input, the format's tensors, the bias


@dataclass(frozen=True)
class LayerShape:
    """All that a kernel may care about in a linear layer."""

    out_features: int
    in_features: int
    bias: bool
    dtype: torch.dtype


@dataclass(frozen=True)
class Kernel:
    """One way to multiply by a weight in `format`."""

    name: str
    format: Format
    run: Matmul
    activations: Format | None = None  # what it quantizes each token to
    oldest: Capability = (0, 0)
    gone_from: Capability = (99, 0)
    nvidia_only: bool = False
    multiple: int = 1  # of both sides of the weight
    is_installed: Callable[[], bool] | None = None  # for one that needs an optional package
    inner: tuple["Kernel", ...] = ()  # those that it calls, where it only prepares their operands

    @property
    def matmuls(self) -> tuple["Kernel", ...]:
        return tuple(matmul for kernel in self.inner for matmul in kernel.matmuls) or (self,)

    def exists_on(self, capability: Capability | None) -> bool:
        """Off NVIDIA's cards there is no table, and the start-up check decides."""
        in_range = not self.nvidia_only if capability is None else self.oldest <= capability < self.gone_from
        return in_range and (self.is_installed is None or self.is_installed())

    def can_implement(self, shape: LayerShape) -> tuple[bool, str | None]:
        """Whether it takes the layer, and why not."""
        if shape.out_features % self.multiple or shape.in_features % self.multiple:
            return False, f"{shape.out_features} x {shape.in_features} is not a multiple of {self.multiple} each way"
        return True, None
