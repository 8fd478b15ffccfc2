"""GGUF's quantized types. A row is a run of blocks, and each block holds its own scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.quant.formats.base import Format, TensorSpec, all_finite
from lowvram_init.quant.formats.ggml_blocks import BLOCKS
from lowvram_init.quant.packing import scaled


@dataclass(frozen=True)
class Ggml(Format):
    """The blocks' bytes, as they are in the file."""

    kind = "ggml"

    type: str  # a key of BLOCKS

    @property
    def name(self) -> str:
        return self.type

    @property
    def column_multiple(self) -> int:
        return BLOCKS[self.type].weights

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        block = BLOCKS[self.type]
        return (TensorSpec("weight", (rows, columns // block.weights * sum(block.fields)), torch.int8),)

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales, offsets = BLOCKS[self.type].terms(*self._fields(tensors[0]))
        return scaled(codes, scales, dtype, offsets).view(tensors[0].shape[0], -1)

    @property
    def decode_scratch(self) -> float:
        return BLOCKS[self.type].scratch

    @property
    def decode_traffic(self) -> float:
        return BLOCKS[self.type].traffic

    def random_tensors(self, rows: int, columns: int, generator: torch.Generator) -> list[Tensor]:
        (blocks,) = super().random_tensors(rows, columns, generator)
        for field in self._fields(blocks):
            if field.shape[1] == 2:
                field.view(torch.float16).uniform_(0.001, 0.004, generator=generator)
        if exponents := BLOCKS[self.type].exponents:
            place, value = exponents
            blocks.view(-1, sum(BLOCKS[self.type].fields))[:, place].bitwise_and_(3).bitwise_or_(value)
        return [blocks]

    def is_finite(self, index: int, rows: Tensor) -> bool:
        if BLOCKS[self.type].exponents:
            return all_finite(self.decode([rows], torch.bfloat16))
        high_bytes = (field[:, 1] for field in self._fields(rows) if field.shape[1] == 2)
        return all(int((high & 0x7C).max()) < 0x7C for high in high_bytes)

    def _fields(self, rows: Tensor) -> Sequence[Tensor]:
        fields = BLOCKS[self.type].fields
        return rows.view(torch.uint8).reshape(-1, sum(fields)).split(list(fields), dim=1)
