"""comfy-kitchen's fused int8 kernel, where that package is installed."""

import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

from lowvram_init.quant.formats import INT8
from lowvram_init.quant.kernels.base import Kernel


# One opaque operator, so that torch.compile never has to trace its choice of backend.
@torch.library.custom_op("lowvram::comfy_kitchen_int8", mutates_args=())
def _int8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    import comfy_kitchen

    out: Tensor = comfy_kitchen.int8_linear(x, codes, scales, bias, x.dtype)
    return out


@_int8_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


def _run(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    out = _int8_linear(x.reshape(-1, x.shape[-1]).contiguous(), *tensors, bias)
    return out.view(*x.shape[:-1], tensors[0].shape[0])


def _has_cuda_backend() -> bool:
    """Without it the package falls back to `torch._int_mm`, which is slower than bf16."""
    if importlib.util.find_spec("comfy_kitchen") is None:
        return False
    import comfy_kitchen

    backend = comfy_kitchen.list_backends().get("cuda", {})
    return bool(backend.get("available") and not backend.get("disabled"))


KERNEL = Kernel(
    "comfy-kitchen", INT8, _run, INT8, oldest=(7, 5), nvidia_only=True, multiple=16, is_installed=_has_cuda_backend
)
