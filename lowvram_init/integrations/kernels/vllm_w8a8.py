"""The operator that vLLM's two kernels share."""

import torch
from torch import Tensor


# As one opaque operator, vLLM's launchers are never traced by torch.compile.
@torch.library.custom_op("lowvram::vllm_w8a8", mutates_args=())
def vllm_w8a8(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, triton: bool) -> Tensor:
    from vllm import _custom_ops as ops

    if codes.is_floating_point():
        tokens, token_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    else:
        tokens, token_scales, _ = ops.scaled_int8_quant(x)
    if triton:
        from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    multiply = triton_scaled_mm if triton else ops.cutlass_scaled_mm
    output: Tensor = multiply(tokens, codes.t(), token_scales, scales, x.dtype, bias)
    return output


@vllm_w8a8.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, triton: bool) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])
