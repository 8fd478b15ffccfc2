"""FP8 weights beside their scales, as ModelOpt, compressed-tensors and transformers save them, or with none."""

import torch
from torch import Tensor

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.layers import FP8_DTYPES, StoredLayer, reading_layer, refuse_leftovers, widen_casts
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.quant.formats.fp8_blocks import Fp8Blocks


@register
class ScaledFp8(Source):
    """One scale for each tensor, row or tile. A weight with no scale is a plain cast."""

    priority = -1  # other formats have FP8 tensors too

    def recognises(self, location: Location) -> bool:
        return any(tensor.dtype in FP8_DTYPES for tensor in location.header.tensors.values())

    def open(self, location: Location) -> Checkpoint:
        location.refuse_unknown_quantization()
        tensors = dict(location.header.tensors)
        tile = location.quantization_config.get("weight_block_size") or [128, 128]
        for name in [name for name, t in tensors.items() if name.endswith(".weight") and t.dtype in FP8_DTYPES]:
            with reading_layer(name.removesuffix(".weight"), tensors) as layer:
                if layer.has("weight_scale_inv"):  # it multiplies, whatever its name says
                    _read_tiles(layer, tile)
                elif layer.has("weight_scale") or location.quantization_config:
                    layer.as_fp8("weight_scale")
                else:
                    layer.put(layer.weight)
        widen_casts(tensors)
        refuse_leftovers(tensors)
        foreign.refuse_quantized_tensors(tensors)
        return tensors


def _read_tiles(layer: StoredLayer, tile: object) -> None:
    rows, columns = layer.codes(torch.float8_e4m3fn)
    if not (isinstance(tile, list) and len(tile) == 2 and all(type(side) is int and side > 0 for side in tile)):
        raise ValueError(f"the weight_block_size is {tile!r}")
    (down, across), scales = tile, layer.take("weight_scale_inv", torch.float32, torch.bfloat16)
    if scales.shape != (-(-rows // down), -(-columns // across)):
        raise ValueError(f"its scales, of shape {list(scales.shape)}, are not one for each {down} x {across}")

    def for_each_row(scales: Tensor) -> Tensor:
        return scales.float()[torch.arange(rows) // down]

    by_row = StoredTensor.computed((rows, scales.shape[1]), torch.float32, for_each_row, scales)
    layer.becomes(Fp8Blocks(min(across, columns)), (rows, columns), by_row)
