"""vLLM-Omni's own Qwen3-VL, which has the first 50 layers and nothing after them."""

import re
from typing import Any

from torch import nn

from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.model.input_scales import add_input_scales
from lowvram_init.model.skeleton import replace_layer

_LAYER = re.compile(r"model\.language_model\.layers\.(\d+)\.")
_AFTER_THE_LAYERS = ("lm_head.weight", "model.language_model.norm.weight")


def alter_encoder(encoder: Any, checkpoint: Checkpoint) -> None:
    if not encoder.is_loaded:  # Another rank has it.
        return
    text = encoder.text_model
    for name in list(checkpoint):
        layer = _LAYER.match(name)
        if name in _AFTER_THE_LAYERS or (layer and int(layer[1]) >= len(text.layers)):
            del checkpoint[name]
    targets = (encoder._map_weight_name(name) for name in checkpoint)
    add_input_scales(encoder, [target[0] for target in targets if target])
    if encoder.tp_size == 1:  # A plain embedding can stay quantized, and is looked up on the host.
        like = text.embed_tokens.weight
        replace_layer(text, "embed_tokens", nn.Embedding(like.shape[0], like.shape[1], dtype=like.dtype))
