"""Undo what a diffusers pipeline leaves behind when its call does not reach the end."""

from typing import Any

import torch
from torch import nn


class PipelineState:
    """What a call changes for a while, as it was before the call.

    diffusers scales LoRAs, swaps attention processors and casts the VAE, and undoes each only if nothing raises. Its
    step caches are reset only at the end of a call, and its callbacks turn IP-Adapters off in the middle of one.
    """

    def __init__(self, pipeline: Any) -> None:
        self._models: list[Any] = [part for part in vars(pipeline).values() if isinstance(part, nn.Module)]
        layers = [layer for model in self._models for layer in model.modules()]
        scalings = (vars(layer).get("scaling") for layer in layers)
        self._lora_scales = [(scaling, dict(scaling)) for scaling in scalings if isinstance(scaling, dict)]
        self._processors: list[tuple[Any, Any]] = [
            (layer, layer.processor)
            for layer in layers
            if hasattr(layer, "set_processor") and hasattr(layer, "processor")
        ]
        self._adapter_scales = [
            (processor, list(processor.scale))
            for _, processor in self._processors
            if isinstance(getattr(processor, "scale", None), list)
        ]
        self._vae = getattr(pipeline, "vae", None)
        self._vae_is_half = getattr(self._vae, "dtype", None) == torch.float16

    def restore(self) -> None:
        for scaling, before in self._lora_scales:
            scaling.update(before)
        for layer, processor in self._processors:
            if layer.processor is not processor:
                layer.set_processor(processor)
        for processor, scales in self._adapter_scales:
            processor.scale[:] = scales
        for model in self._models:
            if hasattr(model, "_reset_stateful_cache"):
                model._reset_stateful_cache()
        if self._vae is not None and self._vae_is_half and self._vae.dtype != torch.float16:
            self._vae.to(torch.float16)
