"""FP8 (e4m3fn) with a scale for each group of columns: MXFP8, and the tiles of block FP8."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.formats.fp8 import widen
from lowvram_init.quant.packing import scale_


@dataclass(frozen=True)
class Fp8Blocks(Format):
    """A weight is its code times its group's scale."""

    kind = "fp8-blocks"
    decode_traffic = 7.5

    group: int
    exponents: bool = False  # each scale is a byte b that stands for 2^(b - 127), and not a float32

    @property
    def name(self) -> str:
        return "mxfp8" if self.exponents else self.kind

    @property
    def column_multiple(self) -> int:
        return self.group

    @property
    def decode_scratch(self) -> float:
        return 8 / self.group if self.exponents else 0

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        codes = TensorSpec("weight", (rows, columns), torch.int8, holds=torch.float8_e4m3fn)
        shape = (rows, columns // self.group)
        if self.exponents:
            return codes, TensorSpec("weight_scale", shape, torch.uint8, holds=torch.float8_e8m0fnu)
        return codes, TensorSpec("weight_scale", shape, torch.float32)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = tensors
        if self.exponents:
            scales = (scales.int() << 23).view(torch.float32)
        return scale_(widen(codes, torch.float8_e4m3fn, dtype), scales)


MXFP8 = Fp8Blocks(32, exponents=True)
