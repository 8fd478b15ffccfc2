"""Matmul kernels, one to a file. Those that call vLLM are in `integrations/kernels`."""

from lowvram_init.quant.kernels.base import KERNELS, Cards, Kernel, LayerShape, register
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["KERNELS", "Cards", "Kernel", "LayerShape", "register"]
