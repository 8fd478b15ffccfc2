"""PyTorch's FP8 matmul, for builds that lack its scales for each row."""

import torch
from torch import Tensor

from lowvram_init.quant.formats import FP8
from lowvram_init.quant.kernels.base import Cards, register
from lowvram_init.quant.kernels.w8a8 import W8A8


@register
class TorchUnfused(W8A8):
    """The scales are applied afterwards, which takes back what FP8 gains."""

    name = "torch-unfused"
    rank = 40
    takes = {FP8: Cards(oldest=(8, 9))}  # noqa: RUF012

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        tokens, token_scales = self.tokens(x)
        one = scales.new_ones(())
        sums = torch._scaled_mm(tokens, codes.t(), one, one, out_dtype=torch.float32)
        return self.rescaled(sums, x, token_scales, scales, bias)
