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
    w8a8_by_default = True
    decode_traffic = 7

    def round_(self, rows: Tensor, scales: Tensor) -> Tensor:
        return self.codes_(rows.div_(scales))

    def codes_(self, steps: Tensor) -> Tensor:
        return steps.to(self.dtype)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return widen(tensors[0], self.dtype, dtype).mul_(tensors[1])


def widen(codes: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The values of 8-bit floats, from their bits."""
    if not torch.compiler.is_compiling():
        return codes.view(stored).to(dtype)
    # Triton has no e4m3 before capability 8.9, and torch 2.11 then fails to compile. These are float16's bits.
    bits = codes.view(torch.int8).to(torch.int16)
    if stored == torch.float8_e5m2:
        return (bits << 8).view(torch.float16).to(dtype)
    return (((bits << 7) & ~0x4000).view(torch.float16).float() * 256).to(dtype)


FP8 = Fp8()
register(FP8)
