"""FP8 (e4m3fn) with a scale for each group of columns: MXFP8, and the tiles of block FP8."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.formats.fp8 import bits_are_finite, widen
from lowvram_init.quant.packing import by_groups


@dataclass(frozen=True)
class Fp8Blocks(Format):
    """A weight is its code times its group's scale."""

    kind = "fp8-blocks"

    group: int
    exponents: bool = False  # each scale is a byte b that stands for 2^(b - 127), and not a float32

    @property
    def name(self) -> str:
        return "mxfp8" if self.exponents else self.kind

    @property
    def column_multiple(self) -> int:
        return self.group

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        dtype = torch.uint8 if self.exponents else torch.float32
        scales = TensorSpec("weight_scale", (rows, columns // self.group), dtype)
        return TensorSpec("weight", (rows, columns), torch.int8), scales

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = tensors
        if self.exponents:
            scales = (scales.int() << 23).view(torch.float32)
        return by_groups(widen(codes, torch.float8_e4m3fn, dtype), scales)

    def is_finite(self, index: int, rows: Tensor) -> bool:
        if index == 0:
            return bits_are_finite(rows, torch.float8_e4m3fn)
        return int(rows.max()) < 255 if self.exponents else super().is_finite(index, rows)


MXFP8 = Fp8Blocks(32, exponents=True)
