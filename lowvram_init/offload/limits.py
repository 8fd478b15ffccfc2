"""One pipeline's share of the card, as it is at this moment."""

import weakref

from lowvram_init.offload import loaded_models
from lowvram_init.offload.loaded_models import LoadedModel
from lowvram_init.offload.phase_tracker import PhaseTracker
from lowvram_init.offload.residency import Residency
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.request import PhaseBytes
from lowvram_init.planning.request_plan import CardState, Limits, weights_to_offload
from lowvram_init.system import allocator, host_memory


class DeviceBudget:
    """Reads the card for the planner, and offloads weights until a request's plan fits.

    The limits are worked out anew from the card's free memory each time, so they fall when another program comes and
    rise when it leaves. They never pass the user's own limit. One of them is always the allocator's cap.
    """

    def __init__(
        self,
        model: LoadedModel,
        residency: Residency,
        phases: PhaseTracker,
        cap: allocator.Cap,
        budget: Budget,
        held: int,
        users_limit: int,
    ) -> None:
        """`held` is what the process had on the card before the load."""
        self.device = cap.device
        self._model, self._residency, self._phases, self._cap = model, residency, phases, cap
        self._budget, self._users_limit = budget, users_limit
        self._at_load = held + (budget.card or 0)
        weakref.finalize(self, cap.lift).atexit = False

    def _others(self) -> list[LoadedModel]:
        return loaded_models.others(self.device, self._model)

    def limits(self) -> Limits:
        # Models that were loaded later have budgets of their own.
        later = sum(other.card_bytes for other in self._others() if other.number > self._model.number)
        at_load, most = self._at_load + later, self._users_limit + later
        reach = allocator.reach(self.device)
        beside_reserve = min(most, reach - self._budget.reserve)
        granted = max(at_load, beside_reserve)
        with_reserve = max(granted, min(most, granted + self._budget.spare))
        return Limits(
            keeping_reserve=min(granted, reach - self._budget.reserve),
            usual=min(granted, reach),
            utmost=min(with_reserve, reach),
            unshared=with_reserve,
            growth=granted - at_load,
        )

    def other_bytes(self) -> int:
        """The allocated memory that is no loaded model's weights."""
        return allocator.allocated(self.device) - sum(model.card_bytes for model in loaded_models.others(self.device))

    def read(self, in_flight: int = 0) -> CardState:
        """Call `clear` first. The request's own tensors, of `in_flight` bytes, are counted as free."""
        return CardState(
            limits=self.limits(),
            used=allocator.reserved(self.device) - in_flight,
            gaps=allocator.gaps(self.device),
            idle_models=loaded_models.offloadable_bytes(self._others()),
            weights=self._phases.weights_by_offload(),
        )

    def clear(self) -> None:
        """Leave on the card only what stays between phases."""
        self._cap.set(self.limits().utmost)
        self._phases.end()
        allocator.release_cache(self.device)

    def fit(self, needs: PhaseBytes, limit: int, in_flight: int = 0) -> CardState:
        """Offload until each phase has what it `needs` under `limit`, and cap the allocator there."""
        self.clear()
        # It takes more than one round, since a page that a block shares with its neighbour stays reserved.
        while True:
            card = self.read(in_flight)
            missing, own = weights_to_offload(card, needs, limit)
            if not missing or not (loaded_models.offload(self._others(), missing) or self._residency.offload(own)):
                break
            allocator.release_cache(self.device)
        self._cap.set(limit)
        return card

    def restore(self) -> None:
        """Return to the load's placement, and give the caches back."""
        try:
            self.clear()  # Otherwise the returning weights would split the cache's large segments.
            while loaded_models.offload(self._others(), self._missing_to_restore()):
                pass
            if self._missing_to_restore() <= 0:
                self._cap.set(self.limits().keeping_reserve)
                self._residency.onload()
        finally:
            limits = self.limits()
            self._cap.set(max(limits.usual, limits.unshared - self._budget.spare))
            allocator.release_cache(self.device)
            allocator.release_pinned_cache(self.device)  # The readers' ring and the spilled cache were there.
            host_memory.trim()

    def _missing_to_restore(self) -> int:
        """This goes by allocated memory, since the weights can go back into the gaps that they left."""
        return self._residency.displaced_bytes + allocator.allocated(self.device) - self.limits().keeping_reserve
