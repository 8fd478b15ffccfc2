"""The models that share this process's card."""

import gc
import itertools
import threading
import weakref
from collections.abc import Iterable

import torch

from lowvram_init.offload.residency import Residency
from lowvram_init.system import allocator

# Held by a request, by a streamed block while it runs, and by a load. Models may evict each other, so there is one.
LOCK = threading.RLock()
_numbers = itertools.count()
_living: "weakref.WeakSet[Tenant]" = weakref.WeakSet()


class Tenant:
    """One loaded model or pipeline. It counts for as long as somebody holds it."""

    def __init__(self, device: torch.device, fixed_bytes: int, residency: Residency | None = None) -> None:
        self.device, self.residency, self._fixed_bytes = device, residency, fixed_bytes
        self.number = next(_numbers)
        _living.add(self)

    @property
    def card_bytes(self) -> int:
        return self._fixed_bytes + (self.residency.card_bytes if self.residency else 0)


def others(device: torch.device, beside: Tenant | None = None) -> list[Tenant]:
    return sorted((t for t in _living if t.device == device and t is not beside), key=lambda tenant: tenant.number)


def forget_the_deleted(device: torch.device) -> None:
    """Hooks tie a model into cycles, so its memory outlives it until the collector runs."""
    if others(device):
        gc.collect()


def can_free(tenants: Iterable[Tenant]) -> int:
    return sum(tenant.residency.can_free() for tenant in tenants if tenant.residency)


def evict(tenants: Iterable[Tenant], size: int) -> bool:
    """From the first that has anything to give. Its next request brings the weights back."""
    for tenant in tenants:
        if tenant.residency and (most := tenant.residency.can_free()):
            tenant.residency.evict(min(size, most))
            allocator.release_cache(tenant.device)
            return True
    return False
