"""Run whole blocks on a few tokens at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowvram_init.offload.savers.memory_saver import MemorySaver, Workspace, register
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.request import Phase, Request
from lowvram_init.planning.savers import Effect

if TYPE_CHECKING:
    from lowvram_init.model.model import Model


@register
@dataclasses.dataclass(frozen=True)
class BlockChunking(MemorySaver):
    """A block then holds, for all its tokens, only its input and what its attention kernel takes and gives."""

    # Savers are applied in the order of their names, and `sequential_batch` must wrap the blocks after this one has.
    name = "block_chunking"
    effect = Effect.ROUNDING
    phase = Phase.DENOISE
    repeats_work = True
    needs_whole_blocks = True
    tokens: int

    @classmethod
    def for_model(cls, model: Model) -> list[BlockChunking]:
        return [cls(2048), cls(1024)] if any(component.traits.token_chunks for component in model.components) else []

    def can_help(self, activations: Activations, request: Request) -> bool:
        return activations.tokens > self.tokens

    def reduced(self, activations: Activations, request: Request) -> Activations:
        chunk = min(self.tokens, activations.tokens)
        temporaries = max(activations.attention, activations.feed_forward) + activations.modulation
        attention = activations.gathered + temporaries * chunk // activations.tokens
        return dataclasses.replace(activations, attention=attention, feed_forward=0, modulation=0)

    def describe(self, request: Request) -> str:
        return f"Blocks run {self.tokens:,} tokens at a time, with one attention over all"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for component in workspace.components:
                if component.traits.token_chunks:
                    undo.enter_context(component.traits.token_chunks(self.tokens))
            yield
