"""Decode the image in tiles."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from lowvram_init.model.model import Component, Model
from lowvram_init.offload.savers.base import register
from lowvram_init.planning.activations import ActivationEstimator, PhaseBytes, Request
from lowvram_init.planning.savers import Saver

TILE = 512  # a side, in pixels
NAME = "vae_tiling"


@register
class VaeTiling(Saver):
    """The decoder then holds one tile's feature maps. Tiles are blended where they overlap."""

    name = NAME
    changes_pixels = True

    def __init__(self, vaes: Sequence[Component]) -> None:
        self._vaes = vaes

    @classmethod
    def for_model(cls, model: Model) -> Saver | None:
        vaes = [component for component in model.components if component.traits.tiling]
        return cls(vaes) if vaes else None

    @property
    def always_on(self) -> bool:
        return all(_is_tiling(vae) for vae in self._vaes)

    def reduced(self, needs: PhaseBytes, request: Request, estimator: ActivationEstimator) -> PhaseBytes:
        return needs._replace(decode=min(needs.decode, estimator.decode_bytes(request, most_pixels=TILE**2)))

    def describe(self, request: Request) -> str:
        return f"The VAE decodes {request} in tiles"

    @contextlib.contextmanager
    def applied(self, request: Request) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for vae in [vae for vae in self._vaes if not _is_tiling(vae)]:
                for name, value in vae.traits.tiling.items():
                    undo.callback(setattr, vae.module, name, getattr(vae.module, name))
                    setattr(vae.module, name, value)
            yield


def _is_tiling(vae: Component) -> bool:
    switch = next(iter(vae.traits.tiling))
    return bool(getattr(vae.module, switch))
