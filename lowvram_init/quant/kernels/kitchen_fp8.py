"""comfy-kitchen's FP8 decoder, for cards with no FP8 matmul and for encoders."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.fp8 import Fp8
from lowvram_init.quant.formats.fp8_e5m2 import Fp8E5m2
from lowvram_init.quant.kernels.base import Kernel, register
from lowvram_init.quant.kernels.kitchen import KitchenKernel


@register
class KitchenFp8(KitchenKernel):
    """It takes one scale for the whole layer, as ComfyUI's scaled FP8 files have."""

    rank = 80
    operator = "dequantize_per_tensor_fp8"
    needs_one_scale = True
    decode_traffic = 3

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        return [cls(format)] if isinstance(format, Fp8 | Fp8E5m2) else []

    def arguments(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> dict[str, Any]:
        codes, scales = tensors
        stored = torch.float8_e5m2 if isinstance(self.format, Fp8E5m2) else torch.float8_e4m3fn
        return {"x": codes.view(stored), "scale": scales[0], "output_type": x.dtype}

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        import comfy_kitchen

        return F.linear(x, comfy_kitchen.dequantize_per_tensor_fp8(**self.arguments(x, tensors, bias)), bias)
