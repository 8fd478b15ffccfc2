"""`load_state_dict` copies with a cast, which would turn float weights into meaningless codes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lowvram_init.errors import UnsupportedError
from lowvram_init.quant.linear import QuantizedLayer


def guard_state_dicts(model: nn.Module) -> None:
    """Any of its modules may be the one that is called, and that one must refuse before anything is copied."""
    for module in model.modules():
        if any(isinstance(layer, QuantizedLayer) for layer in module.modules()):
            module.register_load_state_dict_pre_hook(_refuse_other_formats)


def _refuse_other_formats(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *rest: object
) -> None:
    is_assigned = metadata.get("assign_to_params_buffers", False)
    for path, layer in module.named_modules(prefix=prefix.rstrip(".")):
        for name, parameter in layer.quantized.items() if isinstance(layer, QuantizedLayer) else ():
            given = [state.get(f"{path}.{own}".lstrip(".")) for own in parameter.names]
            if all(tensor is None for tensor in given):
                continue
            if is_assigned and isinstance(given[0], Tensor) and given[0].is_floating_point():
                continue  # the layer then becomes a plain one
            if not _fits(layer, name, given):
                raise UnsupportedError(
                    f"{f'{path}.{name}'.lstrip('.')} is quantized to {parameter.kernel.format.name}, and the state "
                    "dict holds it in another form, so nothing was changed. Give those weights to load or "
                    "load_pipeline, or keep the layer unquantized, with ignore."
                )


def _fits(layer: QuantizedLayer, name: str, given: list[Any]) -> bool:
    for new, old in zip(given, layer.stored(name), strict=True):
        if not isinstance(new, Tensor) or (new.dtype, new.shape) != (old.dtype, old.shape):
            return False
    needs_one_scale = any(kernel.needs_one_scale for kernel in layer.quantized[name].kernel.parts)
    scales = [tensor for tensor in given if tensor.is_floating_point()]
    return not needs_one_scale or all(bool((own == own[0]).all()) for own in scales)
