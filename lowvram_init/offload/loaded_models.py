"""The models that share this process's card."""

import gc
import itertools
import threading
import weakref
from collections.abc import Iterable

import torch

from lowvram_init.offload.residency import Residency
from lowvram_init.system import allocator

# A request, a streamed block's call and a load each hold it. Models may offload each other, so there is only one.
LOCK = threading.RLock()
_numbers = itertools.count()
_living: "weakref.WeakSet[LoadedModel]" = weakref.WeakSet()


class LoadedModel:
    """One loaded model or pipeline. It counts for as long as somebody holds it."""

    def __init__(self, device: torch.device, fixed_bytes: int, residency: Residency | None = None) -> None:
        self.device, self.residency, self._fixed_bytes = device, residency, fixed_bytes
        self.number = next(_numbers)
        _living.add(self)

    @property
    def card_bytes(self) -> int:
        return self._fixed_bytes + (self.residency.card_bytes if self.residency else 0)


def others(device: torch.device, beside: LoadedModel | None = None) -> list[LoadedModel]:
    found = [model for model in _living if model.device == device and model is not beside]
    return sorted(found, key=lambda model: model.number)


def forget_the_deleted(device: torch.device) -> None:
    """Hooks tie a model into cycles, so its memory outlives it until the collector runs."""
    if others(device):
        gc.collect()


def offloadable_bytes(models: Iterable[LoadedModel]) -> int:
    return sum(model.residency.offloadable_bytes() for model in models if model.residency)


def offload(models: Iterable[LoadedModel], size: int) -> bool:
    """From the first that has anything to give. Its next request onloads the weights again."""
    for model in models:
        if model.residency and model.residency.offload(size):
            allocator.release_cache(model.device)
            return True
    return False
