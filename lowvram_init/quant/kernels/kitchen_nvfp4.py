"""comfy-kitchen's NVFP4 decoder."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.nvfp4 import Nvfp4
from lowvram_init.quant.kernels.base import Kernel, LayerShape, register
from lowvram_init.quant.kernels.kitchen import KitchenKernel


@register
class KitchenNvfp4(KitchenKernel):
    """The activations are left alone. The package's NVFP4 matmul would round them to 4 bits too."""

    rank = 80
    operator = "dequantize_nvfp4"
    needs_one_scale = True
    decode_traffic = 2.7

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        return [cls(format)] if isinstance(format, Nvfp4) else []

    def why_not(self, shape: LayerShape, device: torch.device) -> str | None:
        if shape.out_features % 128 or shape.in_features % 64:
            return f"{shape.out_features} x {shape.in_features} is not whole tiles of 128 x 64"
        return super().why_not(shape, device)

    def arguments(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> dict[str, Any]:
        packed, group_scales, row_scales = tensors
        # It wants cuBLAS's order: tiles of 128 rows by 4 scales, whose rows are interleaved in fours.
        tiles = group_scales.view(len(packed) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
        return {
            "qx": packed.view(torch.uint8),
            "per_tensor_scale": row_scales[0],
            "block_scales": tiles.reshape(group_scales.shape).view(torch.float8_e4m3fn),
            "output_type": x.dtype,
        }

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        import comfy_kitchen

        return F.linear(x, comfy_kitchen.dequantize_nvfp4(**self.arguments(x, tensors, bias)), bias)
