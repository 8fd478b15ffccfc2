"""Floats with no scale: an FP8 cast, or the unquantized part of a fused layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.formats.fp8 import widen


@dataclass(frozen=True)
class Cast(Format):
    """The bytes of the values, which are cast for each call."""

    kind = "cast"
    decode_scratch = 0

    dtype_name: str

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Cast":
        return cls(str(dtype).removeprefix("torch."))

    @property
    def name(self) -> str:
        return self.dtype_name

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return (TensorSpec("weight", (rows, columns * self.dtype.itemsize), torch.int8, holds=self.dtype),)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if self.dtype.itemsize == 1:
            return widen(tensors[0], self.dtype, dtype)
        return tensors[0].view(self.dtype).to(dtype)
