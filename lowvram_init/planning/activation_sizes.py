"""Read the sizes that decide a pipeline's activations off its skeleton."""

import collections
from typing import NamedTuple

from torch import nn

from lowvram_init.model.groups import block_of, blocks
from lowvram_init.model.model import Component, Model, Role
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.selection import linear_weights


class _Stack(NamedTuple):
    width: int  # bytes of one token's hidden state
    widest: int  # and of its widest intermediate
    depth: int


def _stack(model: Model, component: Component) -> _Stack:
    known = blocks(component.module)
    tensors = [w.tensor for w in linear_weights(model, component) if block_of(next(iter(w.owners)), known)]
    if not tensors:
        return _Stack(0, 0, 0)
    widths: collections.Counter[int] = collections.Counter()
    for tensor in tensors:
        widths[min(tensor.shape) * tensor.element_size()] += tensor.numel()
    widest = max(tensor.shape[1] * tensor.element_size() for tensor in tensors)
    return _Stack(widths.most_common(1)[0][0], widest, len(known))


def _decoder_pixel(vae: nn.Module) -> int:
    last = getattr(getattr(vae, "decoder", None), "conv_out", None)
    if not isinstance(last, nn.Conv2d | nn.Conv3d):
        return 0
    patch = getattr(getattr(vae, "config", None), "patch_size", None)
    return last.in_channels * last.weight.element_size() // (patch**2 if isinstance(patch, int) else 1)


def _caches_prefix(dit: nn.Module) -> bool:
    return any(getattr(owner, "causal_condition", False) for owner in (dit, getattr(dit, "config", None)))


def make_estimator(model: Model) -> ActivationEstimator:
    dits, encoders, vaes = ([c for c in model.components if c.role is r] for r in (Role.DIT, Role.ENCODER, Role.VAE))
    stacks = {component: _stack(model, component) for component in (*dits, *encoders)}
    return ActivationEstimator(
        # Four of the twelve are modulation, which Qwen-Image-2.1 holds at full size on CUDA.
        dit_token=max((12 * stacks[c].width + 4 * stacks[c].widest for c in dits), default=0),
        cached_token=max((2 * stacks[c].width * stacks[c].depth for c in dits if _caches_prefix(c.module)), default=0),
        # Pipelines ask for the hidden states of every layer.
        encoder_token=max(
            ((8 + stacks[c].depth) * stacks[c].width + 4 * stacks[c].widest for c in encoders), default=0
        ),
        widened_layer=max((weight.tensor.nbytes for weight in model.weights() if weight.scheme), default=0),
        decoder_pixel=max((_decoder_pixel(c.module) for c in vaes), default=0),
        can_tile=any(hasattr(c.module, "use_tiling") for c in vaes),
        video=any(weight.tensor.dim() == 5 for c in dits for weight in c.weights),  # it embeds patches of frames
    )
