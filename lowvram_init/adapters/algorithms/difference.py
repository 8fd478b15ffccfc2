"""Whole differences, as ComfyUI extracts them and LyCORIS trains them for norms. Alpha does not count."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from lowvram_init.adapters.algorithms.base import ALL, Adapter, Reader, register
from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.quant.linear import Arithmetic


def _merge(weight: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    return weight + factors[0]


def _bypass(x: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    return F.linear(x, factors[0])


@register
class Difference(Adapter):
    """A tensor that is added to the weight."""

    endings: ClassVar[Mapping[str, str]] = {"difference": "diff|w_norm"}
    arithmetic = Arithmetic(_merge, _bypass)

    @property
    def _tensor(self) -> StoredTensor:
        return self.tensors[next(iter(self.endings))]

    def check(self) -> None:
        # A table that an original keeps flat, or with a dimension of one, has its values in the same order.
        own, wanted = ([size for size in tensor.shape if size != 1] for tensor in (self._tensor, self.base))
        is_reshaped = own == wanted or (len(own) == 1 and self._tensor.numel == self.base.numel)
        if not is_reshaped:
            self.require_shape(as_rows(self._tensor.shape))

    def factors(self, rows: slice, columns: slice, read: Reader) -> list[Tensor]:
        return [read(self._tensor.viewed(self.base.shape), rows)[ALL, columns]]


@register
class BiasDifference(Difference):
    """A tensor that is added to the bias."""

    endings: ClassVar[Mapping[str, str]] = {"bias difference": "diff_b|b_norm"}
    leaf = "bias"


@register
class ModulationDifference(Difference):
    """A tensor that is added to a block's table of modulations, in lightx2v's files."""

    endings: ClassVar[Mapping[str, str]] = {"modulation difference": "diff_m"}
    leaf = "modulation"
