"""Decode a video a few frames at a time."""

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

_FRAMES = (32, 16, 8)
_NEIGHBOURS = 12  # The frames that all the layers keep around a run take as much as this many more in the run would.


@register
@dataclasses.dataclass(frozen=True)
class FrameRuns(MemorySaver):
    """Each layer sees the neighbouring frames that it needs, so nothing is blended. Finished frames go to the host."""

    name = "frame_runs"
    effect = Effect.ROUNDING
    phase = Phase.DECODE
    frames: int

    @classmethod
    def for_model(cls, model: Model) -> list[FrameRuns]:
        can_run = any(component.traits.frame_runs for component in model.components)
        return [cls(frames) for frames in _FRAMES] if can_run else []

    def can_help(self, activations: Activations, request: Request) -> bool:
        return request.frames > self.frames

    def reduced(self, activations: Activations, request: Request) -> Activations:
        held = min(self.frames + _NEIGHBOURS, request.frames)
        return dataclasses.replace(activations, decoder=activations.decoder * held // request.frames, pictures=0)

    def describe(self, request: Request) -> str:
        return f"The VAE decodes {request} in runs of {self.frames} frames"

    @contextlib.contextmanager
    def applied(self, workspace: Workspace) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for vae in workspace.components:
                if vae.traits.frame_runs:
                    undo.enter_context(vae.traits.frame_runs(self.frames))
            yield
