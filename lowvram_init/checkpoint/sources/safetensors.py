"""Safetensors: a diffusers or transformers folder, sharded or not."""

from lowvram_init.checkpoint import foreign, shards
from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, register


@register
class Safetensors(Source):
    """Unquantized weights under the names that the model gives them."""

    priority = -1  # other sources' files are safetensors too

    def recognises(self, location: Location) -> bool:
        return bool(location.patterns) or any(".safetensors" in name for name in location.names)

    def open(self, location: Location) -> Checkpoint:
        repository, config = location.repository, location.folder / "config.json"
        if config.name in location.names:
            foreign.refuse_quantized_config(config, repository.read_json(config))
        tensors = shards.read_headers(repository, location.subfolder, location.variant, location.patterns).tensors
        foreign.refuse_quantized_tensors(tensors)
        return tensors
