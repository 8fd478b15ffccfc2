"""int8 with one scale for each row, after a Hadamard rotation."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec, register
from lowvram_init.quant.formats.int8 import INT8
from lowvram_init.quant.rotation import SMALLEST_SIZE, USUAL_SIZE, rotate, size_for


@dataclass(frozen=True)
class Int8Convrot(Format):
    """The input is rotated too, which flattens its outliers, so W8A8 is safe by default."""

    kind = name = "int8-convrot"
    error_limit = 0.02  # rows lose about 0.008, outliers or not
    scratch_per_weight = 17
    w8a8_by_default = True
    decode_scratch = 0

    rotation: int = USUAL_SIZE
    weight_only: bool = False

    @property
    def column_multiple(self) -> int:
        return self.rotation

    @property
    def kernel_format(self) -> Format | None:
        return None if self.weight_only else INT8

    def fitted(self, columns: int) -> Format:
        size = size_for(columns)
        return dataclasses.replace(self, rotation=size) if size else INT8

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return INT8.tensors(rows, columns)

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        rotated = rotate(rows, self.rotation, step=SMALLEST_SIZE)
        encoder = INT8.direct_encoder(torch.float32, rows.shape[1]) if rows.is_cpu else None
        if encoder is None:
            return INT8.encode(rotated)
        codes, scales = (rows.new_empty(spec.shape, dtype=spec.dtype) for spec in INT8.tensors(*rows.shape))
        encoder(rotated.data_ptr(), codes.data_ptr(), scales.data_ptr(), *rows.shape)
        return codes, scales

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return rotate(INT8.decode(tensors, torch.float32), self.rotation).to(dtype)

    def decode_rotated(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return INT8.decode(tensors, dtype)


register(Int8Convrot())
