"""Distilled LoRA, fused before quantizing. Upstream fuses it afterwards, where int8 silently loses it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm_omni.diffusion.lora import loader as upstream

from lowvram_init.errors import OptionError, UnsupportedError
from lowvram_init.model.model import Delta, Model, Weight
from lowvram_init.model.skeleton import is_in_place
from lowvram_init.system.patching import patched


class _Fusion(TorchFunctionMode):
    """Lets upstream match the LoRA to the skeleton, and keeps each change as a recipe in place of adding it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._weights: dict[Tensor, Weight] = {weight.tensor: weight for weight in model.weights()}
        self._stock = upstream._prepare_lora_delta
        self._last: Callable[[], Any] | None = None
        self.fused = 0
        self.deltas: dict[Weight, Delta] = {}

    def prepare_delta(self, *args: Any, compute_device: Any = None, **kwargs: Any) -> Any:
        self._last = functools.partial(self._stock, *args, **kwargs)
        return self._stock(*args, compute_device=compute_device, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if is_in_place(name) and args and isinstance(args[0], Tensor):
            self.fused += 1
            if args[0].is_meta:
                self._defer(name, args[0])
        return func(*args, **kwargs or {})

    def _defer(self, operation: str, tensor: Tensor) -> None:
        weight, recipe = self._weights.get(tensor), self._last
        if operation != "add_" or weight is None or recipe is None or weight in self.deltas:
            raise UnsupportedError(
                "This pipeline fuses a distilled LoRA in a way that lowvram cannot follow. "
                "Use --lora-backend peft, or the stock loader."
            )
        if weight.is_stored_quantized:
            raise UnsupportedError("A distilled LoRA cannot be fused into quantized weights. Serve the original model.")
        self.deltas[weight] = Delta(lambda: recipe()[0], fingerprint=None)


def fuse_distilled(loader: Any, pipeline: Any, model: Model) -> Model:
    config = loader.od_config
    if not config.lora_path or getattr(config.lora_backend, "value", config.lora_backend) != "distill":
        return model
    fusion = _Fusion(model)
    with patched(upstream, "_prepare_lora_delta", fusion.prepare_delta), torch.no_grad(), fusion:
        loader._maybe_fuse_distilled_lora(pipeline)
    if not fusion.fused:
        raise OptionError(
            f"The distilled LoRA {config.lora_path!r} changes no layer of {type(pipeline).__name__}. "
            "Check that it was made for this model, or use --lora-backend peft."
        )
    deltas = fusion.deltas
    return model.with_weights(lambda w: dataclasses.replace(w, deltas=(*w.deltas, deltas[w])) if w in deltas else w)
