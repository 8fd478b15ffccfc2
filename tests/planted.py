"""Kernels with the faults that the start-up check must find."""

import torch

from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.kernels import Kernel
from lowvram_init.quant.kernels.reference import Reference


def kernel_class(run):
    """A W8A8 kernel for int8 and FP8 that calls `run(format, x, tensors, bias)`, and is tried first."""

    class Planted(Kernel):
        name, rank = "cutlass", 0
        activations = property(lambda self: self.format)

        @classmethod
        def for_format(cls, format):
            return [cls(format)] if format in (INT8, FP8) else []

        def run(self, x, tensors, bias):
            return run(self.format, x, tensors, bias)

    return Planted


def planted(fault):
    def run(format, x, tensors, bias):
        codes, scales = tensors
        sound = Reference(format).run
        if fault == "transposed":
            return sound(x, (codes.t().contiguous().view(codes.shape), scales), bias)
        if fault == "scale dropped":
            return sound(x, (codes, torch.ones_like(scales)), bias)
        if fault == "first scale for all":
            return sound(x, (codes, scales[:1].expand_as(scales)), bias)
        if fault == "bias dropped":
            return sound(x, tensors, None)
        if fault == "NaN at many rows":
            return sound(x, tensors, bias) * (float("nan") if x.numel() // x.shape[-1] > 256 else 1)
        raise RuntimeError("no kernel image is available for execution on the device")

    return kernel_class(run)


FAULTS = {
    "transposed": "off the reference",
    "scale dropped": "off the reference",
    "first scale for all": "off the reference",
    "bias dropped": "off the reference",
    "NaN at many rows": "NaN or infinity for 1031",
    "raising": "no kernel image",
}
