"""GGUF's quantized types. A row is a run of blocks, and each block holds its own scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.packing import bit_fields, scaled, unpack


class _Terms(NamedTuple):
    """For each block: a weight is its code times its group's scale, plus its group's offset."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None


def _half(field: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return field.view(torch.float16).float()
    # Inductor cannot fuse a view that changes an element's size.
    low, high = field.to(torch.int16).split(1, dim=1)
    return (low | high << 8).view(torch.float16).float()


def _planes(field: Tensor, bits: int, width: int) -> Tensor:
    """Each run of `width` bytes holds its first `width` values in the lowest bits, the next ones above, and so on."""
    return bit_fields(torch.unflatten(field, 1, (-1, width)), bits, -2).flatten(1)


def _centred(codes: Tensor, middle: int) -> Tensor:
    return codes.view(torch.int8).sub_(middle)


def _q8_0(scale: Tensor, codes: Tensor) -> _Terms:
    return _Terms(codes.view(torch.int8), _half(scale))


def _q4_0(scale: Tensor, low: Tensor) -> _Terms:
    return _Terms(_centred(_planes(low, 4, 16), 8), _half(scale))


def _q4_1(scale: Tensor, offset: Tensor, low: Tensor) -> _Terms:
    return _Terms(_planes(low, 4, 16), _half(scale), _half(offset))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> _Terms:
    codes = _planes(low, 4, 16).add_(unpack(high, 1), alpha=16)
    return _Terms(_centred(codes, 16), _half(scale))


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> _Terms:
    codes = _planes(low, 4, 16).add_(unpack(high, 1), alpha=16)
    return _Terms(codes, _half(scale), _half(offset))


def _q2_k(small: Tensor, low: Tensor, scale: Tensor, floor: Tensor) -> _Terms:
    return _Terms(_planes(low, 2, 32), _half(scale) * (small & 15), -_half(floor) * (small >> 4))


def _q3_k(high: Tensor, low: Tensor, small: Tensor, scale: Tensor) -> _Terms:
    scales = _planes(small[:, :8], 4, 8).add_(_planes(small[:, 8:], 2, 4), alpha=16)
    codes = _planes(low, 2, 32).add_(_planes(high, 1, 32), alpha=4)
    return _Terms(_centred(codes, 4), _half(scale) * _centred(scales, 32))


def _with_six_bit_scales(codes: Tensor, scale: Tensor, floor: Tensor, small: Tensor) -> _Terms:
    """Eight scales and eight floors in twelve bytes. The last four of each borrow the top bits of the first four."""
    first = torch.unflatten(small[:, :8], 1, (2, 4))
    last = bit_fields(small[:, 8:], 4, -2).add_(first >> 6, alpha=16)
    scales, floors = torch.cat([first & 63, last], dim=2).unbind(1)
    return _Terms(codes, _half(scale) * scales, -_half(floor) * floors)


def _q4_k(scale: Tensor, floor: Tensor, small: Tensor, low: Tensor) -> _Terms:
    return _with_six_bit_scales(_planes(low, 4, 32), scale, floor, small)


def _q5_k(scale: Tensor, floor: Tensor, small: Tensor, high: Tensor, low: Tensor) -> _Terms:
    codes = _planes(low, 4, 32).add_(_planes(high, 1, 32), alpha=16)
    return _with_six_bit_scales(codes, scale, floor, small)


def _q6_k(low: Tensor, high: Tensor, small: Tensor, scale: Tensor) -> _Terms:
    codes = _planes(low, 4, 64).add_(_planes(high, 2, 32), alpha=16)
    return _Terms(_centred(codes, 32), _half(scale) * small.view(torch.int8))


class _Block(NamedTuple):
    weights: int
    fields: tuple[int, ...]  # in bytes; those of two are float16
    terms: Callable[..., _Terms]
    traffic: float  # the bytes that eager decoding moves for each weight


BLOCKS = {
    "Q8_0": _Block(32, (2, 32), _q8_0, 3.3),
    "Q4_0": _Block(32, (2, 16), _q4_0, 8.8),
    "Q4_1": _Block(32, (2, 2, 16), _q4_1, 7.1),
    "Q5_0": _Block(32, (2, 4, 16), _q5_0, 15),
    "Q5_1": _Block(32, (2, 2, 4, 16), _q5_1, 13.3),
    "Q2_K": _Block(256, (16, 64, 2, 2), _q2_k, 8.7),
    "Q3_K": _Block(256, (32, 64, 12, 2), _q3_k, 15.8),
    "Q4_K": _Block(256, (2, 2, 12, 128), _q4_k, 7.8),
    "Q5_K": _Block(256, (2, 2, 12, 32, 128), _q5_k, 13.9),
    "Q6_K": _Block(256, (128, 64, 16, 2), _q6_k, 15.4),
}


@dataclass(frozen=True)
class Ggml(Format):
    """The blocks' bytes, as they are in the file."""

    kind = "ggml"

    type: str  # a key of BLOCKS

    @property
    def name(self) -> str:
        return self.type

    @property
    def column_multiple(self) -> int:
        return BLOCKS[self.type].weights

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        block = BLOCKS[self.type]
        return (TensorSpec("weight", (rows, columns // block.weights * sum(block.fields)), torch.int8),)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales, offsets = BLOCKS[self.type].terms(*self._fields(tensors[0]))
        return scaled(codes, scales, dtype, offsets).view(tensors[0].shape[0], -1)

    @property
    def decode_scratch(self) -> float:
        return 0.2 if self.type == "Q8_0" else 1.6

    @property
    def decode_traffic(self) -> float:
        return BLOCKS[self.type].traffic

    def random_tensors(self, rows: int, columns: int, generator: torch.Generator) -> list[Tensor]:
        (blocks,) = super().random_tensors(rows, columns, generator)
        for field in self._fields(blocks):
            if field.shape[1] == 2:
                field.view(torch.float16).uniform_(0.001, 0.004, generator=generator)
        return [blocks]

    def is_finite(self, index: int, rows: Tensor) -> bool:
        high_bytes = (field[:, 1] for field in self._fields(rows) if field.shape[1] == 2)
        return all(int((high & 0x7C).max()) < 0x7C for high in high_bytes)

    def _fields(self, rows: Tensor) -> Sequence[Tensor]:
        fields = BLOCKS[self.type].fields
        return rows.view(torch.uint8).reshape(-1, sum(fields)).split(list(fields), dim=1)
