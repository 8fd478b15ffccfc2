"""A kernel's speed against the unquantized matmul."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from lowvram_init.quant.check import Sample
from lowvram_init.quant.kernels.base import Kernel, LayerShape
from lowvram_init.system import device as devices

_SECONDS = 0.2


def _seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    call()  # warm up
    calls = 1
    while True:
        devices.synchronize(device)
        started = time.perf_counter()
        for _ in range(calls):
            call()
        devices.synchronize(device)  # or this would time the launches alone
        elapsed = time.perf_counter() - started
        if elapsed >= _SECONDS / 2:
            return elapsed / calls
        calls *= 2


def shape_to_time(device: torch.device) -> LayerShape:
    """A DiT's layer, or a small one on a device where that would take minutes."""
    square = torch.ones(1024, 1024, dtype=torch.bfloat16, device=device)
    width = 4096 if _seconds_per_call(lambda: square @ square, device) < 0.002 else 512
    return LayerShape(width, width, True, torch.bfloat16, one_scale=True)


@torch.no_grad()
def relative_speed(kernel: Kernel, shape: LayerShape, device: torch.device) -> float:
    """Above 1 is faster. The input has as many tokens as the layer has inputs."""
    sample = Sample(kernel, shape, device)
    x, tensors, bias = sample.input(shape.in_features), sample.tensors, sample.bias
    weight = kernel.format.decode_layer(tensors, shape.in_features, shape.dtype)
    plain = _seconds_per_call(lambda: F.linear(x, weight, bias), device)
    return plain / _seconds_per_call(lambda: kernel.run(x, tensors, bias), device)
