"""Give the whole card back while a pipeline is idle."""

import atexit
import gc
import sys
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lowvram_init.errors import BudgetError
from lowvram_init.offload.loaded_models import LOCK
from lowvram_init.offload.request_runner import RequestRunner
from lowvram_init.quant.formats.torchao import plain_tensors
from lowvram_init.system import allocator, host_memory

_HOST_SHARE = 0.8  # of what the host has free by then, which the card's next user needs too
# A thread that is inside PyTorch as Python exits aborts the process. So exiting waits for this lock, and keeps it.
_NOT_EXITING = threading.Lock()
atexit.register(_NOT_EXITING.acquire)


class CardRelease:
    """Moves all of one pipeline off the card, and back.

    Its groups are offloaded as for a large request. What no group holds, such as buffers and tables, is moved to the
    host as it is, so nothing may run until `restore`.
    """

    def __init__(self, pipeline: nn.Module, requests: RequestRunner, device: torch.device) -> None:
        self._pipeline, self._requests, self._device = pipeline, requests, device
        self._moved: list[Tensor] = []
        self.is_released = False

    def host_bytes_lacking(self) -> int:
        """How much more of the host a whole release would take than its budget has left."""
        residency = self._requests.residency
        groups = sum(group.host_cost for group in residency.groups if not group.offloaded)
        return max(0, groups + sum(tensor.nbytes for tensor in self._on_card(ungrouped=True)) - residency.host_spare)

    def release(self, within_budget: bool = True) -> None:
        """Unless it is to stay `within_budget`, the host takes every weight, whether it has room or not."""
        residency = self._requests.residency
        with LOCK, torch.accelerator.device_index(self._device.index):
            self.is_released = True
            residency.end_phase()
            residency.offload(sys.maxsize, host=int(_HOST_SHARE * host_memory.available()))
            spare = min(residency.host_spare, int(_HOST_SHARE * host_memory.available()))
            for tensor in self._on_card(ungrouped=within_budget):
                if tensor.nbytes <= spare or not within_budget:
                    spare -= tensor.nbytes
                    _move(tensor, "cpu")
                    self._moved.append(tensor)
            gc.collect()
            allocator.release_workspaces(self._device)
            allocator.release_cache(self._device)
            allocator.release_pinned_cache(self._device)
            host_memory.trim()

    def restore(self) -> None:
        """Groups return as far as the card has room by now, and the others are streamed."""
        with LOCK:
            if not self.is_released:
                return
            try:
                with self._requests.adding(sum(tensor.nbytes for tensor in self._moved), "The model"):
                    while self._moved:
                        _move(self._moved[-1], self._device)
                        self._moved.pop()
            except BudgetError:
                raise BudgetError(
                    "Another program has filled the card while the model was idle. Close it, and try again."
                ) from None
            self.is_released = False

    def _on_card(self, ungrouped: bool) -> list[Tensor]:
        groups = self._requests.residency.groups
        skipped = {tensor for group in groups if ungrouped or group.offloaded for tensor in group.tensors}
        values = tree_leaves([vars(module) for module in self._pipeline.modules()])
        # A scheduler and a table of rotations are often objects that are no modules.
        values += tree_leaves([getattr(own, "__dict__", ()) for own in values if not isinstance(own, nn.Module)])
        tables = [value for value in values if type(value) is Tensor]
        wholes = (*self._pipeline.parameters(), *self._pipeline.buffers(), *tables)
        tensors = dict.fromkeys(tensor for whole in wholes for tensor in plain_tensors(whole))
        return [tensor for tensor in tensors if tensor not in skipped and tensor.device == self._device]


def _move(tensor: Tensor, device: torch.device | str) -> None:
    with torch.inference_mode(tensor.is_inference()):  # A table that a request has made must stay of its kind.
        tensor.data = tensor.data.to(device)


class IdleTimer:
    """Calls a method, with the lock held, once some seconds have passed since the latest `restart`."""

    def __init__(self, seconds: float, method: Callable[[], None]) -> None:
        self._seconds = min(seconds, threading.TIMEOUT_MAX)
        self._method = weakref.WeakMethod(method)  # A waiting timer must not keep a closed model on the card.
        self._timer: threading.Timer | None = None

    def restart(self) -> None:
        """The caller holds the lock."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(self._seconds, self._expire)
        self._timer.daemon = True
        self._timer.start()

    def _expire(self) -> None:
        with LOCK:  # A request may have come while this thread waited for the lock.
            if self._timer is threading.current_thread() and _NOT_EXITING.acquire(blocking=False):
                try:
                    self._call()
                finally:
                    _NOT_EXITING.release()

    def _call(self) -> None:
        if (method := self._method()) is not None:
            method()
