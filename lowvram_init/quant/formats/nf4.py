"""bitsandbytes' NF4."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.packing import look_up_pairs, scaled


@dataclass(frozen=True)
class Nf4(Format):
    """A weight is its code's level times the largest magnitude in its block."""

    kind = name = "nf4"
    decode_scratch = 4.1
    decode_traffic = 14.6

    levels: tuple[float, ...]
    block: int

    @property
    def column_multiple(self) -> int:
        return self.block

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        scales = TensorSpec("weight_absmax", (rows, columns // self.block), torch.float32)
        return TensorSpec("weight", (rows, columns // 2), torch.int8), scales

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        packed, scales = tensors
        # The levels need float32, or each weight would be rounded twice.
        return scaled(look_up_pairs(self.levels, packed, torch.float32), scales, dtype)
