"""vLLM's CUTLASS and Triton W8A8 kernels, on the stored layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowvram_init.quant.formats import FP8, INT8, Format
from lowvram_init.quant.kernels.base import Kernel


# One opaque operator, so that torch.compile never has to trace vLLM's launchers.
@torch.library.custom_op("lowvram::vllm_w8a8", mutates_args=())
def _w8a8(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, fp8: bool, triton: bool) -> Tensor:
    from vllm import _custom_ops as ops

    if fp8:
        tokens, token_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    else:
        tokens, token_scales, _ = ops.scaled_int8_quant(x)
    if triton:
        from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    multiply = triton_scaled_mm if triton else ops.cutlass_scaled_mm
    out: Tensor = multiply(tokens, codes.view(tokens.dtype).t(), token_scales, scales, x.dtype, bias)
    return out


@_w8a8.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, fp8: bool, triton: bool) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


def _kernel(name: str, format: Format, oldest: tuple[int, int], gone_from: tuple[int, int] = (99, 0)) -> Kernel:
    fp8, triton = format is FP8, name == "triton"

    def run(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = tensors
        out = _w8a8(x.reshape(-1, x.shape[-1]).contiguous(), codes, scales, bias, fp8, triton)
        return out.view(*x.shape[:-1], codes.shape[0])

    return Kernel(name, format, run, format, oldest, gone_from, nvidia_only=True, multiple=16)


# docs/kernels.md gives the source of each range.
VLLM_KERNELS = [
    _kernel("cutlass", FP8, (8, 9)),
    _kernel("triton", FP8, (8, 9)),
    _kernel("cutlass", INT8, (7, 5), gone_from=(10, 0)),
    _kernel("triton", INT8, (8, 0)),
]
