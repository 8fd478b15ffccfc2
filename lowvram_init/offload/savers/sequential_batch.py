"""Run guidance branches and images through each block one after another."""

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
class SequentialBatch(MemorySaver):
    """By block and not by pass, so that a streamed block still crosses the bus once in a step."""

    name = "sequential_batch"
    effect = Effect.ROUNDING
    phase = Phase.DENOISE

    @classmethod
    def for_model(cls, model: Model) -> list[SequentialBatch]:
        return [cls()] if any(component.traits.rowwise_blocks for component in model.components) else []

    def can_help(self, activations: Activations, request: Request) -> bool:
        return activations.batch > 1

    def reduced(self, activations: Activations, request: Request) -> Activations:
        rows = activations.batch
        return dataclasses.replace(
            activations, attention=activations.attention // rows, feed_forward=activations.feed_forward // rows
        )

    def describe(self, request: Request) -> str:
        return "Guidance branches and images go through each block one after another"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        from lowvram_init.offload.rowwise import row_by_row

        with contextlib.ExitStack() as undo:
            for component in workspace.components:
                if find := component.traits.rowwise_blocks:
                    undo.enter_context(row_by_row(component.module, find))
            yield
