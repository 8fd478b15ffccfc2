"""Read the sizes that decide a pipeline's activations off its skeleton."""

import collections
from typing import NamedTuple

from lowvram_init.model.groups import block_of, blocks
from lowvram_init.model.model import Component, Model, Role
from lowvram_init.planning.activations import ActivationEstimator


class _Stack(NamedTuple):
    width: int  # bytes of one token's hidden state
    widest: int  # and of its widest intermediate
    depth: int


def _stack(model: Model, component: Component) -> _Stack:
    known = blocks(component.module)
    tensors = [weight.like for weight in model.linear_weights(component) if block_of(weight.path, known)]
    tensors = [tensor for tensor in tensors if tensor.dim() == 2]
    if not tensors:
        return _Stack(0, 0, 0)
    widths: collections.Counter[int] = collections.Counter()
    for tensor in tensors:
        widths[min(tensor.shape) * tensor.element_size()] += tensor.numel()
    widest = max(tensor.shape[1] * tensor.element_size() for tensor in tensors)
    return _Stack(widths.most_common(1)[0][0], widest, len(known))


def make_estimator(model: Model) -> ActivationEstimator:
    dits = {c: _stack(model, c) for c in model.components if c.role is Role.DIT}
    encoders = [_stack(model, c) for c in model.components if c.role is Role.ENCODER]
    quantized = [w.like for c in model.components for w in model.linear_weights(c) if w.format]
    return ActivationEstimator(
        # Four of the twelve are modulation, which some models hold at full size on CUDA.
        dit_token=max((12 * stack.width + 4 * stack.widest for stack in dits.values()), default=0),
        cached_token=max((2 * s.width * s.depth for c, s in dits.items() if c.traits.caches_prefix), default=0),
        # Pipelines ask for the hidden states of every layer.
        encoder_token=max(((8 + stack.depth) * stack.width + 4 * stack.widest for stack in encoders), default=0),
        widened_layer=max((tensor.nbytes for tensor in quantized), default=0),
        decoder_pixel=max(component.traits.decoder_pixel for component in model.components),
        video=any(weight.like.dim() == 5 for c in dits for weight in c.weights),  # it embeds patches of frames
    )
