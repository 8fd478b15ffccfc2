"""Keep a model compiled where its blocks differ, as those of most GGUF files do.

Dynamo keeps a function's graphs on its code, which all blocks of a class share, and past eight it runs the function
eagerly. Blocks with other formats or shapes need graphs of their own, so each kind of block is allowed eight.
"""

import contextlib
from collections import defaultdict
from collections.abc import Hashable

import torch

from lowvram_init.model.groups import blocks, inner_blocks
from lowvram_init.model.model import Model

_GRAPHS_FOR_ONE_KIND = 8
# By the blocks' `forward`, for the whole process: the graphs of earlier models count towards the same limit.
_kinds: defaultdict[Hashable, set[Hashable]] = defaultdict(set)


def count_kinds_of_block(model: Model) -> None:
    """Call it once the weights are in their formats."""
    formats = {weight.layer: weight.format for weight in model.weights() if weight.format}
    for component in model.components:
        outer = blocks(component.module).values()
        inner = [part for block in outer for part in inner_blocks(block)]
        for block in {*outer, *inner}:
            layers = tuple(formats.get(layer) for layer in block.modules())
            tensors = tuple((name, tensor.shape, tensor.dtype) for name, tensor in block.named_parameters())
            _kinds[type(block).forward].add((layers, tensors))


def raised_recompile_limit() -> contextlib.AbstractContextManager[object]:
    """Enter it on the thread that runs the request: each thread has its own Dynamo settings."""
    kinds = max(map(len, _kinds.values()), default=1)
    if kinds == 1:
        return contextlib.nullcontext()
    needed = kinds * _GRAPHS_FOR_ONE_KIND
    config = torch._dynamo.config
    return config.patch(
        recompile_limit=max(config.recompile_limit, needed),
        accumulated_recompile_limit=max(config.accumulated_recompile_limit, needed),
    )
