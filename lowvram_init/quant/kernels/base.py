"""What a kernel must say, and the kernels that exist."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from lowvram_init.quant.compiling import compiled
from lowvram_init.quant.formats.base import LEAST_SCRATCH, Format, by_rows
from lowvram_init.quant.rotation import rotate

Capability = tuple[int, int]
KERNELS: list[type[Kernel]] = []  # by rank


class Cards(NamedTuple):
    """The cards that a kernel exists on. `docs/kernels.md` gives the source of each range."""

    oldest: Capability = (0, 0)
    gone_from: Capability = (99, 0)
    nvidia_only: bool = False

    def include(self, capability: Capability | None) -> bool:
        """Other devices have no capability, and there the start-up check decides."""
        if capability is None:
            return not self.nvidia_only
        return self.oldest <= capability < self.gone_from

    def with_compiler(self) -> Cards:
        """Before 8.0, Inductor compiles nothing in bfloat16."""
        return Cards(max(self.oldest, (8, 0)), self.gone_from, nvidia_only=True)


@dataclass(frozen=True)
class LayerShape:
    """All that a kernel may care about in a linear layer."""

    out_features: int
    in_features: int
    bias: bool
    dtype: torch.dtype
    one_scale: bool = False  # its file gives all its rows the same scale


@dataclass(frozen=True)
class Kernel(abc.ABC):
    """One way to multiply by a weight in one format, on the tensors as they are stored.

    A load asks every registered class for its kernels of a format, and tries them by rank. A layer gets the first that
    exists on the card, takes its shape and passes the start-up check. The layers of a format then share that object, so
    that their blocks share a compiled graph.
    """

    name: ClassVar[str]  # for the `kernel` option; classes may share one
    rank: ClassVar[int]  # the lowest is tried first
    needs_vllm: ClassVar[bool] = False
    needs_one_scale: ClassVar[bool] = False  # it reads the first row's scale for all rows

    format: Format
    compiled: bool = False  # its PyTorch steps go through torch.compile
    scratch: int = LEAST_SCRATCH  # the bytes of temporaries that eager decoding may take

    @classmethod
    @abc.abstractmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        """Its kernels for this format, best first, if it takes the format."""

    @abc.abstractmethod
    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """`x` times the transposed weight that the format's `tensors` hold, plus `bias`."""

    @property
    def cards(self) -> Cards:
        return Cards()

    @property
    def activations(self) -> Format | None:
        """What it quantizes each token to. A weight-only kernel leaves them alone."""
        return None

    @property
    def is_default(self) -> bool:
        """Whether it is tried unasked."""
        return self.activations is None or self.format.w8a8_by_default

    @property
    def arithmetic(self) -> str | None:
        """`int8` or `fp8`, where `plan` may credit it with the card's speed in that type."""
        return None

    @property
    def decode_traffic(self) -> float:
        """The bytes of card memory that it reads and writes for each weight, before its matmul."""
        return 0

    def why_not(self, shape: LayerShape, device: torch.device) -> str | None:
        """The reason, if it does not take this layer."""
        return None

    @property
    def label(self) -> str:
        return f"{self.name}, compiled" if self.compiled and self.activations else self.name

    @property
    def parts(self) -> Sequence[Kernel]:
        """The kernels that do its work."""
        return (self,)

    def step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run one of its PyTorch steps. A block that is being compiled takes the step into its own graph."""
        if self.compiled and not torch.compiler.is_compiling():
            return compiled(function, self.format)(*arguments)
        return function(*arguments)

    def decoded(self, decode: Callable[..., Tensor], tensors: Sequence[Tensor], columns: int, dtype: Any) -> Tensor:
        """`decode(format, tensors, dtype)` of the whole layer."""
        if self.compiled and not torch.compiler.is_compiling():
            # Dynamo would compile anew for each shape of a parameter.
            weight: Tensor = self.step(decode, self.format, [tensor.data for tensor in tensors], dtype)
            return weight
        step = self.format.rows_within(self.scratch, tensors[0].shape[0], columns)
        return by_rows(lambda part: decode(self.format, part, dtype), tensors, step, columns, dtype)

    def rotated(self, x: Tensor) -> Tensor:
        """The input, for a weight that stays rotated."""
        if self.format.rotation == 1:
            return x
        rows: Tensor = self.step(rotate, x.reshape(-1, x.shape[-1]), self.format.rotation)
        return rows.view(x.shape)


K = TypeVar("K", bound=type[Kernel])


def register(kernel: K) -> K:
    KERNELS.append(kernel)
    KERNELS.sort(key=lambda known: known.rank)
    return kernel
