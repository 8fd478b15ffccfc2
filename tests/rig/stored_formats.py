"""One of each format that a layer can stay in."""

import torch

from lowvram_init.quant.formats import FORMATS
from lowvram_init.quant.formats.cast import Cast
from lowvram_init.quant.formats.fp8_blocks import MXFP8, Fp8Blocks
from lowvram_init.quant.formats.fp8_e5m2 import Fp8E5m2
from lowvram_init.quant.formats.ggml import Ggml
from lowvram_init.quant.formats.ggml_blocks import BLOCKS
from lowvram_init.quant.formats.nf4 import Nf4
from lowvram_init.quant.formats.nvfp4 import Nvfp4
from lowvram_init.quant.formats.packed_int import PackedInt

_READ = [
    Cast.of(torch.float8_e4m3fn), Fp8E5m2(), Fp8Blocks(128), MXFP8, Nvfp4(), PackedInt(bits=6),
    Nf4(tuple(torch.linspace(-1, 1, 16).pow(3).tolist()), 64), *map(Ggml, BLOCKS),
]  # fmt: skip
STORED_FORMATS = {format.name: format for format in (*FORMATS.values(), *_READ)}
