"""comfy-kitchen's matmul for 4- and 6-bit codes, which never holds the decoded layer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowvram_init.quant.formats import INT8, Format
from lowvram_init.quant.formats.packed_int import PackedInt
from lowvram_init.quant.kernels.base import Kernel, register
from lowvram_init.quant.kernels.kitchen import KitchenKernel
from lowvram_init.quant.rotation import USUAL_SIZE


@functools.lru_cache(maxsize=1024)
def _codebook(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """It stays on the card, so that no call waits for a copy."""
    with torch.inference_mode(False):
        return torch.tensor(levels, dtype=torch.float32, device=device)


def _arguments(
    x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None, levels: Sequence[float] | None, group: int
) -> dict[str, Any]:
    packed, group_scales, row_scales = tensors
    return {
        "x": x,
        "qdata": packed,
        "s_rel": group_scales.view(torch.float8_e4m3fn),
        "s_channel": row_scales.view(-1),
        "codebook": _codebook(tuple(levels), x.device) if levels else None,
        "bias": bias,
        "group_size": group,
        "out_dtype": x.dtype,
    }


# comfy-kitchen has no operator for this call, and a compiled graph needs one.
@torch.library.custom_op("lowvram::comfy_kitchen_w4a8", mutates_args=())
def _w4a8(x: Tensor, tensors: list[Tensor], bias: Tensor | None, levels: list[float] | None, group: int) -> Tensor:
    import comfy_kitchen

    output: Tensor = comfy_kitchen.w4a8_int8_linear(**_arguments(x, tensors, bias, levels, group))
    return output


@_w4a8.register_fake
def _(x: Tensor, tensors: list[Tensor], bias: Tensor | None, levels: list[float] | None, group: int) -> Tensor:
    return x.new_empty(x.shape[0], tensors[0].shape[0])


@register
@dataclass(frozen=True)
class KitchenW4A8(KitchenKernel):
    """For `int4`, and ComfyUI's W4A8 and W6A8. Its CUDA code rotates only groups of 256."""

    rank = 10
    operator = "w4a8_int8_linear"
    activations = INT8
    arithmetic = "int8"

    format: PackedInt

    @classmethod
    def for_format(cls, format: Format) -> Sequence[Kernel]:
        if isinstance(format, PackedInt) and format.rotation == USUAL_SIZE and not format.weight_only:
            return [cls(format)]
        return []

    @property
    def decode_traffic(self) -> float:
        return self.format.bytes_per_weight + 1  # it widens a few rows at a time to int8

    def arguments(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> dict[str, Any]:
        return _arguments(x, tensors, bias, self.format.codebook, self.format.group)

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        levels = list(self.format.codebook) if self.format.codebook else None
        output: Tensor = _w4a8(x.reshape(-1, x.shape[-1]), list(tensors), bias, levels, self.format.group)
        return output.view(*x.shape[:-1], len(tensors[0]))
