"""Any other format, through a torchao config that is applied to one layer at a time."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.errors import OptionError, first_line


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


@dataclass(eq=False)
class TorchaoScheme:
    config: Any
    _sizes: dict[tuple[torch.Size, torch.dtype], int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return type(self.config).__name__

    def quantize(self, weight: Tensor) -> nn.Parameter:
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

    def nbytes(self, like: Tensor, device: torch.device) -> int:
        """A config does not tell its size, so one layer of each shape is quantized to find it."""
        key = (like.shape, like.dtype)
        if key not in self._sizes:
            trial = self.quantize(torch.ones(like.shape, dtype=like.dtype, device=device))
            self._sizes[key] = sum(tensor.nbytes for tensor in plain_tensors(trial))
        return self._sizes[key]
