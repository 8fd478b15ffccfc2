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
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import UnsupportedError
from lowvram_init.model.model import Delta, Model, Weight
from lowvram_init.quant.linear import BRANCH, SideAdapter


class _Part(NamedTuple):
    """The part of an adapter's change that goes to a weight's rows from `row` on."""

    adapter: Adapter
    strength: float
    row: int
    rows: slice
    columns: slice

    def shapes(self) -> list[torch.Size]:
        return [factor.shape for factor in self.adapter.factors(self.rows, self.columns, read_shape)]

    def factor(self, index: int) -> Tensor:
        return self.adapter.scaled_factors(self.rows, self.columns, self.strength)[index]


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
    if weight.tensor_names[0] != "weight" or weight.like.dim() != 2:
        raise UnsupportedError(
            f"A LoRA changes {weight.name}, which is stored quantized and is not the weight of a linear layer or an "
            "embedding. Use weights that are not quantized."
        )
    # The branch is added last, so it cannot take what a later adapter, such as a DoRA, must multiply.
    is_sum = all(part.adapter.arithmetic.bypass for part in parts)
    low_rank = [part for part in parts if is_sum and part.adapter.is_low_rank]
    others = [part for part in parts if not (is_sum and part.adapter.is_low_rank)]
    return _branch(weight, low_rank) + _side_adapters(weight, others)


def _parts(weight: Weight) -> list[_Part]:
    parts = []
    for part in weight.slices:
        columns = slice(part.source_column, part.source_column + part.box.columns)
        for delta in part.source.deltas if isinstance(part.source, StoredTensor) else ():
            if own := delta.within(part.source_row, part.box.rows, part.box.row):
                scaled, rows = adapter_of(own), slice(own.change_row, own.change_row + own.rows)
                parts.append(_Part(scaled.adapter, scaled.strength, own.row, rows, columns))
    return parts


def _branch(weight: Weight, parts: Sequence[_Part]) -> list[Weight]:
    """All the low-rank changes together take two matmuls."""
    if not parts:
        return []
    height, width = weight.like.shape

    def down() -> Tensor:
        return torch.cat([part.factor(1) for part in parts])

    def up() -> Tensor:
        ups = [part.factor(0) for part in parts]
        margins = [(0, 0, part.row, height - part.row - len(up)) for part, up in zip(parts, ups, strict=True)]
        return torch.cat([nn.functional.pad(up, margin) for up, margin in zip(ups, margins, strict=True)], dim=1)

    rank = sum(part.shapes()[1][0] for part in parts)
    return [_registered(weight, BRANCH[0], (rank, width), down), _registered(weight, BRANCH[1], (height, rank), up)]


def _side_adapters(weight: Weight, parts: Sequence[_Part]) -> list[Weight]:
    weights, adapters = [], []
    for number, part in enumerate(parts):
        names = []
        for index, shape in enumerate(part.shapes()):
            names.append(f"adapter_{number}_{index}")
            weights.append(_registered(weight, names[-1], shape, functools.partial(part.factor, index)))
        rows, columns = (part.rows.start, part.rows.stop), (part.columns.start, part.columns.stop)
        adapters.append(SideAdapter(part.adapter.arithmetic, tuple(names), part.row, rows, columns))
    for owner in weight.owners.values() if adapters else ():
        vars(owner)["side_adapters"] = tuple(adapters)
    return weights


def _registered(weight: Weight, name: str, shape: Sequence[int], compute: Callable[[], Tensor]) -> Weight:
    parameter = nn.Parameter(weight.like.new_empty(shape), requires_grad=False)
    for owner in weight.owners.values():
        owner.register_parameter(name, parameter)
    # No cache entry holds it, so it needs no fingerprint of its own.
    return Weight(f"{weight.path}.{name}", parameter, weight.owners, [], deltas=(Delta(compute, fingerprint=""),))
