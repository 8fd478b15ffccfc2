"""NVFP4: 4-bit floats, with an FP8 scale for each 16 columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.formats.fp8 import widen
from lowvram_init.quant.packing import look_up_pairs, scale_

_E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


@dataclass(frozen=True)
class Nvfp4(Format):
    """As ComfyUI packs it, with the even column in the high nibble."""

    kind = name = "nvfp4"
    column_multiple = 16
    decode_scratch = 2.3
    decode_traffic = 11.6

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec("weight", (rows, columns // 2), torch.int8),
            TensorSpec("weight_scale", (rows, columns // 16), torch.uint8, holds=torch.float8_e4m3fn),
            TensorSpec("weight_scale_2", (rows, 1), torch.float32, per_row=True),
        )

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        packed, group_scales, row_scales = tensors
        scales = widen(group_scales, torch.float8_e4m3fn, torch.float32) * row_scales
        return scale_(look_up_pairs(_E2M1, packed, dtype), scales)
