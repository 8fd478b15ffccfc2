"""What a format must say, and what follows from that."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

# Addresses of the rows and of each tensor, then the number of rows and their length. False for NaN or infinity.
DirectEncoder = Callable[..., bool]
FORMATS: dict[str, Format] = {}  # those that the quantization option can name
_KINDS: dict[str, type[Format]] = {}
_DECODED_AT_ONCE = 1 << 22  # weights
LEAST_SCRATCH = 16 << 20  # the bytes of temporaries that decoding may take, however full the card is
# The first of the bit patterns that are NaN or infinity, in the 8-bit floats, which PyTorch cannot reduce.
_FIRST_SPECIAL = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}


class TensorSpec(NamedTuple):
    """One of the tensors that hold a layer. It has a row for each of the weight's."""

    name: str  # of the layer's parameter; the first is "weight"
    shape: tuple[int, int]
    dtype: torch.dtype
    per_row: bool = False  # it describes whole rows, so a slice of columns keeps all of it
    holds: torch.dtype | None = None  # the floats whose bits it holds, where `dtype` is an integer type

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Format(abc.ABC):
    """A way to store a weight matrix. Subclasses are frozen dataclasses, so that equal settings are one format."""

    kind: ClassVar[str] = ""  # names the class in exports; a format without one cannot be exported
    error_limit: ClassVar[float] = 0.04  # the summary names layers that lose more
    scratch_per_weight: ClassVar[int] = 9  # bytes that `encode` needs, its input included
    w8a8_by_default: ClassVar[bool] = False  # quantizing the activations too costs little
    needs_whole_layer: ClassVar[bool] = False  # then it has `quantize_layer` and its own kernels, and no `encode`
    rotation: int = 1  # the size of the Hadamard rotation that the stored weight has had

    def __init_subclass__(cls) -> None:
        if vars(cls).get("kind"):
            _KINDS[cls.kind] = cls

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """As users see it."""

    @abc.abstractmethod
    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        """The first is int8 whatever its bits mean: models take that dtype as the sign of a quantized weight."""

    @abc.abstractmethod
    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The values of the rows that `tensors` hold."""

    def decode_rotated(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The same, with the `rotation` left in."""
        return self.decode(tensors, dtype)

    @property
    def decode_scratch(self) -> float:
        """The bytes of temporaries, for each weight, that eager decoding holds beside its result."""
        return 8

    @property
    def decode_traffic(self) -> float:
        """The bytes, for each weight, that eager decoding to 16 bits reads and writes."""
        return self.bytes_per_weight + 2 + 2 * self.decode_scratch

    @property
    def bytes_per_weight(self) -> float:
        columns = self.column_multiple
        return sum(spec.nbytes for spec in self.tensors(1, columns) if not spec.per_row) / columns

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The tensors for float32 `rows`, which may serve as scratch. Formats that we only read have none."""
        raise NotImplementedError(f"lowvram does not make {self.name}")

    @property
    def can_encode(self) -> bool:
        return type(self).encode is not Format.encode

    def quantize_layer(self, weight: Tensor) -> nn.Parameter:
        raise NotImplementedError(f"{self.name} is made by rows")

    @property
    def column_multiple(self) -> int:
        """A layer's width must be a multiple of this, and so must each tensor-parallel slice of it."""
        return 1

    def fitted(self, columns: int) -> Format | None:
        """What to make of a layer this wide, when this format is asked for. None leaves it unquantized."""
        return None if columns % self.column_multiple else self

    @property
    def kernel_format(self) -> Format | None:
        """The 8-bit format whose W8A8 kernels can multiply it. The rows' scales must be its last tensor."""
        return None

    def kernel_codes(self, tensors: Sequence[Tensor]) -> Tensor:
        """The codes in `kernel_format`, for a format that packs its own."""
        return tensors[0]

    def direct_encoder(self, dtype: torch.dtype, columns: int) -> DirectEncoder | None:
        """A faster `encode` for the CPU, on addresses."""
        return None

    def is_finite(self, index: int, rows: Tensor) -> bool:
        """Whether these rows of the tensor at `index` are free of NaN and infinity."""
        holds = self.tensors(1, self.column_multiple)[index].holds
        if holds in _FIRST_SPECIAL:
            return int((rows.view(torch.int8) & 0x7F).max()) < _FIRST_SPECIAL[holds]
        if holds == torch.float8_e8m0fnu:
            return int(rows.max()) < 255
        return all_finite(rows if holds is None else rows.view(holds))

    def random_tensors(self, rows: int, columns: int, generator: torch.Generator) -> list[Tensor]:
        """Any codes, with finite scales, on the host. The start-up check so needs no encoder."""
        tensors: list[Tensor] = []
        for spec in self.tensors(rows, columns):
            meaning = spec.holds or spec.dtype
            shape = (rows, spec.shape[1] * spec.dtype.itemsize // meaning.itemsize)
            draws = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            if not meaning.is_floating_point:
                values = (256 * draws).to(torch.uint8)
            else:
                values = 0.25 + draws if tensors else 4 * draws - 2  # only the first tensor has signs
            tensors.append(values.to(meaning).view(spec.dtype))
        return tensors

    def column_ranges(self, width: int, start: int, count: int) -> list[list[range]]:
        """For each tensor of a layer `width` wide, the columns that hold `count` of the weight's from `start`."""
        return [
            [range(size) if spec.per_row else range(size * start // width, size * (start + count) // width)]
            for spec in self.tensors(1, width)
            for size in spec.shape[1:]
        ]

    def segments(self, rows: int) -> tuple[tuple[Format, int], ...]:
        """The runs of rows that each have their own tensors."""
        return ((self, rows),)

    def nbytes(self, weight: Tensor, device: torch.device) -> int:
        return sum(spec.nbytes for spec in self.tensors(math.prod(weight.shape[:-1]), weight.shape[-1]))

    def quantize(self, weight: Tensor) -> tuple[Tensor, ...]:
        return self.encode(weight.to(torch.float32, copy=True))

    def rows_within(self, scratch: int, rows: int, columns: int) -> int:
        """How many of a layer's rows can be decoded at once with that many bytes of temporaries."""
        if torch.compiler.is_compiling() or rows * columns * self.decode_scratch <= scratch:  # a compiler fuses them
            return rows
        return max(1, int(scratch / (self.decode_scratch + 2)) // columns)  # a run's result is a temporary too

    def decode_layer(self, tensors: Sequence[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
        """`decode`, in little memory."""
        step = tensors[0].shape[0] if torch.compiler.is_compiling() else max(1, _DECODED_AT_ONCE // columns)
        return by_rows(lambda part: self.decode(part, dtype), tensors, step, columns, dtype)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **dataclasses.asdict(self)}  # type: ignore[call-overload]


def register(format: Format) -> Format:
    """Let the quantization option name it."""
    FORMATS[format.name] = format
    return format


def described(description: Mapping[str, Any]) -> Format:
    """The inverse of `Format.describe`, after JSON. Raises KeyError, TypeError or ValueError."""
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in description.items()}
    return _KINDS[str(settings.pop("kind"))](**settings)


def by_rows(
    decode: Callable[[Sequence[Tensor]], Tensor], tensors: Sequence[Tensor], step: int, columns: int, dtype: torch.dtype
) -> Tensor:
    """Decode `step` rows at a time."""
    rows = tensors[0].shape[0]
    if rows <= step:
        return decode(tensors)
    result = tensors[0].new_empty((rows, columns), dtype=dtype)
    for start in range(0, rows, step):
        result[start : start + step] = decode([tensor[start : start + step] for tensor in tensors])
    return result


def all_finite(values: Tensor) -> bool:
    if not values.is_floating_point() or not values.numel():
        return True
    return all(map(math.isfinite, torch.stack(values.aminmax()).tolist()))
