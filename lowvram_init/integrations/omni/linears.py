"""vLLM's linear layers on the stored layout."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm_omni.quantization.component_config import ComponentQuantizationConfig

from lowvram_init.quant.kernels.base import Kernel
from lowvram_init.quant.linear import QuantizedParameter, TorchLinears, run_linear


class QuantizeLater(ComponentQuantizationConfig):
    """Tells a DiT that it will be quantized, and builds its layers unquantized for now.

    A DiT that gets a config avoids fused paths that read `.weight`, and withholds the config from its sensitive layers.
    """

    def __init__(self) -> None:
        # Encoders then come through `from_pretrained`, which knows their renamed and tied tensors.
        super().__init__({"text_encoder": None}, self)

    def get_name(self) -> str:
        return "lowvram"

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """There are no layer names to rename."""

    def get_min_capability(self) -> int:
        return 0


class KernelMethod(LinearMethodBase):
    """Multiplies through one of our kernels."""

    def __init__(self, kernel: Kernel, names: tuple[str, ...]) -> None:
        self.kernel, self.names = kernel, names

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("lowvram gives a layer its method after loading it")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return run_linear(layer, self.kernel, [getattr(layer, name) for name in self.names], x, bias)


class VllmLinears(TorchLinears):
    """Also knows `LinearBase`."""

    def is_linear(self, module: nn.Module) -> bool:
        if isinstance(module, LinearBase):
            return type(module.quant_method) in (UnquantizedLinearMethod, KernelMethod)
        return super().is_linear(module)

    def use_kernel(self, layer: nn.Module, parameter: QuantizedParameter) -> None:
        if isinstance(layer, LinearBase):
            layer.quant_method = KernelMethod(parameter.kernel, parameter.names)
        else:
            super().use_kernel(layer, parameter)


def sensitive_layers(dit: nn.Module) -> list[nn.Module]:
    layers = [module for module in dit.modules() if isinstance(module, LinearBase)]
    withheld = [layer for layer in layers if layer.quant_config is None]
    return withheld if len(withheld) < len(layers) else []  # else the DiT takes no config, and marks nothing
