"""int8, with one scale for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import register
from lowvram_init.quant.formats.row_scaled import RowScaled
from lowvram_init.quant.packing import scaled


@dataclass(frozen=True)
class Int8(RowScaled):
    """Well-behaved rows lose about 0.009. A DiT's activations have outliers, so W8A8 runs only when asked for."""

    kind = "int8"
    dtype = torch.int8
    limit = 127.5

    def round_(self, rows: Tensor, scales: Tensor) -> Tensor:
        return self.codes_(rows.mul_(scales.reciprocal()))

    def codes_(self, steps: Tensor) -> Tensor:
        return steps.round_().clamp_(-128, 127).to(torch.int8)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = tensors
        return scaled(codes, scales, dtype)


INT8 = Int8()
register(INT8)
