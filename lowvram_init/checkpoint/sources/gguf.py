"""GGUF files, from llama.cpp, ComfyUI-GGUF or stable-diffusion.cpp."""

import math
from typing import Any

import torch

from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN, WeightFile
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register
from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.checkpoint.suffixes import is_gguf
from lowvram_init.errors import CheckpointError
from lowvram_init.quant.formats.ggml import Ggml
from lowvram_init.quant.formats.ggml_blocks import BLOCKS

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@register
class Gguf(Source):
    """Tensors keep the file's names."""

    priority = 1

    def recognises(self, location: Location) -> bool:
        return location.file is not None and is_gguf(location.file)

    def open(self, location: Location) -> Checkpoint:
        from lowvram_init.checkpoint.gguf_header import read_gguf_header

        file = location.repository.open_file(location.folder / location.names[0])
        entries = sorted(read_gguf_header(file), key=lambda entry: entry.offset)
        tensors, end = {}, 0
        for entry in entries:
            tensor = _tensor(file, entry)
            if entry.offset < end or entry.name in tensors:
                raise CheckpointError(f"{file.path} is damaged: {entry.name!r} overlaps another. {DOWNLOAD_AGAIN}")
            end = entry.offset + tensor.nbytes
            if end > file.size:
                raise CheckpointError(f"{file.path} is cut off inside tensor {entry.name!r}. {DOWNLOAD_AGAIN}")
            tensors[entry.name] = tensor.viewed(entry.original_shape)
        return tensors


def _tensor(file: WeightFile, entry: Any) -> StoredTensor:
    name, shape = entry.name, entry.shape
    if entry.type not in _FLOATS and entry.type not in BLOCKS:
        raise CheckpointError(
            f"{file.path} holds {name!r} as {entry.type}, and lowvram reads {', '.join([*BLOCKS, *_FLOATS])}. "
            "Download another quantization, such as Q4_K_M or Q8_0."
        )
    format = Ggml(entry.type) if entry.type in BLOCKS else None
    whole_blocks = format is None or (shape and shape[-1] % format.column_multiple == 0)
    sizes = (*shape, *entry.original_shape)
    if not whole_blocks or min(sizes, default=1) < 1 or math.prod(shape) != math.prod(entry.original_shape):
        raise CheckpointError(f"{file.path} is damaged: {name!r} has the shape {list(shape)}. {DOWNLOAD_AGAIN}")
    if format is None:
        return StoredTensor(name, file, entry.offset, shape, _FLOATS[entry.type])
    # The blocks lie in the order of the values, so they suit any shape whose rows are whole blocks.
    shapes = (entry.original_shape, shape, (1, *shape))
    rows = next(own for own in shapes if as_rows(own)[1] % format.column_multiple == 0)
    (blocks,) = format.tensors(*as_rows(rows))
    return StoredTensor.quantized(
        name, rows, format, [StoredTensor(name, file, entry.offset, blocks.shape, blocks.dtype)]
    )
