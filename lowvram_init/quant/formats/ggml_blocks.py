"""How each of GGUF's quantized types lays out a block's bytes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowvram_init.quant.packing import bit_fields, look_up_pairs, unpack

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Terms(NamedTuple):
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


def _q8_0(scale: Tensor, codes: Tensor) -> Terms:
    return Terms(codes.view(torch.int8), _half(scale))


def _q4_0(scale: Tensor, low: Tensor) -> Terms:
    return Terms(_centred(_planes(low, 4, 16), 8), _half(scale))


def _q4_1(scale: Tensor, offset: Tensor, low: Tensor) -> Terms:
    return Terms(_planes(low, 4, 16), _half(scale), _half(offset))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Terms:
    codes = _planes(low, 4, 16).add_(unpack(high, 1), alpha=16)
    return Terms(_centred(codes, 16), _half(scale))


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> Terms:
    codes = _planes(low, 4, 16).add_(unpack(high, 1), alpha=16)
    return Terms(codes, _half(scale), _half(offset))


def _q2_k(small: Tensor, low: Tensor, scale: Tensor, floor: Tensor) -> Terms:
    return Terms(_planes(low, 2, 32), _half(scale) * (small & 15), -_half(floor) * (small >> 4))


def _q3_k(high: Tensor, low: Tensor, small: Tensor, scale: Tensor) -> Terms:
    scales = _planes(small[:, :8], 4, 8).add_(_planes(small[:, 8:], 2, 4), alpha=16)
    codes = _planes(low, 2, 32).add_(_planes(high, 1, 32), alpha=4)
    return Terms(_centred(codes, 4), _half(scale) * _centred(scales, 32))


def _with_six_bit_scales(codes: Tensor, scale: Tensor, floor: Tensor, small: Tensor) -> Terms:
    """Eight scales and eight floors in twelve bytes. The last four of each borrow the top bits of the first four."""
    first = torch.unflatten(small[:, :8], 1, (2, 4))
    last = bit_fields(small[:, 8:], 4, -2).add_(first >> 6, alpha=16)
    scales, floors = torch.cat([first & 63, last], dim=2).unbind(1)
    return Terms(codes, _half(scale) * scales, -_half(floor) * floors)


def _q4_k(scale: Tensor, floor: Tensor, small: Tensor, low: Tensor) -> Terms:
    return _with_six_bit_scales(_planes(low, 4, 32), scale, floor, small)


def _q5_k(scale: Tensor, floor: Tensor, small: Tensor, high: Tensor, low: Tensor) -> Terms:
    codes = _planes(low, 4, 32).add_(_planes(high, 1, 32), alpha=16)
    return _with_six_bit_scales(codes, scale, floor, small)


def _q6_k(low: Tensor, high: Tensor, small: Tensor, scale: Tensor) -> Terms:
    codes = _planes(low, 4, 64).add_(_planes(high, 2, 32), alpha=16)
    return Terms(_centred(codes, 32), _half(scale) * small.view(torch.int8))


def _tq1_0(codes: Tensor, scale: Tensor) -> Terms:
    """A byte is a fraction in base three. Each multiplication by three brings its next digit to the front."""
    powers = (3 ** torch.arange(5, device=codes.device)).to(torch.uint8).unsqueeze(-1)
    runs = zip(codes.split([32, 16, 4], dim=1), (5, 5, 4), strict=True)
    fronts = torch.cat([(run.unsqueeze(1) * powers[:digits]).flatten(1) for run, digits in runs], dim=1)
    return Terms((fronts > 170).to(torch.int8).sub_((fronts < 86).to(torch.int8)), _half(scale))


def _tq2_0(codes: Tensor, scale: Tensor) -> Terms:
    return Terms(_centred(_planes(codes, 2, 32), 1), _half(scale))


def _levels(levels: tuple[int, ...], field: Tensor, width: int) -> Tensor:
    """The levels of 4-bit codes that lie as `_planes` reads them."""
    high, low = look_up_pairs(levels, field, torch.int8).view(len(field), -1, width, 2).unbind(-1)
    return torch.cat([low, high], dim=2).flatten(1)


def _iq4_nl(scale: Tensor, codes: Tensor) -> Terms:
    return Terms(_levels(_IQ4_LEVELS, codes, 16), _half(scale))


def _iq4_xs(scale: Tensor, small: Tensor, codes: Tensor) -> Terms:
    scales = unpack(small[:, 2:], 4).add_(unpack(small[:, :2], 2), alpha=16)
    return Terms(_levels(_IQ4_LEVELS, codes, 16), _half(scale) * _centred(scales, 32))


def _mxfp4(exponent: Tensor, codes: Tensor) -> Terms:
    return Terms(_levels(_DOUBLED_E2M1, codes, 16), _look_up("MXFP4", exponent))


def _nvfp4(scales: Tensor, codes: Tensor) -> Terms:
    return Terms(_levels(_DOUBLED_E2M1, codes, 8), _look_up("NVFP4", scales))


@functools.cache
def _read_table(name: str) -> np.ndarray:
    """By index: a type's scale, a type's run of four or eight weights, or eight signs. `gguf` has the values."""
    from gguf import quants

    every_byte = np.arange(256, dtype=np.uint8)[:, None]
    if name == "MXFP4":
        return quants.MXFP4.e8m0_to_fp32_half(every_byte)
    if name == "NVFP4":
        return quants.NVFP4.ue4m3_to_fp32(every_byte).astype(np.float32)
    if name in ("eight signs", "seven signs"):  # With seven, the eighth follows from their parity.
        signs = every_byte if name == "eight signs" else np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)[:, None]
        return 1 - 2 * np.unpackbits(signs, axis=1, bitorder="little").astype(np.int8)
    kind = getattr(quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.int8)


@torch.library.custom_op("lowvram::ggml_table", mutates_args=())
def _table(name: str, device: torch.device) -> Tensor:
    """It is an operator so that a compiler does not trace `gguf`. An ordinary copy would wait for queued kernels."""
    return torch.from_numpy(_read_table(name)).to(device, non_blocking=True, copy=True)


@_table.register_fake
def _empty_table(name: str, device: torch.device) -> Tensor:
    table = _read_table(name)
    return torch.empty(table.shape, dtype=getattr(torch, table.dtype.name), device=device)


def _look_up(name: str, indices: Tensor) -> Tensor:
    return _table(name, indices.device).index_select(0, indices.int().flatten()).view(len(indices), -1)


def _words(field: Tensor, size: int) -> Tensor:
    """The numbers of `size` bytes each, lowest byte first."""
    parts = torch.unflatten(field, 1, (-1, size)).int().unbind(-1)
    return functools.reduce(lambda high, low: high << 8 | low, reversed(parts))


def _cut(words: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each word."""
    shifts = torch.arange(0, bits * count, bits, dtype=words.dtype, device=words.device)
    return (words.unsqueeze(-1) >> shifts).bitwise_and_((1 << bits) - 1).flatten(1)


