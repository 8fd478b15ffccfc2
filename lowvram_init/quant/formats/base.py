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


class TensorSpec(NamedTuple):
    """One of the tensors that hold a layer. It has a row for each of the weight's."""

    name: str  # of the layer's parameter; the first is "weight"
    shape: tuple[int, int]
    dtype: torch.dtype
    per_row: bool = False  # it describes whole rows, so a slice of columns keeps all of it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Format(abc.ABC):
    """A way to store a weight matrix. Subclasses are frozen dataclasses, so that equal settings are one format."""

    kind: ClassVar[str] = ""  # names the class in exports; a format without one cannot be exported
    error_limit: ClassVar[float] = 0.04  # the summary names layers that lose more
    scratch_per_weight: ClassVar[int] = 9  # bytes that `encode` needs, its input included
    default_kernels: ClassVar[tuple[str, ...]] = ()  # tried unasked, before the reference
    needs_whole_layer: ClassVar[bool] = False  # then it has `quantize_layer` and its own kernels, and no `encode`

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
        """The format whose kernels multiply what `lower` gives. With None, the weight is decoded for each call."""
        return None

    def lower(self, x: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        return x, tensors

    def direct_encoder(self, dtype: torch.dtype, columns: int) -> DirectEncoder | None:
        """A faster `encode` for the CPU, on addresses."""
        return None

    def is_finite(self, index: int, rows: Tensor) -> bool:
        """Whether these rows of the tensor at `index` are free of NaN and infinity."""
        return all_finite(rows)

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

    def decode_layer(self, tensors: Sequence[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
        return by_rows(lambda *part: self.decode(part, dtype), tensors, columns, dtype)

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


def by_rows(decode: Callable[..., Tensor], tensors: Sequence[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
    """Decode a few rows at a time, since the temporaries are several times the result. A compiler fuses them away."""
    rows, step = tensors[0].shape[0], max(1, _DECODED_AT_ONCE // columns)
    if torch.compiler.is_compiling() or rows <= step:
        return decode(*tensors)
    result = tensors[0].new_empty((rows, columns), dtype=dtype)
    for start in range(0, rows, step):
        result[start : start + step] = decode(*(tensor[start : start + step] for tensor in tensors))
    return result


def all_finite(values: Tensor) -> bool:
    if not values.is_floating_point() or not values.numel():
        return True
    return all(map(math.isfinite, torch.stack(values.aminmax()).tolist()))
