"""Decode a request's images one after another."""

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
    from lowvram_init.model.model import Model


@register
class VaeSlicing(MemorySaver):
    """The decoder then holds one image's feature maps."""

    name = "vae_slicing"
    effect = Effect.ROUNDING
    phase = Phase.DECODE

    @classmethod
    def for_model(cls, model: Model) -> list[VaeSlicing]:
        return [cls()] if any(component.traits.slicing for component in model.components) else []

    def can_help(self, activations: Activations, request: Request) -> bool:
        return request.images > 1

    def reduced(self, activations: Activations, request: Request) -> Activations:
        return dataclasses.replace(activations, decoder=activations.decoder // request.images)

    def describe(self, request: Request) -> str:
        return f"The VAE decodes {request} one after another"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for vae in workspace.components:
                if vae.traits.slicing:
                    undo.enter_context(shadowed(vae.module, vae.traits.slicing, True))
            yield
