"""Text encoders whose files stop at the last layer that their pipeline reads."""

import re
from collections.abc import Sequence

from torch import nn

from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError
from lowvram_init.integrations.huggingface.encoder_names import without_wrappers
from lowvram_init.model.lazy_head import LazyHead
from lowvram_init.system.device import CPU

_LAYER = re.compile(r"layers\.(\d+)\.")
_NORM, _HEAD = "norm.weight", "lm_head.weight"


def shorten(model: nn.Module, checkpoint: Checkpoint, read: Sequence[int]) -> None:
    """Cut the model down to the layers in `checkpoint`, if that still gives the hidden states that are `read`.

    The final norm goes too, since the last hidden state is then that of an inner layer, which is not normalized. So
    does the head, even where it is tied to the vocabulary: its logits would be those of half a model. The config keeps
    its count of layers, by which pipelines check that their hidden state is an inner one.
    """
    modules = dict(model.named_modules())
    stack = next((path for path in modules if without_wrappers(path) == "layers"), None)
    names = {without_wrappers(name): name for name in checkpoint}
    count = max((int(found[1]) + 1 for name in names if (found := _LAYER.match(name))), default=0)
    if stack is None or count == 0:
        return
    text_model = modules[stack.rpartition(".")[0]]
    layers = text_model.get_submodule("layers")
    assert isinstance(layers, nn.ModuleList)
    is_whole = count >= len(layers) and _NORM in names
    if is_whole or not all(0 <= index < len(layers) for index in read):
        return
    file = next(checkpoint[name].file for own, name in names.items() if _LAYER.match(own))
    if count < max(read):
        raise CheckpointError(
            f"{file.path} has {count} of the encoder's {len(layers)} layers, and this pipeline reads the output of "
            f"layer {max(read)}. Use a file that was made for this pipeline, or the whole encoder."
        )
    _discard(layers[count:])
    del layers[count:]
    text_model.add_module("norm", nn.Identity())
    for name in names.keys() & {_NORM, _HEAD}:
        del checkpoint[names[name]]
    for path in (path for path in modules if without_wrappers(path) == "lm_head"):
        weight = modules[path].get_parameter("weight")
        absent = StoredTensor.absent(_HEAD, weight.shape, file, f"{file.path}, which stops at layer {count},")
        _discard(modules[path])
        model.set_submodule(path, LazyHead(absent, CPU, weight.dtype))


def _discard(part: nn.Module) -> None:
    """vLLM's parameters keep their layers alive, which would then be taken for parts of the model that need memory."""
    for layer in part.modules():
        for name in dict(layer.named_parameters(recurse=False)):
            delattr(layer, name)
