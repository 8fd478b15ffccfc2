"""FP8 with a wider exponent, which some files use. No 8-bit matmul takes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.formats.fp8 import FP8, widen


@dataclass(frozen=True)
class Fp8E5m2(Format):
    """A weight is its code times its row's scale."""

    kind = name = "fp8-e5m2"
    decode_scratch = 0
    decode_traffic = 7

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        codes, scales = FP8.tensors(rows, columns)
        return codes._replace(holds=torch.float8_e5m2), scales

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return widen(tensors[0], torch.float8_e5m2, dtype).mul_(tensors[1])
