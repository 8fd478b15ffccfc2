"""A fused layer whose parts keep their own tensors: they differ in format, or lie apart in their file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec


@dataclass(frozen=True)
class Stacked(Format):
    """Runs of rows, one under the other.

    Tensors after the first run's carry its number: `weight_run_1`. A bare number would make the third run's
    `weight_scale` take the place of NVFP4's own `weight_scale_2`.
    """

    runs: tuple[tuple[Format, int], ...]

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(format.name for format, _ in self.runs))

    def segments(self, rows: int) -> tuple[tuple[Format, int], ...]:
        return self.runs

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return tuple(
            spec._replace(name=f"{spec.name}_run_{number}" if number else spec.name)
            for number, (format, count) in enumerate(self.runs)
            for spec in format.tensors(count, columns)
        )

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return torch.cat([format.decode(own, dtype) for format, own in self.split(tensors)])

    def decode_layer(self, tensors: Sequence[Tensor], columns: int, dtype: torch.dtype) -> Tensor:
        return torch.cat([format.decode_layer(own, columns, dtype) for format, own in self.split(tensors)])

    def split(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Format, Sequence[Tensor]]]:
        start = 0
        for format, count in self.runs:
            end = start + len(format.tensors(count, format.column_multiple))
            yield format, tensors[start:end]
            start = end
