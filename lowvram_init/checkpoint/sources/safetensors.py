"""Unquantized safetensors: one file, or a diffusers or transformers folder, sharded or not."""

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register


@register
class Safetensors(Source):
    """What no other source has taken. Any sign of quantization here is a refusal."""

    priority = -2

    def recognises(self, location: Location) -> bool:
        return location.has_safetensors

    def open(self, location: Location) -> Checkpoint:
        foreign.refuse_quantized_config(location.folder / "config.json", location.quantization_config)
        foreign.refuse_quantized_tensors(location.header.tensors)
        return dict(location.header.tensors)
