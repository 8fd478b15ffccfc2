"""Codes of a few bits, packed into bytes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def bit_fields(packed: Tensor, bits: int, dim: int, high_first: bool = False) -> Tensor:
    """The fields of each byte, as uint8, along a new dimension `dim`."""
    data, shifts = packed.view(torch.uint8), range(0, 8, bits)
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in (shifts[::-1] if high_first else shifts)], dim)


def unpack(packed: Tensor, bits: int, high_first: bool = False) -> Tensor:
    """For neighbouring columns that share a byte."""
    return bit_fields(packed, bits, -1, high_first).flatten(-2)


def look_up(table: Sequence[float], codes: Tensor) -> Tensor:
    """In float32."""
    # Not blocking: an ordinary copy would wait for all the kernels that are queued.
    levels = torch.tensor(table, dtype=torch.float32, device="cpu").to(codes.device, non_blocking=True)
    return levels.index_select(0, codes.flatten().int()).view(codes.shape)


def by_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each row's equal groups of `values`, in place, by that row's `scales`."""
    return values.view(*scales.shape, -1).mul_(scales.unsqueeze(-1)).view(values.shape)
