"""Test on the user's card that a streamed block computes what a resident one does."""

import math

import torch
from torch import nn

from lowvram_init.errors import UnsupportedError
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.state import HeldTensor, OffloadGroup
from lowvram_init.quant.check import Sample
from lowvram_init.quant.kernels.base import Kernel, LayerShape
from lowvram_init.quant.linear import QuantizedParameter, TorchLinears

_BLOCKS = 4  # more than the buffers, so that each is reused
_WIDTH = 1024


@torch.no_grad()
def check_streaming(kernel: Kernel, dtype: torch.dtype, device: torch.device) -> None:
    shape = LayerShape(_WIDTH, math.lcm(_WIDTH, kernel.format.column_multiple), True, dtype)
    layers = [_layer(kernel, shape, device, seed) for seed in range(_BLOCKS)]
    x = Sample(kernel, shape, device).input(64)
    expected = [layer(x) for layer in layers]
    groups = [
        OffloadGroup(f"check.{i}", [layer], [*map(HeldTensor, layer.parameters())], device)
        for i, layer in enumerate(layers)
    ]
    for group in groups:
        group.offload()
    for group in groups[: _BLOCKS // 2]:
        group.pin()
    residency = Residency([groups], groups, Prefetcher(device), host_spare=0, looping=[True])
    got = [layer(x) for layer in 2 * layers]
    residency.end_phase()
    if not all(bool((a == b).all()) for a, b in zip(got, 2 * expected, strict=True)):
        raise UnsupportedError(
            f"On this card, a streamed layer and a resident one disagree under the {kernel.name!r} kernel, so images "
            'would be noise. Try "kernel": "reference", and report the output of `lowvram doctor`.'
        )


def _layer(kernel: Kernel, shape: LayerShape, device: torch.device, seed: int) -> nn.Module:
    layer = nn.Linear(shape.in_features, shape.out_features, device="meta")
    like = layer.weight.data.to(shape.dtype)
    sample = Sample(kernel, shape, device, seed)
    names = tuple(spec.name for spec in kernel.format.tensors(shape.out_features, shape.in_features))
    for name, tensor in zip((*names, "bias"), (*sample.tensors, sample.bias), strict=True):
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
    TorchLinears().use_kernel(layer, QuantizedParameter(kernel, names, like))
    return layer
