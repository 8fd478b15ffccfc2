"""PyTorch's W8A8 kernels. `docs/kernels.md` gives the source of each range of cards."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.formats.row_scaled import RowScaled
from lowvram_init.quant.kernels.base import Kernel


def _tokens(x: Tensor, format: RowScaled) -> tuple[Tensor, Tensor]:
    """The input as rows of codes, each with its own scale."""
    codes, scales = format.quantize(x.reshape(-1, x.shape[-1]).contiguous())
    return codes.view(format.dtype), scales


def _rescaled(sums: Tensor, x: Tensor, token_scales: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    sums = sums.float().mul_(token_scales).mul_(scales.t())  # in float32: the raw sums overflow float16
    return (sums if bias is None else sums.add_(bias)).to(x.dtype).view(*x.shape[:-1], scales.shape[0])


def _fp8_rowwise(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    (codes, scales), (tokens, token_scales) = tensors, _tokens(x, FP8)
    weight = codes.view(FP8.dtype).t()
    out = torch._scaled_mm(tokens, weight, token_scales, scales.view(1, -1), bias=bias, out_dtype=x.dtype)
    return out.view(*x.shape[:-1], codes.shape[0])


def _fp8_unfused(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    (codes, scales), (tokens, token_scales) = tensors, _tokens(x, FP8)
    one = scales.new_ones(())
    sums = torch._scaled_mm(tokens, codes.view(FP8.dtype).t(), one, one, out_dtype=torch.float32)
    return _rescaled(sums, x, token_scales, scales, bias)


def _int8(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    (codes, scales), (tokens, token_scales) = tensors, _tokens(x, INT8)
    count = tokens.shape[0]
    if count <= 16:  # CUDA's kernel wants more
        tokens = F.pad(tokens, (0, 0, 0, 32 - count))
    return _rescaled(torch._int_mm(tokens, codes.t())[:count], x, token_scales, scales, bias)


TORCH_KERNELS = [
    Kernel("torch", FP8, _fp8_rowwise, FP8, oldest=(8, 9), multiple=16),
    Kernel("torch-unfused", FP8, _fp8_unfused, FP8, oldest=(8, 9), multiple=16),
    Kernel("torch", INT8, _int8, INT8, oldest=(8, 0), multiple=8),
]
