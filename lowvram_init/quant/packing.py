"""The steps that decoders share. Each is as few passes over memory as PyTorch's eager operators allow.

Under a compiler they are plain arithmetic instead, which it fuses into one kernel.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def bit_fields(packed: Tensor, bits: int, dim: int) -> Tensor:
    """The fields of each byte, lowest first, as uint8, along a new dimension `dim`, which counts from the end."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device).view(-1, *[1] * (-dim - 1))
    return (packed.view(torch.uint8).unsqueeze(dim) >> shifts).bitwise_and_((1 << bits) - 1)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """For neighbouring columns that share a byte."""
    return bit_fields(packed, bits, -1).flatten(-2)


def select_levels(levels: Sequence[float], codes: Tensor) -> Tensor:
    """Each code's level, in float32, for a compiler: the levels become constants, so no table is copied to the card."""
    if len(levels) == 1:
        return torch.full_like(codes, levels[0], dtype=torch.float32)
    half = len(levels) // 2
    return torch.where((codes & half) > 0, select_levels(levels[half:], codes), select_levels(levels[:half], codes))


def look_up_pairs(levels: tuple[float, ...], packed: Tensor, dtype: torch.dtype) -> Tensor:
    """The levels of 4-bit codes, where the even column is in the high half of its byte."""
    if torch.compiler.is_compiling():
        return select_levels(levels, bit_fields(packed, 4, -1).flip(-1).flatten(-2)).to(dtype)
    # An ordinary copy would wait for all the kernels that are queued.
    pairs = _pairs(levels, dtype).to(packed.device, non_blocking=True)
    return pairs.index_select(0, packed.view(torch.uint8).int().flatten()).view(len(packed), -1)


@functools.cache
def _pairs(levels: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    values = torch.tensor(levels, dtype=dtype, device="cpu")
    return torch.cartesian_prod(values, values)


def scaled(codes: Tensor, scales: Tensor, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
    """Each row's equal groups of `codes`, times their float32 `scales`, plus their `offsets`, rounded once."""
    # Dynamo cannot trace the method of the same name on a subclass, such as vLLM's parameters.
    groups, scales = torch.unflatten(codes, -1, (scales.shape[-1], -1)), scales.unsqueeze(-1)
    if torch.compiler.is_compiling():
        values = groups * scales if offsets is None else groups * scales + offsets.unsqueeze(-1)
        return values.to(dtype).flatten(-2)
    # With `out`, a card casts as it reads and writes, so no float32 copy of the layer exists.
    values = torch.empty(groups.shape, dtype=dtype, device=codes.device)
    if offsets is None:
        return torch.mul(groups, scales, out=values).flatten(-2)
    return torch.addcmul(offsets.unsqueeze(-1), groups, scales, out=values).flatten(-2)


def scale_(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each row's equal groups of `values`, in place, by that row's `scales`."""
    return values.view(*scales.shape, -1).mul_(scales.unsqueeze(-1)).view(values.shape)
