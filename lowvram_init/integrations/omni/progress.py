"""Follow a request from step to step, to show where it is and to stop it once its client has gone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from vllm_omni.diffusion.cancellation import check_request_cancellation
from vllm_omni.diffusion.data import DiffusionRequestAbortedError

from lowvram_init.integrations.omni import admission, status_board
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model
from lowvram_init.offload.call_wrappers import wrapping


class Progress:
    """Writes the status board, and looks at upstream's signal for cancelling before each pass of a denoiser.

    Pipelines have no common hook for their steps, and a step may have several passes. A pass starts a new step if the
    pipeline's timestep or its scheduler's index is another than in the pass before, or if the pipeline shows neither.
    """

    def __init__(self, config: Any, pipeline: Any, model: Model, device: torch.device) -> None:
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        self._board = status_board.open_in_worker(config, is_first)
        self._pipeline, self._device = pipeline, device
        self._denoisers = [c.module for c in model.components if c.role is Role.DIT and not c.traits.runs_beside]
        # Ranks decide together whether to stop, and do not all decode alike.
        self._vaes = [c for c in model.components if c.role is Role.VAE and (config.num_gpus or 1) == 1]
        self._can_cancel = admission.can_cancel(config)
        self._last: tuple[object, object] | None = None  # the timestep and the index
        if self._can_cancel:
            pipeline.supports_request_cancellation = True
        self.show_idle()

    def __str__(self) -> str:
        return f"{self._board.step} of {self._board.steps or 'an unknown number'}"

    def show_running(self, requests: int, step: int = 0, steps: int | None = None) -> None:
        self._board.running, self._board.step, self._board.steps = requests, step, steps or 0
        self._board.released = False
        self._board.read_memory(self._device)

    def show_idle(self, is_released: bool = False) -> None:
        self._board.read_memory(self._device)
        self._board.running, self._board.released = 0, is_released

    @contextlib.contextmanager
    def following(self, requests: int, steps: int | None) -> Iterator[None]:
        """For one attempt at a whole request. With no `steps`, the pipeline chooses how many."""
        self.show_running(requests, 0, steps)
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_last", None)
            for denoiser in self._denoisers:
                undo.enter_context(wrapping(denoiser, self._before_pass))
            for vae in self._vaes:  # A video or a tiled image takes many calls of the decoder.
                if isinstance(decoder := getattr(vae.module, "decoder", None), nn.Module):
                    undo.enter_context(wrapping(decoder, functools.partial(self._before_decoding, vae)))
            yield

    def _before_pass(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if self._can_cancel:
                check_request_cancellation()
            self._count_step()
        return call(*args, **kwargs)

    def _before_decoding(self, vae: Component, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            if not torch.compiler.is_compiling():
                check_request_cancellation()
        except DiffusionRequestAbortedError:
            if vae.traits.reset:
                getattr(vae.module, vae.traits.reset)()
            raise
        return call(*args, **kwargs)

    def _count_step(self) -> None:
        pipeline, scheduler = self._pipeline, getattr(self._pipeline, "scheduler", None)
        timestep, index = getattr(pipeline, "_current_timestep", None), getattr(scheduler, "step_index", None)
        shows_its_steps = timestep is not None or hasattr(scheduler, "step_index")
        if shows_its_steps and self._last is not None and timestep is self._last[0] and index == self._last[1]:
            return
        self._last = timestep, index
        step = self._board.step + 1
        steps = getattr(pipeline, "_num_timesteps", None) or self._board.steps
        self.show_running(self._board.running, step, max(step, steps) if steps else None)
