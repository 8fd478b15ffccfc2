"""What the kernels share that multiply 8-bit weights by 8-bit activations, with one scale for each token."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.row_scaled import RowScaled
from lowvram_init.quant.kernels.base import Cards, Kernel, LayerShape


def _codes(format: Format, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return format.kernel_codes(tensors)


def _tokens(format: RowScaled, x: Tensor) -> tuple[Tensor, Tensor]:
    return format.quantize_tokens(x)


def _rescaled(sums: Tensor, token_scales: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    # The raw sums would overflow float16.
    values = sums.float().mul_(token_scales).mul_(scales.t())
    return (values if bias is None else values.add_(bias)).to(dtype)


class W8A8(Kernel):
    """Rotates the input and widens the codes where the format needs that, and leaves the rest to `multiply`."""

    takes: ClassVar[Mapping[Format, Cards]]  # by the 8-bit format that it multiplies
    quantizes_tokens: ClassVar[bool] = False  # its library does that, so it is no step of ours

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        if format.kernel_format not in cls.takes:
            return []
        if cls.quantizes_tokens and format == format.kernel_format:  # there is nothing to compile
            return [cls(format)]
        return [cls(format, compiled=True), cls(format)]

    @abc.abstractmethod
    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        """`x` is a contiguous matrix, and `codes` are in the dtype that their bits mean."""

    @property
    def activations(self) -> RowScaled:
        format = self.format.kernel_format
        if not isinstance(format, RowScaled):
            raise TypeError(f"{self.format.name} has no W8A8 kernels")
        return format

    @property
    def cards(self) -> Cards:
        cards = self.takes[self.activations]
        return cards.with_compiler() if self.compiled else cards

    @property
    def multiple(self) -> int:
        """Of both sides of the weight."""
        return 16

    @property
    def decode_traffic(self) -> float:
        if self.format.bytes_per_weight >= 1:
            return 0
        return self.format.bytes_per_weight + 1 if self.compiled else self.format.decode_traffic

    def why_not(self, shape: LayerShape, device: torch.device) -> str | None:
        if shape.out_features % self.multiple or shape.in_features % self.multiple:
            return f"{shape.out_features} x {shape.in_features} is not a multiple of {self.multiple} each way"
        return None

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales, columns = tensors[0], tensors[-1], x.shape[-1]
        if codes.shape[1] != columns:
            codes = self.decoded(_codes, tensors, columns, torch.int8)
        rows = self.rotated(x).reshape(-1, columns).contiguous()
        return self.multiply(rows, codes.view(self.activations.dtype), scales, bias).view(*x.shape[:-1], len(codes))

    def tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input as rows of codes, and their scales."""
        codes, scales = self.step(_tokens, self.activations, x)
        return codes, scales

    def rescaled(self, sums: Tensor, x: Tensor, token_scales: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        """For a matmul that applies no scales itself."""
        output: Tensor = self.step(_rescaled, sums, token_scales, scales.data, bias, x.dtype)
        return output
