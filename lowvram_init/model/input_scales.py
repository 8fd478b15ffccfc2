"""AWQ divides a layer's columns before it quantizes them, and stores the factors by which to multiply its input."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.sources.comfy import INPUT_SCALE
from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.model.model import Model

# Other layers are fused with their neighbours, or have their weights read without being called.
_OUTPUT_LAYERS = ("o_proj", "down_proj")


def with_input_scale(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + INPUT_SCALE


def add_input_scales(model: nn.Module, names: Iterable[str]) -> None:
    """Give a parameter to each layer whose factors are among `names`. It is then loaded and moved like any other."""
    layers = dict(model.named_modules())
    for name in names:
        path, _, leaf = name.rpartition(".")
        if leaf == INPUT_SCALE and path.endswith(_OUTPUT_LAYERS) and path in layers:
            weight = layers[path].get_parameter("weight")
            factors = torch.empty(weight.shape[1], dtype=weight.dtype)
            layers[path].register_parameter(INPUT_SCALE, nn.Parameter(factors, requires_grad=False))
            layers[path].register_forward_pre_hook(_scale_input)


def _scale_input(layer: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0] * layer.get_parameter(INPUT_SCALE)


def refuse_unapplied_scales(model: Model) -> None:
    """No option can pass such factors over, since their layer is wrong without them."""
    used = {source.identity for weight in model.weights() for source in weight.sources}
    for checkpoint in model.checkpoints.values():
        scales = [tensor for name, tensor in checkpoint.items() if name.endswith(f".{INPUT_SCALE}")]
        for scale in scales:
            weight = checkpoint.get(scale.name.removesuffix(INPUT_SCALE) + "weight")
            if scale.identity not in used and (weight is None or weight.identity in used):
                raise CheckpointError(
                    f"{scale.path} holds {scale.name!r}, which lowvram does not know how to apply to its quantized "
                    "layer. Use another quantization of the model, or the original."
                )
        if scales and any(tensor.all_deltas() for tensor in checkpoint.values()):
            raise UnsupportedError(
                f"{scales[0].path} was made with AWQ, which rescales the layers that a LoRA was trained on. "
                "Use another quantization of this component, or leave its LoRA out."
            )
