"""An adapter on a weight that is stored quantized stays beside it, since rounding the sum would lose it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.adapters.algorithms import Adapter
from lowvram_init.adapters.algorithms.base import read_shape
from lowvram_init.adapters.change import adapter_of
from lowvram_init.checkpoint.stored import RowChange, StoredTensor
from lowvram_init.errors import UnsupportedError
from lowvram_init.model.model import Delta, Model, Weight, WeightSlice
from lowvram_init.quant.linear import BRANCH, SideAdapter


class Part(NamedTuple):
    """The part of an adapter's change that goes to a weight's rows from `row` on."""

    adapter: Adapter
    strength: float
    row: int
    rows: slice
    columns: slice

    @classmethod
    def of(cls, delta: RowChange, taken: WeightSlice) -> "Part | None":
        """`delta` changes the source of `taken`."""
        own = delta.within(taken.source_row, taken.box.rows, taken.box.row)
        if own is None:
            return None
        scaled, rows = adapter_of(own), slice(own.change_row, own.change_row + own.rows)
        columns = slice(taken.source_column, taken.source_column + taken.box.columns)
        return cls(scaled.adapter, scaled.strength, own.row, rows, columns)

    def shapes(self) -> list[torch.Size]:
        return [factor.shape for factor in self.adapter.factors(self.rows, self.columns, read_shape)]

    def factor(self, index: int) -> Tensor:
        return self.adapter.scaled_factors(self.rows, self.columns, self.strength)[index]


class Factor(NamedTuple):
    """A small matrix that is not read yet."""

    shape: Sequence[int]
    compute: Callable[[], Tensor]
    stored: StoredTensor | None = None  # A file has its very values.


def with_branches(model: Model) -> Model:
    """Gives those layers more parameters, which are then planned, read and streamed like any other."""
    components = [
        dataclasses.replace(component, weights=[new for old in component.weights for new in (old, *_beside(old))])
        for component in model.components
    ]
    return dataclasses.replace(model, components=components)


def _beside(weight: Weight) -> list[Weight]:
    parts = _parts(weight) if weight.format and weight.is_stored_quantized else []
    if not parts:
        return []
    refuse_unless_a_layers_matrix(weight)
    factors, adapters = lay_out(weight.like.shape, parts)
    for owner in weight.owners.values() if adapters else ():
        vars(owner)["side_adapters"] = adapters
    return [_registered(weight, name, factor) for name, factor in factors.items()]


def refuse_unless_a_layers_matrix(weight: Weight) -> None:
    if weight.tensor_names[0] != "weight" or weight.like.dim() != 2:
        raise UnsupportedError(
            f"A LoRA changes {weight.name}, which is quantized and is not the weight of a linear layer or an "
            "embedding. Use weights that are not quantized."
        )


def _parts(weight: Weight) -> list[Part]:
    stored = [(taken, taken.source) for taken in weight.slices if isinstance(taken.source, StoredTensor)]
    return [part for taken, source in stored for delta in source.deltas if (part := Part.of(delta, taken))]


def lay_out(
    shape: Sequence[int], parts: Sequence[Part], prefix: str = "adapter", rank_multiple: int = 1
) -> tuple[dict[str, Factor], tuple[SideAdapter, ...]]:
    """The parameters that the layer of a matrix of this `shape` needs, and the adapters outside its branch."""
    # The branch is added last, so it cannot take what a later adapter, such as a DoRA, must multiply.
    is_sum = all(part.adapter.arithmetic.bypass for part in parts)
    low_rank = [part for part in parts if is_sum and part.adapter.is_low_rank]
    others = [part for part in parts if not (is_sum and part.adapter.is_low_rank)]
    factors, adapters = _branch(shape, low_rank, rank_multiple), []
    for number, part in enumerate(others):
        own = {
            f"{prefix}_{number}_{index}": Factor(size, functools.partial(part.factor, index))
            for index, size in enumerate(part.shapes())
        }
        factors |= own
        rows, columns = (part.rows.start, part.rows.stop), (part.columns.start, part.columns.stop)
        adapters.append(SideAdapter(part.adapter.arithmetic, tuple(own), part.row, rows, columns))
    return factors, tuple(adapters)


def _branch(shape: Sequence[int], parts: Sequence[Part], rank_multiple: int) -> dict[str, Factor]:
    """All the low-rank changes together take two matmuls."""
    if not parts:
        return {}
    height, width = shape
    shared: dict[tuple[Adapter, int, int], list[Part]] = {}  # The parts of a fused layer's adapter have one `down`.
    for part in parts:
        shared.setdefault((part.adapter, part.columns.start, part.columns.stop), []).append(part)
    rank = sum(first.shapes()[1][0] for first, *_ in shared.values())
    padding = -rank % rank_multiple

    def down() -> Tensor:
        return nn.functional.pad(torch.cat([first.factor(1) for first, *_ in shared.values()]), (0, 0, 0, padding))

    def up() -> Tensor:
        joined, column = torch.zeros(height, rank + padding, dtype=torch.float32, device="cpu"), 0
        for own in shared.values():
            for part in own:
                rows = part.factor(0)
                joined[part.row : part.row + len(rows), column : column + rows.shape[1]] += rows
            column += rows.shape[1]
        return joined

    stored = parts[0].adapter.stored_down if len(parts) == 1 else None
    stored = stored if stored and stored.shape == (rank + padding, width) else None
    return {BRANCH[0]: Factor((rank + padding, width), down, stored), BRANCH[1]: Factor((height, rank + padding), up)}


def _registered(weight: Weight, name: str, factor: Factor) -> Weight:
    parameter = nn.Parameter(weight.like.new_empty(factor.shape), requires_grad=False)
    for owner in weight.owners.values():
        owner.register_parameter(name, parameter)
    # No cache entry holds it, so it needs no fingerprint of its own.
    delta = Delta(factor.compute, fingerprint="", stored=factor.stored)
    return Weight(f"{weight.path}.{name}", parameter, weight.owners, [], deltas=(delta,))
