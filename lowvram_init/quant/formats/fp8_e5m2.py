"""FP8 with a wider exponent, which some files use. No kernel takes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.formats.fp8 import FP8, bits_are_finite, widen


@dataclass(frozen=True)
class Fp8E5m2(Format):
    """A weight is its code times its row's scale."""

    kind = name = "fp8-e5m2"

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return FP8.tensors(rows, columns)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return widen(tensors[0], torch.float8_e5m2, dtype).mul_(tensors[1])

    def is_finite(self, index: int, rows: Tensor) -> bool:
        return bits_are_finite(rows, torch.float8_e5m2) if index == 0 else super().is_finite(index, rows)
