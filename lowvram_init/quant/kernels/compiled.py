"""The reference's arithmetic, with its decoder compiled into one kernel."""

from collections.abc import Sequence

from lowvram_init.quant.formats import Format
from lowvram_init.quant.kernels.base import Cards, Kernel, register
from lowvram_init.quant.kernels.reference import Reference


@register
class Compiled(Reference):
    """It reads the stored bytes once and writes the weight once, with no temporaries."""

    name = "compiled"
    rank = 90

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        return [cls(format, compiled=True)]

    @property
    def cards(self) -> Cards:
        return Cards().with_compiler()

    @property
    def decode_traffic(self) -> float:
        return self.format.bytes_per_weight + 2
