"""Matmul kernels for the stored layout: the reference, and PyTorch's W8A8 ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.errors import OptionError
from lowvram_init.quant.formats import FP8, INT8, Format

Capability = tuple[int, int]
Matmul = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # input, codes, scales, bias
NAMES = ("reference", "w8a8", "cutlass", "torch", "torch-unfused", "triton")  # the last four by expected speed


@dataclass(frozen=True)
class Kernel:
    name: str
    format: Format
    run: Matmul
    oldest: Capability = (0, 0)
    gone_from: Capability = (99, 0)
    nvidia_only: bool = False
    multiple: int = 1  # of both sides of the weight

    def exists_on(self, capability: Capability | None) -> bool:
        """Off NVIDIA's cards there is no table, and the start-up check decides."""
        return not self.nvidia_only if capability is None else self.oldest <= capability < self.gone_from


def _weight_only(format: Format) -> Kernel:
    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, format.dequantize(codes, scales, x.dtype), bias)

    return Kernel("reference", format, run)


REFERENCE = {format: _weight_only(format) for format in (INT8, FP8)}


def _tokens(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The input as rows of codes, each with its own scale."""
    codes, scales = format.quantize(x.reshape(-1, x.shape[-1]).contiguous())
    return codes.view(format.dtype), scales


def _rescaled(sums: Tensor, x: Tensor, token_scales: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    sums = sums.float().mul_(token_scales).mul_(scales.t())  # in float32: the raw sums overflow float16
    return (sums if bias is None else sums.add_(bias)).to(x.dtype).view(*x.shape[:-1], scales.shape[0])


def _fp8_rowwise(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    tokens, token_scales = _tokens(x, FP8)
    weight = codes.view(FP8.dtype).t()
    out = torch._scaled_mm(tokens, weight, token_scales, scales.view(1, -1), bias=bias, out_dtype=x.dtype)
    return out.view(*x.shape[:-1], codes.shape[0])


def _fp8_unfused(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    tokens, token_scales = _tokens(x, FP8)
    one = scales.new_ones(())
    sums = torch._scaled_mm(tokens, codes.view(FP8.dtype).t(), one, one, out_dtype=torch.float32)
    return _rescaled(sums, x, token_scales, scales, bias)


def _int8(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    tokens, token_scales = _tokens(x, INT8)
    count = tokens.shape[0]
    if count <= 16:  # CUDA's kernel wants more
        tokens = F.pad(tokens, (0, 0, 0, 32 - count))
    return _rescaled(torch._int_mm(tokens, codes.t())[:count], x, token_scales, scales, bias)


# docs/kernels.md gives the source of each range.
TORCH_KERNELS = [
    Kernel("torch", FP8, _fp8_rowwise, oldest=(8, 9), multiple=16),
    Kernel("torch-unfused", FP8, _fp8_unfused, oldest=(8, 9), multiple=16),
    Kernel("torch", INT8, _int8, oldest=(8, 0), multiple=8),
]


def candidates(
    format: Format, choice: str | None, capability: Capability | None, extra: Sequence[Kernel] = ()
) -> list[Kernel]:
    """The kernels to try, in a fixed order, before falling back to the reference."""
    if choice is not None and choice not in NAMES:
        raise OptionError(f"kernel={choice!r} is not a kernel. Choose among: {', '.join(NAMES)}.")
    # Activation outliers hurt DiTs in int8, so its W8A8 kernels run only when asked for.
    choice = choice or ("w8a8" if format is FP8 else "reference")
    known = [kernel for kernel in (*extra, *TORCH_KERNELS) if kernel.format is format and kernel.exists_on(capability)]
    return sorted((k for k in known if choice in ("w8a8", k.name)), key=lambda kernel: NAMES.index(kernel.name))
