"""DoRA: after another adapter's change, each row or each input of the weight gets a stored length."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from lowvram_init.adapters.algorithms.base import ALL, NAMED, Adapter, Reader, read_values, register
from lowvram_init.checkpoint.stored import as_rows
from lowvram_init.quant.linear import Arithmetic, Merge

_CHUNK = 1 << 20  # elements


def _merge(inner: Merge, weight: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    growth, gain, *others = factors
    change = inner(torch.zeros_like(weight), others, rows, columns)
    return change.mul_(gain).addcmul_(weight, growth).add_(weight)


@register
@dataclass(eq=False)
class Dora(Adapter):
    """The result is `gain * (weight + change)`, where the gain is the stored length over the length of that sum.

    PEFT and newer LyCORIS store a length for each output. OneTrainer and older LyCORIS store one for each input, in
    the shape `[1, inputs]`. A strength moves the weight that part of the way to the result, so 0 changes nothing.

    The gains take one pass over the weight in chunks, since comfy-kitchen's `weight_decompose` needs all of it at once.
    """

    endings: ClassVar[Mapping[str, str]] = {
        "magnitude": rf"dora_scale|magnitude|lora_magnitude_vector{NAMED}(\.weight)?"
    }
    wraps = True
    _known_gains: Tensor | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def _inner(self) -> Adapter:
        if self.inner is None:
            raise ValueError("has DoRA's lengths, but not exactly one change for them to follow")
        return self.inner

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(functools.partial(_merge, self._inner.arithmetic.merge), None)

    @property
    def _is_by_input(self) -> bool:
        """PEFT's lengths for a convolution start with a dimension of one too, but are for its outputs."""
        lengths = self.tensors["magnitude"]
        is_row = len(lengths.shape) > 1 and lengths.shape[0] == 1 and lengths.numel > 1
        return is_row and lengths.name.endswith("dora_scale")

    def check(self) -> None:
        self._inner.check()
        if len(self.base.shape) < 2 or self.alpha.settings.get("fan_in_fan_out") or "embedding up" in self.tensors:
            raise ValueError("is a DoRA of a vector or of a transposed weight, whose lengths are not defined here")
        count, wanted = self.tensors["magnitude"].numel, self.base.shape[int(self._is_by_input)]
        if count != wanted:
            raise ValueError(f"has {count} lengths for DoRA, where the layer needs {wanted}")

    def factors(self, rows: slice, columns: slice, read: Reader) -> list[Tensor]:
        """These give the shapes. `scaled_factors` has the gains, which depend on the weight."""
        shape = (1, columns.stop - columns.start) if self._is_by_input else (rows.stop - rows.start, 1)
        gain = torch.empty(shape, device="meta")
        return [gain, gain, *self._inner.factors(rows, columns, read)]

    def scaled_factors(self, rows: slice, columns: slice, strength: float) -> list[Tensor]:
        # A gain near 1 would lose its digits in bfloat16, so the weight is multiplied by the difference from 1.
        gain = self._gains()[ALL, columns] if self._is_by_input else self._gains()[rows]
        return [(gain - 1) * strength, gain, *self._inner.scaled_factors(rows, columns, strength)]

    def _gains(self) -> Tensor:
        with self._lock:
            if self._known_gains is None:
                self._known_gains = self._find_gains()
            return self._known_gains

    def _find_gains(self) -> Tensor:
        height, width = as_rows(self.base.shape)
        step = max(1, _CHUNK // width)
        squares = []
        for start in range(0, height, step):
            values = self._inner.merged(read_values(self.base, slice(start, start + step)), start, 1.0)
            squares.append(values.square().sum(0 if self._is_by_input else 1))
        wanted = read_values(self.tensors["magnitude"], ALL).flatten()
        if self._is_by_input:
            lengths = torch.stack(squares).sum(0).view(len(wanted), -1).sum(1).sqrt()
        else:
            lengths = torch.cat(squares).sqrt()
        gains = torch.where(lengths > 0, wanted / lengths, 1.0)
        if self._is_by_input:
            return gains.repeat_interleave(math.prod(self.base.shape[2:])).unsqueeze(0)
        return gains.unsqueeze(1)
