"""What an adapter must do."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from lowvram_init.adapters.alpha import Alpha
from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.quant.linear import Arithmetic

ADAPTERS: list[type[Adapter]] = []
ALL = slice(None)
# PEFT's state dicts put the adapter's name after a tensor's own.
NAMED = r"(\.default(_\d+)?)?"
Reader = Callable[[StoredTensor, slice], Tensor]  # It gives rows of a tensor, as a matrix in float32.


def read_values(tensor: StoredTensor, rows: slice) -> Tensor:
    start, stop, _ = rows.indices(as_rows(tensor.shape)[0])
    return tensor.read_rows(start, stop - start).float()


def read_shape(tensor: StoredTensor, rows: slice) -> Tensor:
    return torch.empty(as_rows(tensor.shape), dtype=torch.float32, device="meta")[rows]


@dataclass(eq=False)
class Adapter(abc.ABC):
    """One file's change to one tensor of one layer.

    The tensor is seen as a matrix, with its rows in the order that the file's trainer had. An adapter is built and
    checked from the header, and keeps no values: it reads a few small matrices, its factors, for each part of the
    tensor that is asked for. Its `arithmetic` turns those into merged rows, or into an output beside a quantized layer.
    """

    endings: ClassVar[Mapping[str, str]]  # For each role of a tensor, the pattern of what follows the layer's name.
    leaf: ClassVar[str] = "weight"  # This is the layer's tensor that it changes.
    wraps: ClassVar[bool] = False  # Whether it takes the layer's other adapter as `inner`, and stands in its place.
    is_low_rank: ClassVar[bool] = False  # Whether its factors are `up` and `down`, which can join a layer's branch.

    tensors: Mapping[str, StoredTensor]  # These are all that the file has for the layer, by role.
    base: StoredTensor
    alpha: Alpha
    inner: Adapter | None = None

    @abc.abstractmethod
    def check(self) -> None:
        """From the header alone, raise ValueError unless its tensors fit one another and `base`."""

    @abc.abstractmethod
    def factors(self, rows: slice, columns: slice, read: Reader) -> list[Tensor]:
        """What `arithmetic` needs for this part of the tensor. The change is proportional to the first."""

    @property
    @abc.abstractmethod
    def arithmetic(self) -> Arithmetic: ...

    @property
    def rank(self) -> int | None:
        """What alpha is divided by. It is None where alpha does not count."""
        return None

    @property
    def stored_down(self) -> StoredTensor | None:
        """The second factor of a low-rank change, if it is a stored matrix as it is."""
        return None

    def scaled_factors(self, rows: slice, columns: slice, strength: float) -> list[Tensor]:
        first, *others = self.factors(rows, columns, read_values)
        return [first * (strength * self.scaling), *others]

    def merged(self, values: Tensor, start: int, strength: float) -> Tensor:
        """`values` are whole rows in float32, from row `start` on."""
        rows, columns = slice(start, start + len(values)), slice(0, values.shape[1])
        return self.arithmetic.merge(values, self.scaled_factors(rows, columns, strength), rows, columns)

    @functools.cached_property
    def scaling(self) -> float:
        return 1.0 if self.rank is None else self.alpha.scaling(self.rank)

    def shape_of(self, role: str) -> tuple[int, ...]:
        if role not in self.tensors:
            raise ValueError(f"lacks its {role} tensor")
        tensor = self.tensors[role]
        if len(tensor.shape) < 2 or not tensor.numel:
            raise ValueError(f"has the shape {list(tensor.shape)} in its {role} tensor, which is no matrix")
        return tensor.shape

    def product_shape(self, up: str, down: str, core: str | None = None, up_transposed: bool = False) -> list[int]:
        """The rows and columns of `up @ down`, with a convolution's Tucker core between them if the file has one."""
        rows, up_rank = as_rows(self.shape_of(up))
        if up_transposed:
            rows, up_rank = up_rank, rows
        down_rank, columns = as_rows(self.shape_of(down))
        middle: Sequence[int] = self.shape_of(core) if core and core in self.tensors else (down_rank, down_rank)
        if (up_rank, down_rank) != tuple(middle[:2]):
            raise ValueError(f"has different ranks in its {up} and {down} tensors")
        return [rows, columns * math.prod(middle[2:])]

    def read_down(self, down: str, core: str, read: Reader) -> Tensor:
        """The right half of a product, with its Tucker core multiplied in if the file has one."""
        values = read(self.tensors[down], ALL)
        if core not in self.tensors:
            return values
        kernel = read(self.tensors[core], ALL).unflatten(1, (len(values), -1))
        return torch.einsum("ijk,jc->ick", kernel, values).flatten(1)

    def require_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != as_rows(self.base.shape):
            raise ValueError(f"is for a layer that is {list(self.base.shape)}, not {list(shape)}")


A = TypeVar("A", bound=type[Adapter])


def register(adapter: A) -> A:
    ADAPTERS.append(adapter)
    return adapter
