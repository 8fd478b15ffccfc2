"""Decode one layer's weight and call the ordinary matmul. It takes any format, and runs anywhere."""

import functools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats import Format
from lowvram_init.quant.kernels.base import Kernel


@functools.cache  # one object for all layers, so that all blocks share a compiled graph
def reference(format: Format) -> Kernel:
    def run(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return F.linear(x, format.decode_layer(tensors, x.shape[-1], x.dtype), bias)

    return Kernel("reference", format, run)
