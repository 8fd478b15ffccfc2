"""An adapter at a strength, as a stored tensor carries it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.adapters.algorithms import Adapter
from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.stored import RowChange, as_rows

_CHUNK = 1 << 20  # elements
_ROUNDING = 0.02  # Two copies in bfloat16, with alpha multiplied into one of them, differ by less than this.


@dataclass(frozen=True, eq=False)
class ScaledAdapter:
    """The `Change` that an adapter makes."""

    adapter: Adapter
    strength: float

    @property
    def file(self) -> WeightFile:
        return next(iter(self.adapter.tensors.values())).file

    @property
    def recipe(self) -> object:
        adapter = self.adapter
        base = adapter.base if adapter.wraps else None  # DoRA's lengths may span other tensors of the model.
        return [type(adapter).__name__, self.strength, dict(adapter.tensors), dict(adapter.alpha.settings), base]

    def merged(self, values: Tensor, start: int) -> Tensor:
        return self.adapter.merged(values, start, self.strength)


def adapter_of(delta: RowChange) -> ScaledAdapter:
    if not isinstance(delta.change, ScaledAdapter):
        raise TypeError(f"{delta.change} is not an adapter's change")
    return delta.change


def are_copies(first: list[RowChange], second: list[RowChange]) -> bool:
    """Whether two lists of changes do the same to one tensor, within rounding. It reads both, in chunks."""
    height = max(delta.row + delta.rows for delta in (*first, *second))
    width = as_rows(adapter_of(first[0]).adapter.base.shape)[1]
    step = max(1, _CHUNK // width)
    size = gap = 0.0
    for start in range(0, height, step):
        one, other = (_change(deltas, start, min(step, height - start), width) for deltas in (first, second))
        size += float(one.square().sum())
        gap += float((one - other).square().sum())
    return gap <= _ROUNDING**2 * size


def _change(deltas: list[RowChange], start: int, count: int, width: int) -> Tensor:
    total = torch.zeros(count, width, dtype=torch.float32, device="cpu")
    for delta in deltas:
        if own := delta.within(start, count, 0):
            adapter = adapter_of(own).adapter
            before = adapter.base.read_rows(own.change_row, own.rows) if adapter.wraps else total[: own.rows] * 0
            total[own.row : own.row + own.rows] += adapter.merged(before.float(), own.change_row, 1.0) - before
    return total
