"""FP8 (e4m3fn), with one scale for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import register
from lowvram_init.quant.formats.row_scaled import RowScaled


@dataclass(frozen=True)
class Fp8(RowScaled):
    """Well-behaved rows lose about 0.027."""

    kind = "fp8"
    dtype = torch.float8_e4m3fn
    limit = 448.0
    default_kernels = ("cutlass", "torch", "torch-unfused", "triton")

    def round_(self, rows: Tensor, scales: Tensor) -> Tensor:
        return rows.div_(scales).to(self.dtype)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return widen(tensors[0], self.dtype, dtype).mul_(tensors[1])

    def is_finite(self, index: int, rows: Tensor) -> bool:
        return bits_are_finite(rows, self.dtype) if index == 0 else super().is_finite(index, rows)


def widen(codes: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The values of 8-bit floats, from their bits."""
    if not torch.compiler.is_compiling():
        return codes.view(stored).to(dtype)
    # Triton has no e4m3 before capability 8.9, and torch 2.11 then fails to compile. These are float16's bits.
    bits = codes.view(torch.int8).to(torch.int16)
    if stored == torch.float8_e5m2:
        return (bits << 8).view(torch.float16).to(dtype)
    return (((bits << 7) & ~0x4000).view(torch.float16).float() * 256).to(dtype)


def bits_are_finite(codes: Tensor, dtype: torch.dtype) -> bool:
    """For 8-bit floats, which PyTorch cannot reduce. NaN and infinity are the largest magnitudes."""
    first_special = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}[dtype]
    return int((codes.view(torch.int8) & 0x7F).max()) < first_special


FP8 = Fp8()
register(FP8)
