"""vLLM's Triton matmuls."""

from torch import Tensor

from lowvram_init.integrations.kernels.vllm_w8a8 import vllm_w8a8
from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.kernels import Cards, register
from lowvram_init.quant.kernels.w8a8 import W8A8


@register
class Triton(W8A8):
    """It is about as fast as bf16, so `plan` gives it no credit."""

    name = "triton"
    rank = 50
    needs_vllm = quantizes_tokens = True
    takes = {FP8: Cards((8, 9), nvidia_only=True), INT8: Cards((8, 0), nvidia_only=True)}  # noqa: RUF012

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = vllm_w8a8(x, codes, scales, bias, triton=True)
        return output
