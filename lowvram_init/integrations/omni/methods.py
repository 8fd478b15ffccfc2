"""Make our formats' names known to vLLM-Omni, which would refuse them before a stage starts."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from lowvram_init.errors import OptionError
from lowvram_init.planning.quantization import AUTO
from lowvram_init.quant.formats import FORMATS


class NamedFormat(QuantizationConfig):
    """Only carries a name to our runner, which replaces it."""

    def __init__(self, name: str, ignored_layers: Sequence[str] | None = None) -> None:
        super().__init__()
        self.name, self.ignored_layers = name, ignored_layers

    def get_name(self) -> str:
        return self.name

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        raise OptionError(f"--quantization {self.name} is made by lowvram. Add --load-format lowvram.")

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NamedFormat":
        return cls(config["quant_method"], config.get("ignored_layers"))


def register_formats(factory: ModuleType) -> None:
    if not hasattr(factory, "register_quantization_override"):
        return  # the patch point check reports it, and only to those who ask for lowvram
    for name in (*FORMATS, AUTO):
        if name.replace("-", "_") not in factory.SUPPORTED_QUANTIZATION_METHODS:
            factory.register_quantization_override(name, functools.partial(NamedFormat, name))
