"""Kernels with the faults that the start-up check must find."""

import torch

from lowvram_init.quant.kernels.base import Kernel
from lowvram_init.quant.kernels.reference import reference


def planted(format, fault):
    def sound(x, codes, scales, bias):
        return reference(format).run(x, (codes, scales), bias)

    def run(x, tensors, bias):
        codes, scales = tensors
        if fault == "transposed":
            return sound(x, codes.t().contiguous().view(codes.shape), scales, bias)
        if fault == "scale dropped":
            return sound(x, codes, torch.ones_like(scales), bias)
        if fault == "bias dropped":
            return sound(x, codes, scales, None)
        if fault == "NaN at many rows":
            return sound(x, codes, scales, bias) * (float("nan") if x.numel() // x.shape[-1] > 256 else 1)
        raise RuntimeError("no kernel image is available for execution on the device")

    return Kernel("cutlass", format, run, format)


FAULTS = {
    "transposed": "off the reference",
    "scale dropped": "off the reference",
    "bias dropped": "off the reference",
    "NaN at many rows": "NaN or infinity for 1031",
    "raising": "no kernel image",
}
