"""PyTorch's own 8-bit matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.kernels.base import Cards, register
from lowvram_init.quant.kernels.w8a8 import W8A8


@register
class TorchFp8(W8A8):
    """`torch._scaled_mm`, which applies both sets of scales and the bias."""

    name = "torch"
    rank = 30
    takes = {FP8: Cards(oldest=(8, 9))}  # noqa: RUF012
    arithmetic = "fp8"

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        tokens, token_scales = self.tokens(x)
        return torch._scaled_mm(tokens, codes.t(), token_scales, scales.view(1, -1), bias=bias, out_dtype=x.dtype)


@register
class TorchInt8(W8A8):
    """`torch._int_mm`, which is slower than bf16 on a GeForce card, and so runs only when it is asked for."""

    name = "torch"
    rank = 30
    takes = {INT8: Cards(oldest=(8, 0))}  # noqa: RUF012
    is_default = False
    multiple = 8

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        tokens, token_scales = self.tokens(x)
        count = tokens.shape[0]
        if count <= 16:  # CUDA's kernel wants more
            tokens = F.pad(tokens, (0, 0, 0, 32 - count))
        return self.rescaled(torch._int_mm(tokens, codes.t())[:count], x, token_scales, scales, bias)