def _odd(scale: Tensor, small: Tensor, unit: float) -> Tensor:
    """The types with a table multiply their block's scale by an odd number for each group."""
    return scale * unit * (2 * small + 1)


def _with_signs_and_scales(name: str, scale: Tensor, indices: Tensor, rest: Tensor, unit: float) -> Terms:
    """In `rest`, each group has a word with four times seven signs, and its scale on top."""
    words = _words(rest, 4)
    codes = _look_up(name, indices).mul_(_look_up("seven signs", _cut(words, 7, 4)))
    return Terms(codes, _odd(_half(scale), words >> 28 & 15, unit))


def _iq2_xxs(scale: Tensor, groups: Tensor) -> Terms:
    indices, rest = torch.unflatten(groups, 1, (8, 2, 4)).unbind(2)
    return _with_signs_and_scales("IQ2_XXS", scale, indices, rest.flatten(1), 1 / 8)


def _iq3_xxs(scale: Tensor, indices: Tensor, rest: Tensor) -> Terms:
    return _with_signs_and_scales("IQ3_XXS", scale, indices, rest, 1 / 4)


def _iq2_xs(scale: Tensor, runs: Tensor, small: Tensor) -> Terms:
    words = _words(runs, 2)
    codes = _look_up("IQ2_XS", words & 511).mul_(_look_up("seven signs", words >> 9))
    return Terms(codes, _odd(_half(scale), unpack(small, 4), 1 / 8))


def _iq2_s(scale: Tensor, low: Tensor, signs: Tensor, high: Tensor, small: Tensor) -> Terms:
    codes = _look_up("IQ2_S", low.int().add_(unpack(high, 2), alpha=256)).mul_(_look_up("eight signs", signs))
    return Terms(codes, _odd(_half(scale), unpack(small, 4), 1 / 8))


