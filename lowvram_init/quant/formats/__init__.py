"""Weight formats, one to a file."""

from lowvram_init.quant.formats.base import FORMATS, Format, TensorSpec, register
from lowvram_init.quant.formats.fp8 import FP8
from lowvram_init.quant.formats.int8 import INT8
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["FORMATS", "FP8", "INT8", "Format", "TensorSpec", "register"]
