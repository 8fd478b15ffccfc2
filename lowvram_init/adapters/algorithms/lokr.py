"""LoKr: the change is the Kronecker product of two matrices, each of which may be stored at a low rank."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.adapters.algorithms.base import ALL, NAMED, Adapter, Reader, register
from lowvram_init.checkpoint.stored import as_rows
from lowvram_init.quant.linear import Arithmetic

# Each matrix whole, its two halves, and the Tucker core between them.
_MATRICES = (("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_t1"), ("lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"))


def _merge(weight: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    """comfy-kitchen's merge makes the whole product, where a load needs a few of its rows at a time."""
    first, second = factors
    index = torch.arange(rows.start, rows.stop, device=weight.device)
    product = first[index // len(second)].unsqueeze(2) * second[index % len(second)].unsqueeze(1)
    return weight + product.flatten(1)[ALL, columns]


def _bypass(x: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    from comfy_kitchen import adapters as kitchen

    first, second = factors
    missing = first.shape[1] * second.shape[1] - columns.stop
    if columns.start or missing:  # Tensor parallelism gives a rank only some of the inputs.
        x = F.pad(x, (columns.start, missing))
    return kitchen.lokr_bypass(x, first, second)[..., rows]


@register
class Lokr(Adapter):
    """With both matrices whole, alpha counts only in PEFT's files. Other trainers then store any number for it."""

    endings: ClassVar[Mapping[str, str]] = {role: role + NAMED for matrix in _MATRICES for role in matrix}
    arithmetic = Arithmetic(_merge, _bypass)

    @property
    def rank(self) -> int | None:
        for role in ("lokr_w2_b", "lokr_w1_b"):
            if role in self.tensors:
                return self.shape_of(role)[0]
        return self.alpha.configured_rank() if self.alpha.settings.get("peft_type") == "LOKR" else None

    def check(self) -> None:
        first, second = (self._shape(*roles) for roles in _MATRICES)
        self.require_shape([first[0] * second[0], first[1] * second[1]])

    def _shape(self, whole: str, up: str, down: str, core: str) -> Sequence[int]:
        if not self.tensors.keys() & {up, down, core}:
            return as_rows(self.shape_of(whole))
        if whole in self.tensors:
            raise ValueError(f"has {whole} both whole and in halves")
        return self.product_shape(up, down, core, up_transposed=core in self.tensors)

    def factors(self, rows: slice, columns: slice, read: Reader) -> list[Tensor]:
        return [self._matrix(*roles, read) for roles in _MATRICES]

    def _matrix(self, whole: str, up: str, down: str, core: str, read: Reader) -> Tensor:
        if whole in self.tensors:
            return read(self.tensors[whole], ALL)
        left = read(self.tensors[up], ALL)
        return (left.T if core in self.tensors else left) @ self.read_down(down, core, read)