def _iq3_s(scale: Tensor, low: Tensor, high: Tensor, signs: Tensor, small: Tensor) -> Terms:
    codes = _look_up("IQ3_S", low.int().add_(unpack(high, 1), alpha=256)).mul_(_look_up("eight signs", signs))
    return Terms(codes, _odd(_half(scale), unpack(small, 4), 1))


def _in_eighths(low: Tensor, high: Tensor, is_lowered: Tensor) -> Tensor:
    """IQ1's weights are -1, 0 or 1, and each group of them is moved up or down by an eighth."""
    codes = _look_up("IQ1_S", low.int().add_(high, alpha=256)).view(*is_lowered.shape, -1)
    return torch.add((1 - 2 * is_lowered.to(torch.int8)).unsqueeze(-1), codes, alpha=8).flatten(1)


def _iq1_s(scale: Tensor, low: Tensor, rest: Tensor) -> Terms:
    words = _words(rest, 2)
    return Terms(_in_eighths(low, _cut(words, 3, 4), words >> 15), _odd(_half(scale), words >> 12 & 7, 1 / 8))


def _iq1_m(low: Tensor, high: Tensor, small: Tensor) -> Terms:
    """The block's scale is spread over the top four bits of four words."""
    nibbles, tops = unpack(high, 4), small[:, 1::2] >> 4
    scale = _half((tops[:, 0::2] | tops[:, 1::2] << 4).contiguous())
    return Terms(_in_eighths(low, nibbles & 7, nibbles >> 3), _odd(scale, _cut(_words(small, 2), 3, 4), 1 / 8))


class Block(NamedTuple):
    """One type's block."""

    weights: int
    fields: tuple[int, ...]  # These are sizes in bytes. Those of two are float16 scales.
    terms: Callable[..., Terms]
    traffic: float  # Eager decoding moves this many bytes for each weight.
    scratch: float = 1.6  # It holds this many for each weight, beside its result.
    # With no float16 field: the bytes that have the scales' exponents, and a value for them that gives small scales.
    exponents: tuple[slice, int] | None = None


BLOCKS = {
    "Q8_0": Block(32, (2, 32), _q8_0, 3.3, 0.2),
    "Q4_0": Block(32, (2, 16), _q4_0, 8.8),
    "Q4_1": Block(32, (2, 2, 16), _q4_1, 7.1),
    "Q5_0": Block(32, (2, 4, 16), _q5_0, 15),
    "Q5_1": Block(32, (2, 2, 4, 16), _q5_1, 13.3),
    "Q2_K": Block(256, (16, 64, 2, 2), _q2_k, 8.7),
    "Q3_K": Block(256, (32, 64, 12, 2), _q3_k, 15.8),
    "Q4_K": Block(256, (2, 2, 12, 128), _q4_k, 7.8),
    "Q5_K": Block(256, (2, 2, 12, 32, 128), _q5_k, 13.9),
    "Q6_K": Block(256, (128, 64, 16, 2), _q6_k, 15.4),
    "IQ1_S": Block(256, (2, 32, 16), _iq1_s, 13.2),
    "IQ1_M": Block(256, (32, 16, 8), _iq1_m, 13.3, exponents=(slice(55, 56), 0x10)),
    "IQ2_XXS": Block(256, (2, 64), _iq2_xxs, 15.4),
    "IQ2_XS": Block(256, (2, 64, 8), _iq2_xs, 15.9),
    "IQ2_S": Block(256, (2, 32, 32, 8, 8), _iq2_s, 12.9),
    "IQ3_XXS": Block(256, (2, 64, 32), _iq3_xxs, 16.3),
    "IQ3_S": Block(256, (2, 64, 8, 32, 4), _iq3_s, 15),
    "IQ4_NL": Block(32, (2, 16), _iq4_nl, 10.8),
    "IQ4_XS": Block(256, (2, 6, 128), _iq4_xs, 11.2),
    "TQ1_0": Block(256, (52, 2), _tq1_0, 17.2, 2),
    "TQ2_0": Block(256, (64, 2), _tq2_0, 8.3),
    "MXFP4": Block(32, (1, 16), _mxfp4, 11, exponents=(slice(0, 1), 0x78)),
    "NVFP4": Block(64, (4, 32), _nvfp4, 11.6, exponents=(slice(0, 4), 0x10)),
}
