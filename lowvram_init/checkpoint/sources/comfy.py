"""ComfyUI's quantized safetensors files."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN
from lowvram_init.checkpoint.layers import (
    StoredLayer,
    read_config,
    reading_layer,
    refuse_leftovers,
    unswizzled,
    widen_casts,
)
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register
from lowvram_init.errors import CheckpointError
from lowvram_init.quant import rotation
from lowvram_init.quant.formats.fp8_blocks import MXFP8
from lowvram_init.quant.formats.int8 import Int8
from lowvram_init.quant.formats.int8_convrot import Int8Convrot
from lowvram_init.quant.formats.nvfp4 import Nvfp4
from lowvram_init.quant.formats.packed_int import PackedInt

INPUT_SCALE = "pre_quant_scale"  # It stays a tensor of its own, which multiplies its layer's input.
_METADATA, _LAYER_CONFIG, _OLD_MARKER = "_quantization_metadata", ".comfy_quant", "scaled_fp8"
_PREFIX = "model.diffusion_model."
_BYTES = (torch.int8, torch.uint8)
_DESCRIPTIVE = ("orig_dtype", "orig_shape", "per_row")  # they repeat what the tensors and the model's config show


class _Config:
    """A layer's settings. Each is taken once, and none may be left over."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, dict) or not isinstance(given.get("params", {}), dict):
            raise ValueError("its config is not a JSON object")
        self.left = {key: value for key, value in (given.get("params", {}) | given).items() if key != "params"}
        self.weight_only = self.flag("full_precision_matrix_mult", False)

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self.left.pop(key, default)) is not bool:
            raise ValueError(f"its {key} is {value!r}")
        return value

    def rotation(self, by_default: bool) -> int:
        size = self.left.pop("convrot_groupsize", rotation.USUAL_SIZE)
        if not self.flag("convrot", by_default):
            return 1
        if not rotation.is_size(size):
            raise ValueError(f"its convrot_groupsize, {size!r}, is not a power of four")
        return int(size)


def _fp8(dtype: torch.dtype) -> Callable[[StoredLayer, _Config], None]:
    def read(layer: StoredLayer, config: _Config) -> None:
        layer.codes(dtype, torch.uint8)
        layer.weight = layer.weight.viewed(layer.weight.shape, dtype)
        layer.as_fp8("weight_scale", config.weight_only)

    return read


def _int8(layer: StoredLayer, config: _Config) -> None:
    layer.codes(torch.int8)
    size = config.rotation(by_default=False)
    format = Int8Convrot(size, config.weight_only) if size > 1 else Int8(config.weight_only)
    layer.becomes(format, layer.weight.shape, layer.row_scales("weight_scale"))


def _packed_int(bits: int) -> Callable[[StoredLayer, _Config], None]:
    def read(layer: StoredLayer, config: _Config) -> None:
        rows, width = layer.codes(*_BYTES)
        group = config.left.pop("group_size", 16)
        if type(group) is not int or group not in [2**power for power in range(2, 13)]:
            raise ValueError(f"its group_size is {group!r}")
        codebook = layer.floats("weight_codebook", 16) if bits == 4 and layer.has("weight_codebook") else None
        format = PackedInt(bits, group, config.rotation(by_default=True), codebook, config.weight_only)
        group_scales = layer.take("weight_s_rel", torch.float8_e4m3fn, torch.uint8)
        layer.becomes(format, (rows, width * 8 // bits), group_scales, layer.row_scales("weight_s_channel"))

    return read


def _nvfp4(layer: StoredLayer, config: _Config) -> None:
    rows, width = layer.codes(*_BYTES)
    config.left.pop("group_size", None)  # the sizes of the scales are checked instead
    scales = unswizzled(layer.take("weight_scale", torch.float8_e4m3fn, torch.uint8), rows, width // 8)
    layer.becomes(Nvfp4(), (rows, 2 * width), scales, layer.row_scales("weight_scale_2"))


def _mxfp8(layer: StoredLayer, config: _Config) -> None:
    rows, columns = layer.codes(torch.float8_e4m3fn)
    config.left.pop("group_size", None)
    scales = layer.take("weight_scale", torch.float8_e8m0fnu, torch.uint8)
    layer.becomes(MXFP8, (rows, columns), unswizzled(scales, rows, columns // 32))


_READERS: Mapping[str, Callable[[StoredLayer, _Config], None]] = {
    "float8_e4m3fn": _fp8(torch.float8_e4m3fn),
    "float8_e5m2": _fp8(torch.float8_e5m2),
    "int8_tensorwise": _int8,
    "asym_w4a8_int8": _packed_int(4),
    "w6a8_int8": _packed_int(6),
    "nvfp4": _nvfp4,
    "mxfp8": _mxfp8,
}


@register
class Comfy(Source):
    """Each layer's format is in the header's metadata or in a small tensor. Older files mark FP8 for all layers."""

    def recognises(self, location: Location) -> bool:
        tensors, metadata = location.header
        return _METADATA in metadata or any(name.endswith((_LAYER_CONFIG, _OLD_MARKER)) for name in tensors)

    def open(self, location: Location) -> Checkpoint:
        tensors = {
            name: t for name, t in location.header.tensors.items() if not name.endswith("comfy_attention.config")
        }
        for name, given in _configs(tensors, location.header.metadata).items():
            with reading_layer(name, tensors) as layer:
                config = _Config(given)
                format = config.left.pop("format", None)
                if not isinstance(format, str) or format not in _READERS:
                    raise ValueError(f"its format is {format!r}, and lowvram reads {', '.join(_READERS)}")
                _READERS[format](layer, config)
                if unknown := [key for key in config.left if key not in _DESCRIPTIVE]:
                    raise ValueError(f"its config has the unknown key {unknown[0]!r}")
        _read_old_fp8(tensors)
        widen_casts(tensors)
        others = {name: tensor for name, tensor in tensors.items() if not name.endswith(f".{INPUT_SCALE}")}
        refuse_leftovers(others)
        foreign.refuse_quantized_tensors(others)
        return tensors


def _configs(tensors: Checkpoint, metadata: Mapping[str, Any]) -> dict[str, object]:
    """By layer. The header's own list overrides the tensors'."""
    if not tensors:
        return {}
    path, holders = next(iter(tensors.values())).path, [name for name in tensors if name.endswith(_LAYER_CONFIG)]
    configs: dict[str, object] = {name.removesuffix(_LAYER_CONFIG): read_config(tensors.pop(name)) for name in holders}
    try:
        listed = dict(json.loads(metadata.get(_METADATA, '{"layers": {}}'))["layers"])
        for name, config in listed.items():
            spellings = (name, _PREFIX + name, name.removeprefix(_PREFIX))
            configs[next((one for one in spellings if f"{one}.weight" in tensors), name)] = config
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(f"{path}: its {_METADATA} is not a JSON list of layers. {DOWNLOAD_AGAIN}") from error
    if not tensors:
        raise CheckpointError(f"{path} describes quantized layers, and holds no weights. {DOWNLOAD_AGAIN}")
    return configs


def _read_old_fp8(tensors: Checkpoint) -> None:
    """A marker covers the layers under its own prefix. With two elements, it asks for unquantized activations."""
    for marker in [tensors.pop(name) for name in list(tensors) if name.endswith(_OLD_MARKER)]:
        prefix = marker.name.removesuffix(_OLD_MARKER)
        for name in [name for name in tensors if name.startswith(prefix) and name.endswith(".scale_weight")]:
            with reading_layer(name.removesuffix(".scale_weight"), tensors) as layer:
                layer.as_fp8("scale_weight", weight_only=marker.numel == 2)
