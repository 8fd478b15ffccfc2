"""One pipeline's share of the card: its ceilings, and making room under them."""

import weakref
from typing import NamedTuple

from lowvram_init.offload import tenants
from lowvram_init.offload.turns import Turns
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.request import Phase, PhaseBytes
from lowvram_init.system import allocator, host_memory


class Ceilings(NamedTuple):
    """Caps on reserved memory for one request, lowest first."""

    roomy: int  # leaves the whole reserve free, whatever other programs have taken since the load
    planned: int
    utmost: int  # spends the reserve


class Room:
    """Evicts this pipeline's weights, and idle models', until a request's phases fit."""

    def __init__(self, tenant: tenants.Tenant, turns: Turns, cap: allocator.Cap, budget: Budget, held: int) -> None:
        """`held` is what the process had on the card before the load."""
        assert tenant.residency is not None
        self._residency, self._tenant, self._turns = tenant.residency, tenant, turns
        weakref.finalize(self, cap.lift).atexit = False
        self._cap, self.device = cap, cap.device
        self.budget, self._own_limit = budget, held + (budget.card or 0)

    @property
    def limit(self) -> int:
        """Models that were loaded later have budgets of their own."""
        later = (other for other in self._others if other.number > self._tenant.number)
        return self._own_limit + sum(other.card_bytes for other in later)

    @property
    def _others(self) -> list[tenants.Tenant]:
        return tenants.others(self.device, self._tenant)

    def ceilings(self) -> Ceilings:
        reach, limit = allocator.reach(self.device), self.limit
        utmost = min(limit + self.budget.spare, reach)
        return Ceilings(min(limit, reach - self.budget.reserve), min(limit, reach), utmost)

    def free(self, ceiling: int) -> int:
        return ceiling - allocator.reserved(self.device)

    def clear(self) -> None:
        """Leave on the card only what stays between turns."""
        self._cap.set(self.ceilings().utmost)
        self._turns.end()
        allocator.release_cache(self.device)

    def most(self, ceiling: int) -> PhaseBytes:
        """The activations that each phase could have, with every weight moved off that can be."""
        free, options = self.free(ceiling) + tenants.can_free(self._others), self._turns.weights_by_eviction()
        return PhaseBytes(*(free - min(weights[phase] for _, weights in options) for phase in Phase))

    def make(self, needs: PhaseBytes, ceiling: int) -> int:
        """Gives what is then free."""
        self.clear()
        # Idle models go first. More than once, since a page that a block shares with its neighbour stays reserved.
        while self._evict_for(needs, self.free(ceiling)):
            allocator.release_cache(self.device)
        self._cap.set(ceiling)
        return self.free(ceiling)

    def _evict_for(self, needs: PhaseBytes, free: int) -> bool:
        def shortages(weights: PhaseBytes) -> list[int]:
            return [max(0, needs[phase] + weights[phase] - free) for phase in Phase]

        options = self._turns.weights_by_eviction()
        if not (short := max(shortages(options[0][1]))):
            return False
        if tenants.evict(self._others, short):
            return True
        size, _ = min(options, key=lambda option: sum(shortages(option[1])))
        return self._residency.evict(size)

    def restore(self) -> None:
        """The planned placement, with the caches given back."""
        try:
            self.clear()  # first, or returning weights would split the cache's large segments
            while (short := self._short_of_restoring()) > 0 and tenants.evict(self._others, short):
                pass
            if short <= 0:
                self._cap.set(self.ceilings().roomy)
                self._residency.restore()
        finally:
            self._cap.set(self.limit)
            allocator.release_cache(self.device)
            allocator.release_pinned_cache(self.device)  # The readers' ring and the spilled cache were there.
            host_memory.trim()

    def _short_of_restoring(self) -> int:
        """By allocated memory: the weights can go back into the gaps that they left."""
        return self._residency.evicted_bytes + allocator.allocated(self.device) - self.ceilings().roomy
