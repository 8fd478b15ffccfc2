"""The kernel of a fused layer whose runs of rows each have their own format."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.stacked import Stacked
from lowvram_init.quant.kernels.base import Kernel


@dataclass(frozen=True)
class StackedKernel(Kernel):
    """Calls a kernel for each run, and joins their outputs. It is never chosen, so it is not registered."""

    name = "stacked"

    format: Stacked
    kernels: tuple[Kernel, ...] = ()

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        return []

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.kernels

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        outputs, top = [], 0
        for kernel, (_, own) in zip(self.kernels, self.format.split(tensors), strict=True):
            rows = len(own[0])
            outputs.append(kernel.run(x, own, None if bias is None else bias[top : top + rows]))
            top += rows
        return torch.cat(outputs, dim=-1)
