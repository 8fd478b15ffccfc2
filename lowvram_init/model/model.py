"""A model that is built but not loaded: its components, their weights, and where each weight's bytes are."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.index import Checkpoint
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.planning.options import Scheme
from lowvram_init.quant.kernels import Kernel
from lowvram_init.quant.linear import TorchLinears


class Role(enum.Enum):
    DIT = "dit"
    ENCODER = "encoder"
    VAE = "vae"
    OTHER = "other"


def as_rows(shape: Sequence[int]) -> tuple[int, int]:
    """Every tensor is read as a matrix: its first dimension by all the others."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


@dataclass(frozen=True, eq=False)
class WeightSlice:
    """A rectangle of a source that goes to a rectangle of a weight. A tensor as source is already in memory."""

    source: StoredTensor | Tensor
    rows: int
    columns: int
    row_length: int  # of the source: more than `columns` where tensor parallelism slices them
    source_row: int = 0
    source_column: int = 0
    target_row: int = 0
    target_column: int = 0

    @classmethod
    def whole(cls, source: StoredTensor | Tensor) -> WeightSlice:
        rows, columns = as_rows(source.shape)
        return cls(source, rows, columns, columns)

    @property
    def read_bytes(self) -> int:
        return self.rows * self.row_length * self.source.dtype.itemsize


@dataclass(eq=False)
class Weight:
    """A parameter or buffer. With no slices, `tensor` already has its values."""

    name: str
    tensor: Tensor
    owners: dict[str, nn.Module]  # by path; several where the weight is tied
    slices: list[WeightSlice]
    scheme: Scheme | None = None
    delta: Callable[[], Tensor] | None = None  # a LoRA's change, added before quantizing

    @property
    def layer(self) -> nn.Module:
        return next(iter(self.owners.values()))

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    @property
    def sources(self) -> list[StoredTensor]:
        return [weight_slice.source for weight_slice in self.slices if isinstance(weight_slice.source, StoredTensor)]

    @property
    def checkpoint_names(self) -> list[str]:
        return list(dict.fromkeys(source.name for source in self.sources)) or [self.name]

    @property
    def padded(self) -> bool:
        """Whether the slices leave a part to be zeros, as at the end of a vocabulary."""
        return sum(weight_slice.rows * weight_slice.columns for weight_slice in self.slices) < self.tensor.numel()


@dataclass(eq=False)
class Component:
    name: str
    role: Role
    module: nn.Module
    weights: list[Weight]
    sensitive: set[nn.Module] = field(default_factory=set)  # layers that the model's author keeps unquantized


@dataclass(eq=False)
class Model:
    repository: Repository
    components: list[Component]
    checkpoints: dict[Path, Checkpoint]  # by folder
    is_pipeline: bool = True
    linears: TorchLinears = field(default_factory=TorchLinears)
    kernels: Sequence[Kernel] = ()  # the integration's, besides PyTorch's
    notes: list[str] = field(default_factory=list)

    def weights(self) -> Iterator[Weight]:
        return (weight for component in self.components for weight in component.weights)


def collect_weights(module: nn.Module, slices: Mapping[Tensor, list[WeightSlice]], taken: set[Tensor]) -> list[Weight]:
    """The parameters and buffers under `module`, each once, less those that another component has `taken`."""
    weights: dict[Tensor, Weight] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is None or tensor in taken:
                continue
            if tensor not in weights:
                ordered = sorted(
                    slices.get(tensor, ()),
                    key=lambda weight_slice: (weight_slice.target_row, weight_slice.target_column),
                )
                weights[tensor] = Weight(f"{path}.{name}".lstrip("."), tensor, {}, ordered)
            weights[tensor].owners[path] = owner
    taken.update(weights)
    return list(weights.values())
