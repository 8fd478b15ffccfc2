"""comfy-kitchen's int8 matmul, which rotates and quantizes its input in one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowvram_init.quant.formats import INT8, Format
from lowvram_init.quant.formats.int8 import Int8
from lowvram_init.quant.formats.int8_convrot import Int8Convrot
from lowvram_init.quant.kernels.base import Kernel, register
from lowvram_init.quant.kernels.kitchen import KitchenKernel


@register
class KitchenInt8(KitchenKernel):
    """For `int8-convrot`, and for `int8` when it is asked for."""

    rank = 10
    operator = "int8_linear"
    activations = INT8
    arithmetic = "int8"

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        return [cls(format)] if isinstance(format, Int8 | Int8Convrot) and not format.weight_only else []

    def arguments(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> dict[str, Any]:
        codes, scales = tensors
        rotation = {"convrot": True, "convrot_groupsize": self.format.rotation} if self.format.rotation > 1 else {}
        return {"x": x, "weight": codes, "weight_scale": scales, "bias": bias, **rotation}

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        import comfy_kitchen

        # As an operator, the call stays whole in a compiled graph.
        arguments = self.arguments(x.reshape(-1, x.shape[-1]), tensors, bias)
        dtype_code = comfy_kitchen.DTYPE_TO_CODE[x.dtype]
        output: Tensor = torch.ops.comfy_kitchen.int8_linear(output_dtype_code=dtype_code, **arguments)
        return output.view(*x.shape[:-1], len(tensors[0]))
