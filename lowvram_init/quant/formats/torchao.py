"""Any format of torchao's, through a config that is applied to one layer at a time."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.errors import OptionError, first_line
from lowvram_init.quant.formats.base import Format, TensorSpec


def is_torchao_config(value: object) -> bool:
    module = sys.modules.get("torchao.core.config")  # whoever holds such a config has imported it
    return module is not None and isinstance(value, module.AOBaseConfig)


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold the bytes of a tensor subclass, or the tensor itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(tensor, name))
    else:
        yield tensor


@dataclass(frozen=True, eq=False)
class Torchao(Format):
    """The layer's `weight` becomes one of torchao's tensor subclasses, which brings its own kernels."""

    needs_whole_layer = True

    config: Any
    _sizes: dict[tuple[torch.Size, torch.dtype], int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return type(self.config).__name__

    def tensors(self, rows: int, columns: int) -> tuple[TensorSpec, ...]:
        return (TensorSpec("weight", (rows, columns), torch.int8),)  # what is inside it is torchao's business

    def decode(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return tensors[0].dequantize().to(dtype)

    def quantize_layer(self, weight: Tensor) -> nn.Parameter:
        from torchao.quantization import quantize_

        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight, requires_grad=False)
        try:
            quantize_(layer, self.config)
        except (AssertionError, ImportError, NotImplementedError, ValueError) as error:
            raise OptionError(
                f"torchao's {self.name} cannot quantize a {list(weight.shape)} {weight.dtype} layer on "
                f"{weight.device} ({first_line(error)}). Choose another config, or ignore such layers."
            ) from error
        return layer.weight

    def nbytes(self, weight: Tensor, device: torch.device) -> int:
        """A config does not tell its size, so one layer of each shape is quantized to find it."""
        key = (weight.shape, weight.dtype)
        if key not in self._sizes:
            trial = self.quantize_layer(torch.ones(weight.shape, dtype=weight.dtype, device=device))
            self._sizes[key] = sum(tensor.nbytes for tensor in plain_tensors(trial))
        return self._sizes[key]
