"""What int8 and FP8 share: `[out, in]` 8-bit codes, and one float32 scale for each row."""

import abc
import functools
import math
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
    decode_scratch = 0

    weight_only: bool = False  # the file's maker wants the activations left alone

    @abc.abstractmethod
    def round_(self, rows: Tensor, scales: Tensor) -> Tensor:
        """The codes of float32 `rows`, which serve as scratch."""

    @abc.abstractmethod
    def codes_(self, steps: Tensor) -> Tensor:
        """The nearest codes to values that are in steps of their scale, and which serve as scratch."""

    @property
    def name(self) -> str:
        return self.kind

    @property
    def kernel_format(self) -> Format | None:
        return None if self.weight_only else self

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        scales = TensorSpec("weight_scale", (rows, 1), torch.float32, per_row=True)
        holds = self.dtype if self.dtype.is_floating_point else None
        return TensorSpec("weight", (rows, columns), torch.int8, holds=holds), scales

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        largest = torch.maximum(rows.amax(-1, keepdim=True), rows.amin(-1, keepdim=True).neg())
        # A tensor as divisor: CUDA would multiply by a number's reciprocal, and differ from the CPU.
        scales = (largest / torch.full_like(largest, self.limit)).clamp_min(fused.SMALLEST_SCALE)
        return self.round_(rows, scales).view(torch.int8), scales

    def quantize_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of a matrix of activations, and a scale for each row, with no float32 copy of it."""
        largest = torch.linalg.vector_norm(x, math.inf, dim=-1, keepdim=True).float()
        scales = largest.div(self.limit).clamp_min_(fused.SMALLEST_SCALE)
        # float16 has three bits more than a code, and holds the largest.
        dtype = torch.float16 if x.itemsize == 2 else x.dtype
        if torch.compiler.is_compiling() or x.requires_grad:
            return self.codes_((x / scales).to(dtype)), scales
        return self.codes_(torch.div(x, scales, out=torch.empty_like(x, dtype=dtype))), scales

    def decode_layer(self, tensors: Sequence[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
        return self.decode(tensors, dtype)  # it has no temporaries

    def direct_encoder(self, dtype: torch.dtype, columns: int) -> DirectEncoder | None:
        return None if columns % fused.LANES else _fused_loop(self, dtype)


@functools.cache
def _fused_loop(format: RowScaled, dtype: torch.dtype) -> DirectEncoder | None:
    return fused.quantizer(format.dtype, format.limit, dtype, format.quantize)
