"""What int8 and FP8 share: `[out, in]` 8-bit codes, and one float32 scale for each row."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lowvram_init.quant import fused
from lowvram_init.quant.formats.base import DirectEncoder, Format, TensorSpec


@dataclass(frozen=True)
class RowScaled(Format):
    """A weight is its code times its row's scale."""

    dtype: ClassVar[torch.dtype]  # what the codes' bits mean
    limit: ClassVar[float]  # a row's largest magnitude, in steps of its scale

    weight_only: bool = False  # the file's maker wants the activations left alone

    @abc.abstractmethod
    def round_(self, rows: Tensor, scales: Tensor) -> Tensor:
        """The codes of float32 `rows`, which serve as scratch."""

    @property
    def name(self) -> str:
        return self.kind

    @property
    def kernel_format(self) -> Format | None:
        return None if self.weight_only else self

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        scales = TensorSpec("weight_scale", (rows, 1), torch.float32, per_row=True)
        return TensorSpec("weight", (rows, columns), torch.int8), scales

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        largest = torch.maximum(rows.amax(-1, keepdim=True), rows.amin(-1, keepdim=True).neg())
        # A tensor as divisor: CUDA would multiply by a number's reciprocal, and differ from the CPU.
        scales = (largest / torch.full_like(largest, self.limit)).clamp_min(fused.SMALLEST_SCALE)
        return self.round_(rows, scales).view(torch.int8), scales

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = tensors
        # Every code is exact in 16 bits, and the float32 scale makes the product round only once.
        return codes.view(self.dtype).to(dtype).mul_(scales)

    def decode_layer(self, tensors: Sequence[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
        return self.decode(tensors, dtype)  # it has no temporaries

    def direct_encoder(self, dtype: torch.dtype, columns: int) -> DirectEncoder | None:
        return None if columns % fused.LANES else _fused_loop(self, dtype)


@functools.cache
def _fused_loop(format: RowScaled, dtype: torch.dtype) -> DirectEncoder | None:
    return fused.quantizer(format.dtype, format.limit, dtype, format.quantize)
