"""Checkpoints in bitsandbytes' NF4."""

import math

import torch
from torch import Tensor

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.layers import StoredLayer, read_config, reading_layer, refuse_leftovers
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register
from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.quant.formats.nf4 import Nf4

_STATE = "weight.quant_state.bitsandbytes__nf4"
_KEYS = {"quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"}


@register
class Bitsandbytes(Source):
    """Each weight is flattened, and its shape is in a small JSON tensor."""

    def recognises(self, location: Location) -> bool:
        return any(name.endswith(_STATE) for name in location.header.tensors)

    def open(self, location: Location) -> Checkpoint:
        location.refuse_unknown_quantization()
        tensors = dict(location.header.tensors)
        for name in [name for name in tensors if name.endswith(_STATE)]:
            with reading_layer(name.removesuffix(f".{_STATE}"), tensors) as layer:
                _read(layer)
        refuse_leftovers(tensors)
        foreign.refuse_quantized_tensors(tensors)
        return tensors


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**40


def _read(layer: StoredLayer) -> None:
    state = read_config(layer.take(_STATE))
    shape, block = state.get("shape"), state.get("blocksize", 0)
    if unknown := sorted(state.keys() - _KEYS):
        raise ValueError(f"its state has the unknown key {unknown[0]!r}")
    if not (isinstance(shape, list) and all(map(_is_count, [*shape, block])) and block % 2 == 0):
        raise ValueError(f"its state has the shape {shape!r} and the blocksize {block!r}")
    if math.prod(shape) % block:
        raise ValueError(f"its shape {shape} is not a whole number of blocks of {block}")
    format = Nf4(layer.floats("weight.quant_map", 16), block)
    if layer.has("weight.nested_absmax"):
        scales = _nested_scales(layer, state.get("nested_blocksize"), state.get("nested_offset"))
    else:
        scales = layer.take("weight.absmax", torch.float32)
    # Blocks run on from row to row. Where they straddle rows, the layer is decoded as it is read.
    rows = shape if as_rows(shape)[1] % block == 0 else (math.prod(shape) // block, block)
    layer.put(StoredTensor.quantized(layer.weight.name, rows, format, [layer.weight, scales]).viewed(shape))


def _nested_scales(layer: StoredLayer, block: object, offset: object) -> StoredTensor:
    """The scales are 8-bit codes themselves. They are decoded once, as bitsandbytes does for each call."""
    codes, outer = layer.take("weight.absmax", torch.uint8), layer.take("weight.nested_absmax", torch.float32)
    levels = torch.tensor(layer.floats("weight.nested_quant_map", 256), dtype=torch.float32, device="cpu")
    if not (isinstance(block, int) and _is_count(block) and isinstance(offset, float)):
        raise ValueError(f"its state has the nested_blocksize {block!r} and the nested_offset {offset!r}")
    if outer.numel != -(-codes.numel // block):
        raise ValueError(f"it has {outer.numel} nested scales for {codes.numel} blocks")

    def decode(codes: Tensor, outer: Tensor) -> Tensor:
        return levels[codes.flatten().long()] * outer.flatten()[torch.arange(codes.numel()) // block] + offset

    return StoredTensor.computed((codes.numel,), torch.float32, decode, codes, outer)
