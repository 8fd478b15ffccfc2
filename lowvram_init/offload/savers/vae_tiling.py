"""Decode the image in tiles."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowvram_init.offload.savers.memory_saver import MemorySaver, Workspace, register
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.request import Phase, Request
from lowvram_init.planning.savers import Effect
from lowvram_init.system.patching import shadowed

if TYPE_CHECKING:
    from lowvram_init.model.model import Component, Model


@register
@dataclasses.dataclass(frozen=True)
class VaeTiling(MemorySaver):
    """The decoder then holds one tile's feature maps. Tiles are blended where they overlap."""

    name = "vae_tiling"
    effect = Effect.PIXELS
    phase = Phase.DECODE
    side: int  # in pixels

    @classmethod
    def for_model(cls, model: Model) -> list[VaeTiling]:
        vaes = [component for component in model.components if component.traits.tiling]
        sides = sorted({side for vae in vaes for side in vae.traits.tiling}, reverse=True)
        return [cls(side, always_on=side == sides[0] and all(map(_is_tiling, vaes))) for side in sides]

    def can_help(self, activations: Activations, request: Request) -> bool:
        return max(request.width, request.height) > self.side or request.references > 0 or request.frames > 1

    def reduced(self, activations: Activations, request: Request) -> Activations:
        tile = min(self.side**2, activations.pixels)
        return dataclasses.replace(activations, decoder=activations.decoder * tile // activations.pixels)

    def describe(self, request: Request) -> str:
        return f"The VAE decodes {request} in tiles of {self.side}x{self.side}"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for vae in () if self.always_on else workspace.components:
                if tiling := vae.traits.tiling:
                    side = max((side for side in tiling if side <= self.side), default=min(tiling))
                    for name, value in tiling[side].items():
                        undo.enter_context(shadowed(vae.module, name, value))
            yield


def _is_tiling(vae: Component) -> bool:
    switch = next(iter(vae.traits.tiling[max(vae.traits.tiling)]))
    return bool(getattr(vae.module, switch))
