"""GGUF's quantized types. A row is a run of blocks, and each block holds its own scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec
from lowvram_init.quant.packing import bit_fields, by_groups, unpack


def _half(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16).float()


def _planes(field: Tensor, bits: int, width: int) -> Tensor:
    """Each run of `width` bytes holds its first `width` values in the lowest bits, the next ones above, and so on."""
    return bit_fields(field.unflatten(1, (-1, width)), bits, 2).flatten(1)


def _affine(codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    values = by_groups(codes.float(), scales)
    return values.view(*offsets.shape, -1).add_(offsets.unsqueeze(-1))


def _centred(codes: Tensor, middle: int, scales: Tensor) -> Tensor:
    return by_groups(codes.float().sub_(middle), scales)


def _q8_0(scale: Tensor, codes: Tensor) -> Tensor:
    return codes.view(torch.int8) * _half(scale)


def _q4_0(scale: Tensor, low: Tensor) -> Tensor:
    return _centred(_planes(low, 4, 16), 8, _half(scale))


def _q4_1(scale: Tensor, offset: Tensor, low: Tensor) -> Tensor:
    return _affine(_planes(low, 4, 16), _half(scale), _half(offset))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _centred(_planes(low, 4, 16) | unpack(high, 1) << 4, 16, _half(scale))


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _affine(_planes(low, 4, 16) | unpack(high, 1) << 4, _half(scale), _half(offset))


def _q2_k(small: Tensor, low: Tensor, scale: Tensor, floor: Tensor) -> Tensor:
    return _affine(_planes(low, 2, 32), _half(scale) * (small & 15), -_half(floor) * (small >> 4))


def _q3_k(high: Tensor, low: Tensor, small: Tensor, scale: Tensor) -> Tensor:
    scales = (_planes(small[:, :8], 4, 8) | _planes(small[:, 8:], 2, 4) << 4).float() - 32
    return _centred(_planes(low, 2, 32) | _planes(high, 1, 32) << 2, 4, _half(scale) * scales)


def _six_bit_affine(codes: Tensor, scale: Tensor, floor: Tensor, small: Tensor) -> Tensor:
    """Eight scales and eight floors in twelve bytes. The last four of each borrow the top bits of the first four."""
    scales, floors, rest = small.split(4, dim=1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1)
    floors = torch.cat([floors & 63, rest >> 4 | floors >> 6 << 4], dim=1)
    return _affine(codes, _half(scale) * scales, -_half(floor) * floors)


def _q4_k(scale: Tensor, floor: Tensor, small: Tensor, low: Tensor) -> Tensor:
    return _six_bit_affine(_planes(low, 4, 32), scale, floor, small)


def _q5_k(scale: Tensor, floor: Tensor, small: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _six_bit_affine(_planes(low, 4, 32) | _planes(high, 1, 32) << 4, scale, floor, small)


def _q6_k(low: Tensor, high: Tensor, small: Tensor, scale: Tensor) -> Tensor:
    return _centred(_planes(low, 4, 64) | _planes(high, 2, 32) << 4, 32, _half(scale) * small.view(torch.int8))


class _Block(NamedTuple):
    weights: int
    fields: tuple[int, ...]  # in bytes; those of two are float16
    decode: Callable[..., Tensor]


BLOCKS = {
    "Q8_0": _Block(32, (2, 32), _q8_0),
    "Q4_0": _Block(32, (2, 16), _q4_0),
    "Q4_1": _Block(32, (2, 2, 16), _q4_1),
    "Q5_0": _Block(32, (2, 4, 16), _q5_0),
    "Q5_1": _Block(32, (2, 2, 4, 16), _q5_1),
    "Q2_K": _Block(256, (16, 64, 2, 2), _q2_k),
    "Q3_K": _Block(256, (32, 64, 12, 2), _q3_k),
    "Q4_K": _Block(256, (2, 2, 12, 128), _q4_k),
    "Q5_K": _Block(256, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": _Block(256, (128, 64, 16, 2), _q6_k),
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
        return BLOCKS[self.type].decode(*self._fields(tensors[0])).view(tensors[0].shape[0], -1).to(dtype)

    def is_finite(self, index: int, rows: Tensor) -> bool:
        high_bytes = (field[:, 1] for field in self._fields(rows) if field.shape[1] == 2)
        return all(int((high & 0x7C).max()) < 0x7C for high in high_bytes)

    def _fields(self, rows: Tensor) -> Sequence[Tensor]:
        fields = BLOCKS[self.type].fields
        return rows.view(torch.uint8).reshape(-1, sum(fields)).split(list(fields), dim=1)
