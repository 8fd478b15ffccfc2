"""Keep the conditioning cache off the card, and bring each block's part back for that block."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowvram_init.offload.savers.memory_saver import MemorySaver, Workspace, register
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.phase_layout import transit_bytes
from lowvram_init.planning.request import Phase, Request
from lowvram_init.planning.savers import Effect

if TYPE_CHECKING:
    from lowvram_init.model.model import Model

_STRENGTHS = 8


@register
@dataclasses.dataclass(frozen=True)
class CacheSpill(MemorySaver):
    """The first step writes the keys and values of the prompt and the references, and later steps only read them."""

    name = "cache_spill"
    effect = Effect.NONE
    phase = Phase.DENOISE
    blocks: int  # whose cache leaves the card
    depth: int

    @classmethod
    def for_model(cls, model: Model) -> list[CacheSpill]:
        from lowvram_init.model.groups import blocks

        depth = max((len(blocks(c.module)) for c in model.components if c.traits.cache_entries), default=0)
        counts = {-(-depth * strength // _STRENGTHS) for strength in range(1, _STRENGTHS + 1)}
        return [cls(count, depth) for count in sorted(counts) if count]

    def reduced(self, activations: Activations, request: Request) -> Activations:
        held = self.depth - self.blocks + transit_bytes([1])
        return dataclasses.replace(activations, cache=activations.cache * held // self.depth)

    def host_bytes(self, activations: Activations) -> int:
        return activations.cache * self.blocks // self.depth

    def describe(self, request: Request) -> str:
        return f"The conditioning cache of {self.blocks} of {self.depth} blocks is kept off the card"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        from lowvram_init.offload.kv_cache import KVCacheOffloader

        # Evenly spread, so that the other blocks hide the copies.
        leaving = {index * self.depth // self.blocks for index in range(self.blocks)}
        with contextlib.ExitStack() as undo:
            for component in workspace.components:
                if component.traits.cache_entries:
                    KVCacheOffloader(component, workspace.spill, leaving).attach(undo)
            yield
