"""Decode one layer's weight eagerly, and call the ordinary matmul. It takes any format, and runs anywhere."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats import Format
from lowvram_init.quant.kernels.base import Kernel, register


def _decode(format: Format, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return format.decode_rotated(tensors, dtype)


@register
class Reference(Kernel):
    """A rotated weight stays so, and the input is rotated to match, which is the smaller job."""

    name = "reference"
    rank = 100

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        return [cls(format)]

    @property
    def decode_traffic(self) -> float:
        return self.format.decode_traffic

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return F.linear(self.rotated(x), self.decoded(_decode, tensors, x.shape[-1], x.dtype), bias)
