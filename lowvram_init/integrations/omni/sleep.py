"""Give the card back: after `keep_alive` idle seconds, or when the server is told to sleep.

The weights live outside sleep mode's pool, which never returns what is freed inside it.
"""

import functools
import weakref
from http import HTTPStatus
from typing import Any

from vllm_omni.errors import OmniClientError

from lowvram_init.errors import BudgetError, UnsupportedError
from lowvram_init.integrations.omni.progress import Progress
from lowvram_init.integrations.omni.request_scope import RequestScope
from lowvram_init.offload.card_release import CardRelease, IdleTimer
from lowvram_init.offload.loaded_models import LOCK
from lowvram_init.offload.request_runner import RequestRunner
from lowvram_init.system import allocator
from lowvram_init.system.log import logger
from lowvram_init.system.sizes import mib

LEVEL_REFUSAL = "Sleep level 2 discards weights, and lowvram cannot reload them. Use level 1."
# These touch the model. Upstream puts a request's PEFT LoRA on it before the runner is called.
_WORKING = ("init_lora_manager", "add_lora", "remove_lora", "execute_model", "execute_model_batch", "execute_stepwise")


class Sleep:
    """Upstream tells the runner nothing about sleep or idleness, so this takes over some of the worker's methods."""

    def __init__(self, worker: Any, requests: RequestRunner, scope: RequestScope, progress: Progress) -> None:
        runner = worker.model_runner
        self._worker, self._stock = weakref.ref(worker), type(worker)
        self._scope, self._progress = scope, progress
        self._device = runner.device
        self._card = CardRelease(runner.pipeline, requests, runner.device)
        seconds = runner.options.keep_alive
        self._timer = None if seconds is None else IdleTimer(seconds, self._on_idle)
        self._has_pool = runner.od_config.enable_sleep_mode
        # The runner holds this object, and is dropped when the worker shuts down.
        this = weakref.proxy(self)
        vars(worker).update({name: functools.partial(Sleep.work, this, name) for name in _WORKING})
        vars(worker).update(sleep=functools.partial(Sleep.sleep, this), wake_up=functools.partial(Sleep.wake, this))

    def warnings(self) -> list[str]:
        lacking = self._card.host_bytes_lacking() if self._timer else 0
        if not lacking:
            return []
        return [
            f"keep_alive cannot give the whole card back: the host lacks {mib(lacking)} for the weights. Serve an "
            "export, whose weights need no host memory, or set cache_dir where you quantize, or raise ram."
        ]

    def work(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with LOCK:
            try:
                self._restore()
                return getattr(self._stock, name)(self._worker(), *args, **kwargs)
            finally:
                if self._timer:
                    self._timer.restart()

    def _restore(self) -> None:
        try:
            self._card.restore()
        except BudgetError as error:
            raise OmniClientError(str(error), status_code=HTTPStatus.CONFLICT) from None

    def _on_idle(self) -> None:
        runner = getattr(self._worker(), "model_runner", None)  # A worker that has shut down has none.
        if runner is not None and not runner.state_cache:  # A request in steps may be paused.
            self._scope.clear_upstreams_caches()
            self._release(within_budget=True)
            logger.info("Idle: %s of the card stay reserved.", mib(allocator.reserved(self._device)))

    def _release(self, within_budget: bool) -> None:
        self._card.release(within_budget)
        self._progress.show_idle(is_released=True)

    def sleep(self, level: int = 1) -> int:
        if level != 1:
            raise UnsupportedError(LEVEL_REFUSAL)
        before = allocator.allocated(self._device)
        self._release(within_budget=False)
        pooled = int(self._stock.sleep(self._worker(), level)) if self._has_pool else 0
        return pooled + before - allocator.allocated(self._device)

    def wake(self, tags: list[str] | None = None) -> bool:
        woken = bool(self._stock.wake_up(self._worker(), tags)) if self._has_pool else True
        if tags is None or "weights" in tags:
            with LOCK:
                self._card.restore()
                self._progress.show_idle()
                if self._timer:
                    self._timer.restart()
        return woken
