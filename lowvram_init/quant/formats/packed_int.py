"""ComfyUI's W4A8 and W6A8: small codes that decode to rotated int8, so that one matmul serves all three."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec, register
from lowvram_init.quant.formats.fp8 import widen
from lowvram_init.quant.formats.int8 import INT8
from lowvram_init.quant.packing import scaled, select_levels, unpack
from lowvram_init.quant.rotation import SMALLEST_SIZE, USUAL_SIZE, rotate, size_for

# Lloyd-Max levels for groups of 16 normal values, each divided by its largest magnitude.
_HALF = (0.0516, 0.1561, 0.2642, 0.3784, 0.5018, 0.6386, 0.7947, 0.9806)
_LEVELS = (*(-level for level in reversed(_HALF)), *_HALF)
# The group scales to choose from: every e4m3fn from 9 to 128. Under 9, the levels are finer than int8's steps.
_SCALE_BITS = range(0x51, 0x71)
_LARGEST = 118  # a row's largest magnitude in steps of its scale, which leaves a group scale above the nearest
_CELLS = 1024  # of the encoder's tables, from -128 to 128
_TINY = 1e-20


@dataclass(frozen=True)
class PackedInt(Format):
    """An int8 code is `level * group's scale`, rounded. A weight is that times its row's scale, rotated back."""

    kind = "packed-int"
    error_limit = 0.1  # rows lose about 0.071 in 4 bits
    scratch_per_weight = 24
    w8a8_by_default = True
    decode_scratch = 4.3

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
            TensorSpec("weight_s_rel", (rows, columns // self.group), torch.uint8, holds=torch.float8_e4m3fn),
            TensorSpec("weight_s_channel", (rows, 1), torch.float32, per_row=True),
        )

    def column_ranges(self, width: int, start: int, count: int) -> list[list[range]]:
        ranges = super().column_ranges(width, start, count)
        if self.bits == 6 and count < width:
            high = width // 2
            ranges[0] = [range(start // 2, (start + count) // 2), range(high + start // 4, high + (start + count) // 4)]
        return ranges

    @property
    def decode_traffic(self) -> float:
        return 9.2 if self.codebook else 29

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return rotate(self.decode_rotated(tensors, torch.float32), self.rotation).to(dtype)

    def decode_rotated(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return INT8.decode((self.kernel_codes(tensors), tensors[2]), dtype)

    def kernel_codes(self, tensors: Sequence[Tensor]) -> Tensor:
        packed, group_scales, _ = tensors
        if self.codebook and not torch.compiler.is_compiling():
            return _looked_up(self.codebook, packed, group_scales)
        low_bytes = packed.shape[1] * 4 // self.bits
        codes = unpack(packed[:, :low_bytes], 4)
        if self.bits == 6:
            codes = codes.add_(unpack(packed[:, low_bytes:], 2), alpha=16)
        scales = widen(group_scales, torch.float8_e4m3fn, torch.float32)
        if self.codebook:
            values = scaled(select_levels(self.codebook, codes), scales, torch.float32)
        else:  # an integer level times an FP8 scale is exact in float16
            values = scaled(codes.view(torch.int8).sub_(1 << self.bits - 1), scales, torch.float16)
        return values.round_().clamp_(-127, 127).to(torch.int8)

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Give each group the stored scale with the least squared error, and each weight its nearest code."""
        # Not blocking: an ordinary copy would wait for all the kernels that are queued.
        losses, nearest = (table.to(rows.device, non_blocking=True) for table in _tables(self.codebook))
        cells, row_scales = _cells(rotate(rows, self.rotation, step=SMALLEST_SIZE), scratch=rows)
        cells = cells.view(-1, self.group)
        best = F.embedding_bag(cells, losses, mode="sum").argmin(1, keepdim=True).int()  # every scale in one pass
        codes = nearest.index_select(0, cells.add_(best * _CELLS).flatten())
        pairs = codes.view(torch.int16)  # the even column is the low byte
        packed = (pairs | pairs >> 4).to(torch.int8).view(len(rows), -1)
        return packed, best.add_(_SCALE_BITS.start).to(torch.uint8).view(len(rows), -1), row_scales


def _looked_up(codebook: tuple[float, ...], packed: Tensor, group_scales: Tensor) -> Tensor:
    """A byte and its group's scale decide two int8 codes, so one look-up gives both."""
    # An ordinary copy would wait for all the kernels that are queued.
    codes = _codes_by_scale(codebook).to(packed.device, non_blocking=True)
    low, high = torch.broadcast_tensors(codes[:, None, :], codes[:, :, None])
    pairs = torch.stack([low, high], dim=-1).view(torch.int16).flatten()
    groups = torch.unflatten(packed.view(torch.uint8), 1, (group_scales.shape[1], -1))
    indices = torch.add(groups, group_scales.int().unsqueeze(-1), alpha=256)
    return pairs.index_select(0, indices.flatten()).view(torch.int8).view(len(packed), -1)


@functools.cache
def _codes_by_scale(codebook: tuple[float, ...]) -> Tensor:
    scales = torch.arange(256, device="cpu").to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num_(0)
    return torch.outer(scales, scales.new_tensor(codebook)).round_().clamp_(-127, 127).to(torch.int8)


def _cells(rotated: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """Where each weight lies in int8's range, and its row's scale."""
    row_scales = torch.abs(rotated, out=scratch).amax(1, keepdim=True).mul_(1 / _LARGEST).clamp_min_(_TINY)
    cells = rotated.mul_(_CELLS / 256 / row_scales).add_(_CELLS / 2).int()
    return cells.clamp_(0, _CELLS - 1), row_scales  # NaN must stay in the tables, and shows in its row's scale


@functools.cache
def _tables(codebook: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """For the middle of each cell: the squared error by cell and scale, and the nearest code by scale and cell."""
    scales = torch.tensor(_SCALE_BITS, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()
    values = torch.outer(scales, scales.new_tensor(codebook)).round_().clamp_(-127, 127)
    middles = (torch.arange(_CELLS, dtype=torch.float32, device="cpu") + 0.5) * (256 / _CELLS) - 128
    distances, codes = (middles[:, None, None] - values).abs_().min(-1)
    return distances.square_(), codes.t().flatten().to(torch.uint8)


register(PackedInt(codebook=_LEVELS))
