"""Run feed-forward layers on a few tokens at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lowvram_init.offload.savers.memory_saver import MemorySaver, Workspace, register
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.request import Phase, Request
from lowvram_init.planning.savers import Effect

if TYPE_CHECKING:
    from torch import nn

    from lowvram_init.model.model import Model

_TOKENS = 2048  # enough to keep a card's matmuls at full speed


@register
@dataclasses.dataclass(frozen=True)
class Chunking(MemorySaver):
    """Their intermediates are several times as wide as the hidden state, and no token's depend on another's."""

    name = "chunking"
    effect = Effect.ROUNDING
    phase = Phase.DENOISE
    tokens: int = _TOKENS

    @classmethod
    def for_model(cls, model: Model) -> list[Chunking]:
        return [cls()] if any(component.traits.feed_forwards for component in model.components) else []

    def can_help(self, activations: Activations, request: Request) -> bool:
        return activations.tokens > self.tokens

    def reduced(self, activations: Activations, request: Request) -> Activations:
        chunk = min(self.tokens, activations.tokens)
        return dataclasses.replace(activations, feed_forward=activations.feed_forward * chunk // activations.tokens)

    def describe(self, request: Request) -> str:
        return f"Feed-forward layers run {self.tokens:,} tokens at a time"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for layer in (layer for component in workspace.components for layer in component.traits.feed_forwards):
                base: type = layer.__class__
                undo.callback(setattr, layer, "__class__", base)
                layer.__class__ = _chunked(base, self.tokens)
            yield


@functools.cache  # one class for all blocks, so that they share a compiled graph
def _chunked(base: Any, tokens: int) -> type[nn.Module]:
    from torch import Tensor

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        x = tensors[0] if len(tensors) == 1 and args and args[0] is tensors[0] else None
        if x is None or x.dim() < 2:
            return base.forward(self, *args, **kwargs)
        axis = 0 if x.shape[0] > x.shape[-2] else -2  # some models put the tokens before the batch
        # Only the number of chunks is fixed in a compiled graph, and not the length of each prompt.
        length, count = x.shape[axis], -(-x.shape[axis] // tokens)
        if count <= 1:
            return base.forward(self, *args, **kwargs)
        output = None
        for index in range(count):
            # All of one size: a matmul with a few rows left over would get another kernel, with other rounding.
            start, end = index * length // count, (index + 1) * length // count
            part = base.forward(self, x.narrow(axis, start, end - start).contiguous(), *args[1:], **kwargs)
            if output is None:
                output = part.new_empty((*x.shape[:-1], part.shape[-1]))
            output.narrow(axis, start, end - start).copy_(part)
        return output

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
