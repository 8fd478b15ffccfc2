"""vLLM's CUTLASS matmuls."""

from torch import Tensor

from lowvram_init.integrations.kernels.vllm_w8a8 import vllm_w8a8
from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.kernels import Cards, register
from lowvram_init.quant.kernels.w8a8 import W8A8


@register
class Cutlass(W8A8):
    """Its int8 kernel is not built for capability 10 or more."""

    name = "cutlass"
    rank = 20
    needs_vllm = quantizes_tokens = True
    takes = {FP8: Cards((8, 9), nvidia_only=True), INT8: Cards((7, 5), (10, 0), nvidia_only=True)}  # noqa: RUF012

    @property
    def arithmetic(self) -> str:
        return self.activations.name

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = vllm_w8a8(x, codes, scales, bias, triton=False)
        return output
