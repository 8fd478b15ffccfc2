"""ComfyUI's W4A8 and W6A8: small codes that decode to rotated int8, so that one matmul serves all three."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec, by_rows, register
from lowvram_init.quant.formats.fp8 import bits_are_finite, widen
from lowvram_init.quant.formats.int8 import INT8
from lowvram_init.quant.formats.int8_convrot import FUSED_KERNELS
from lowvram_init.quant.packing import by_groups, look_up, unpack
from lowvram_init.quant.rotation import SMALLEST_SIZE, USUAL_SIZE, rotate, size_for

# Lloyd-Max levels for groups of 16 normal values, each divided by its largest magnitude.
_HALF = (0.0516, 0.1561, 0.2642, 0.3784, 0.5018, 0.6386, 0.7947, 0.9806)
_LEVELS = (*(-level for level in reversed(_HALF)), *_HALF)
_CELLS = 1024  # of the table that finds the nearest level, from -1 to 1
_TINY = 1e-20


@dataclass(frozen=True)
class PackedInt(Format):
    """An int8 code is `level * group's scale`, rounded. A weight is that times its row's scale, rotated back."""

    kind = "packed-int"
    error_limit = 0.1  # rows lose about 0.075 in 4 bits
    scratch_per_weight = 24
    default_kernels = FUSED_KERNELS

    bits: int = 4  # or 6: the low 4 bits of a row come first, then its high 2
    group: int = 16
    rotation: int = USUAL_SIZE
    codebook: tuple[float, ...] | None = None  # without one, levels are the integers around zero
    weight_only: bool = False

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def column_multiple(self) -> int:
        return max(self.rotation, self.group, 4)

    @property
    def kernel_format(self) -> Format | None:
        return None if self.weight_only else INT8

    @property
    def can_encode(self) -> bool:
        return self.codebook is not None

    def fitted(self, columns: int) -> Format:
        size = size_for(columns)
        return dataclasses.replace(self, rotation=size) if size else INT8

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec("weight", (rows, columns * self.bits // 8), torch.int8),
            TensorSpec("weight_s_rel", (rows, columns // self.group), torch.uint8),  # e4m3fn
            TensorSpec("weight_s_channel", (rows, 1), torch.float32, per_row=True),
        )

    def column_ranges(self, width: int, start: int, count: int) -> list[list[range]]:
        ranges = super().column_ranges(width, start, count)
        if self.bits == 6 and count < width:
            high = width // 2
            ranges[0] = [range(start // 2, (start + count) // 2), range(high + start // 4, high + (start + count) // 4)]
        return ranges

    def is_finite(self, index: int, rows: Tensor) -> bool:
        return bits_are_finite(rows, torch.float8_e4m3fn) if index == 1 else super().is_finite(index, rows)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        packed, group_scales, row_scales = tensors
        return rotate(self._int8_values(packed, group_scales).mul_(row_scales), self.rotation).to(dtype)

    def lower(self, x: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        codes = by_rows(lambda *part: self._int8_values(*part).to(torch.int8), tensors[:2], x.shape[-1], torch.int8)
        return rotate(x, self.rotation), (codes, tensors[2])

    def _int8_values(self, packed: Tensor, group_scales: Tensor) -> Tensor:
        low_bytes = packed.shape[1] * 4 // self.bits
        codes = unpack(packed[:, :low_bytes], 4)
        if self.bits == 6:
            codes = codes | unpack(packed[:, low_bytes:], 2) << 4
        levels = look_up(self.codebook, codes) if self.codebook else codes.float().sub_(1 << self.bits - 1)
        return by_groups(levels, widen(group_scales, torch.float8_e4m3fn, torch.float32)).round_().clamp_(-127, 127)

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Scale each group by its largest value, then once more by least squares, and round to what can be stored."""
        groups = rotate(rows, self.rotation, step=SMALLEST_SIZE).view(len(rows), -1, self.group)
        scratch = rows.view(groups.shape)
        nearest_code, nearest_level = (table.to(rows.device) for table in _nearest(self.codebook))
        largest = torch.abs(groups, out=scratch).amax(-1, keepdim=True).clamp_min_(_TINY)
        levels = nearest_level.index_select(0, _cells(groups, largest, scratch)).view(groups.shape)
        scales = torch.mul(groups, levels, out=scratch).sum(-1, keepdim=True) / levels.square_().sum(-1, keepdim=True)
        row_scales = (scales.amax(1, keepdim=True) / 127).clamp_min_(_TINY)
        group_scales = (scales / row_scales).clamp_min_(2**-9).to(torch.float8_e4m3fn)
        codes = nearest_code.index_select(0, _cells(groups, group_scales.float() * row_scales, scratch))
        pairs = codes.view(torch.int16)  # the even column is the low byte
        packed = (pairs | pairs >> 4).to(torch.int8).view(len(rows), -1)
        return packed, group_scales.view(torch.uint8).flatten(1), row_scales.flatten(1)


def _cells(groups: Tensor, scales: Tensor, scratch: Tensor) -> Tensor:
    cells = torch.mul(groups, _CELLS / 2 / scales, out=scratch).add_(_CELLS / 2)
    return cells.clamp_(0, _CELLS - 1).flatten().int()


@functools.cache
def _nearest(codebook: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """The nearest code and level to the middle of each cell. A search for each weight takes ten times as long."""
    borders = [(low + high) / 2 for low, high in itertools.pairwise(codebook)]
    codes = [bisect.bisect(borders, (2 * cell + 1) / _CELLS - 1) for cell in range(_CELLS)]
    levels = torch.tensor([codebook[code] for code in codes], dtype=torch.float32, device="cpu")
    return torch.tensor(codes, dtype=torch.uint8, device="cpu"), levels


register(PackedInt(codebook=_LEVELS))
