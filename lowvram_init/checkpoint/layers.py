"""Gather a quantized layer's tensors out of a safetensors header."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN
from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.errors import CheckpointError
from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.cast import Cast
from lowvram_init.quant.formats.fp8 import Fp8
from lowvram_init.quant.formats.fp8_e5m2 import Fp8E5m2

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ACTIVATION_SCALES = ("input_scale", "scale_input")  # we scale each token by itself
_LARGEST_CONFIG = 1 << 16


class StoredLayer:
    """The tensors under one layer's name. Each is taken once, and none may be left over."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name, self._tensors = name, tensors
        self.weight = self.take("weight")

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self._tensors

    def take(self, suffix: str, *dtypes: torch.dtype) -> StoredTensor:
        tensor = self._tensors.pop(f"{self.name}.{suffix}", None)
        if tensor is None:
            raise ValueError(f"it lacks {suffix}")
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"its {suffix} is {tensor.dtype}")
        return tensor

    def codes(self, *dtypes: torch.dtype) -> tuple[int, int]:
        """The rows and columns of `weight`, which must have one of `dtypes`."""
        if self.weight.dtype not in dtypes or not self.weight.numel:
            raise ValueError(f"its weight is {self.weight.dtype} of shape {list(self.weight.shape)}")
        return as_rows(self.weight.shape)

    def row_scales(self, suffix: str) -> StoredTensor:
        """As float32 `[rows, 1]`, from one scale for each row or one for all."""
        scales, rows = self.take(suffix, *_FLOATS), as_rows(self.weight.shape)[0]
        if scales.numel != 1 and scales.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"its {suffix} has the shape {list(scales.shape)}")
        if scales.numel == rows and scales.dtype == torch.float32:
            return scales
        return StoredTensor.computed((rows, 1), torch.float32, lambda s: s.float().view(-1, 1).expand(rows, 1), scales)

    def floats(self, suffix: str, count: int) -> tuple[float, ...]:
        table = self.take(suffix, *_FLOATS)
        values = table.read().flatten().float() if table.numel == count else torch.tensor(torch.nan)
        if not values.isfinite().all():
            raise ValueError(f"its {suffix} is not {count} finite numbers")
        return tuple(values.tolist())

    def as_fp8(self, scales: str, weight_only: bool = False) -> None:
        self.codes(*FP8_DTYPES)
        format = Fp8(weight_only) if self.weight.dtype == torch.float8_e4m3fn else Fp8E5m2()
        self.becomes(format, self.weight.shape, self.row_scales(scales))

    def becomes(self, format: Format, shape: Sequence[int], *others: StoredTensor) -> None:
        if as_rows(shape)[1] % format.column_multiple:
            raise ValueError(f"its {as_rows(shape)[1]} columns are not groups of {format.column_multiple}")
        self.put(StoredTensor.quantized(self.weight.name, shape, format, [self.weight, *others]))

    def put(self, weight: StoredTensor) -> None:
        self._tensors[weight.name] = weight
        for suffix in _ACTIVATION_SCALES:
            self._tensors.pop(f"{self.name}.{suffix}", None)


@contextlib.contextmanager
def reading_layer(name: str, tensors: dict[str, StoredTensor]) -> Iterator[StoredLayer]:
    """A ValueError inside becomes a refusal that names the file and the layer."""
    path = (tensors.get(f"{name}.weight") or next(iter(tensors.values()))).path
    try:
        yield StoredLayer(name, tensors)
    except ValueError as error:
        raise CheckpointError(
            f"{path}: the quantized layer {name[:200]!r} cannot be read: {str(error)[:300]}. "
            "Use another quantization of the model, or the original."
        ) from error


def refuse_leftovers(tensors: dict[str, StoredTensor]) -> None:
    """An unknown tensor beside quantized codes would change their values."""
    layers = {name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.parts}
    for name, tensor in tensors.items():
        layer, _, suffix = name.rpartition(".")
        under_weight = layer.endswith(".weight") and layer.removesuffix(".weight") in layers
        if under_weight or (layer in layers and suffix not in ("weight", "bias")):
            raise CheckpointError(
                f"{tensor.path} holds {name!r}, which lowvram does not know how to apply to its quantized layer. "
                "Use another quantization of the model, or the original."
            )


def widen_casts(tensors: dict[str, StoredTensor]) -> None:
    """Take the FP8 tensors that have no scale as plain casts."""
    for name, tensor in tensors.items():
        if tensor.is_plain and tensor.dtype in FP8_DTYPES and tensor.numel:
            tensors[name] = StoredTensor.quantized(name, tensor.shape, Cast.of(tensor.dtype), [tensor])


def read_config(tensor: StoredTensor) -> dict[str, Any]:
    """JSON that is stored as a tensor of bytes."""
    try:
        config = json.loads(tensor.file.read(tensor.offset, min(tensor.nbytes, _LARGEST_CONFIG)))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise CheckpointError(f"{tensor.path}: {tensor.name!r} does not hold a JSON object. {DOWNLOAD_AGAIN}")
    return config


def unswizzled(scales: StoredTensor, rows: int, columns: int) -> StoredTensor:
    """Bytes in cuBLAS's order: tiles of 128 rows by 4 columns, whose rows are interleaved in fours."""
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.nbytes != down * across * 512 or scales.dtype.itemsize != 1:
        raise ValueError(
            f"its scales, {scales.dtype} of shape {list(scales.shape)}, are not {rows} x {columns} in tiles"
        )

    def in_order(tiles: Tensor) -> Tensor:
        tiles = tiles.view(torch.uint8).view(down, across, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)[:rows, :columns]

    return StoredTensor.computed((rows, columns), torch.uint8, in_order, scales)
