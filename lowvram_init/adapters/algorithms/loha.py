"""LoHa: the change is the elementwise product of two low-rank matrices."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from lowvram_init.adapters.algorithms.base import ALL, NAMED, Adapter, Reader, register
from lowvram_init.quant.linear import Arithmetic

_PRODUCTS = (("hada_w1_a", "hada_w1_b", "hada_t1"), ("hada_w2_a", "hada_w2_b", "hada_t2"))


def _merge(weight: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    from comfy_kitchen import adapters as kitchen

    return kitchen.loha_merge(weight, *factors)


def _bypass(x: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    from comfy_kitchen import adapters as kitchen

    return kitchen.loha_bypass(x, *factors)


@register
class Loha(Adapter):
    """Beside a Tucker core, LyCORIS stores the left half of a product transposed."""

    endings: ClassVar[Mapping[str, str]] = {role: role + NAMED for product in _PRODUCTS for role in product}
    arithmetic = Arithmetic(_merge, _bypass)

    @property
    def rank(self) -> int:
        return self.shape_of("hada_w1_b")[0]

    def check(self) -> None:
        for up, down, core in _PRODUCTS:
            self.require_shape(self.product_shape(up, down, core, up_transposed=core in self.tensors))

    def factors(self, rows: slice, columns: slice, read: Reader) -> list[Tensor]:
        factors = []
        for up, down, core in _PRODUCTS:
            left = read(self.tensors[up], ALL).T[rows] if core in self.tensors else read(self.tensors[up], rows)
            factors += [left, self.read_down(down, core, read)[ALL, columns]]
        return factors
