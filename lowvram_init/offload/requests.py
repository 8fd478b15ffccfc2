"""Make room for each request, and try again when the card runs short."""

import contextlib
import dataclasses
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from lowvram_init.errors import BudgetError, first_line
from lowvram_init.offload import tenants
from lowvram_init.planning.activations import ActivationEstimator, Request
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.savers import Saver, ladder, sentence
from lowvram_init.system import allocator, host_memory
from lowvram_init.system.log import logger
from lowvram_init.system.shortage import find_shortage, is_shortage
from lowvram_init.system.sizes import MIB, mib

T = TypeVar("T")
_REMEMBERED = 256
_OUTSIDE_RETRIES = 3
_OUTSIDE_STEP = 256 * MIB


class _Ceilings(NamedTuple):
    """Caps on reserved memory for one request, lowest first."""

    roomy: int  # leaves the whole reserve free, whatever other programs have taken since the load
    planned: int
    utmost: int  # spends the reserve


@dataclass(frozen=True)
class _Terms:
    """What one attempt at a request is given."""

    activation_bytes: int
    savers: tuple[Saver, ...]
    ceiling: int


class RequestMemoryManager:
    """Stands around each request of one pipeline."""

    lock = tenants.LOCK  # for whoever may call from several threads

    def __init__(
        self,
        tenant: tenants.Tenant,
        estimator: ActivationEstimator,
        savers: Sequence[Saver],
        cap: allocator.Cap,
        budget: Budget,
        held: int,
    ) -> None:
        """`held` is what the process had on the card before the load."""
        assert tenant.residency is not None
        self.residency, self._tenant, self._estimator, self._savers = tenant.residency, tenant, estimator, savers
        weakref.finalize(self, cap.lift).atexit = False
        self._cap, self._device = cap, cap.device
        self._budget, self._own_limit = budget, held + (budget.card or 0)
        self._learned: dict[Request, _Terms] = {}  # where the estimate fell short
        self._in_progress: tuple[Request, _Terms] | None = None

    def serve(self, request: Request, attempt: Callable[[], T], rewind: Callable[[], None]) -> T:
        """`rewind` undoes what a failed attempt did to the random generators, so that the image stays the same."""
        terms, moved_before = self._first_terms(request), self._moved()
        outside_shortages = 0
        try:
            while True:
                try:
                    return self._try(request, terms, attempt)
                except Exception as error:
                    if not is_shortage(error):
                        raise
                    # Only text leaves this block: the traceback holds the failed attempt's tensors.
                    outside = _outside_the_allocator(error)
                gc.collect()
                allocator.release_cache(self._device)
                free = self._free(terms.ceiling)
                if outside is None:
                    terms = self._with_more_room(request, terms)
                elif (outside_shortages := outside_shortages + 1) <= _OUTSIDE_RETRIES:
                    terms = self._with_more_outside(terms)
                else:
                    raise BudgetError(
                        f"The card keeps running short outside PyTorch's allocator ({outside}). "
                        "Close other programs that use it, or set a larger reserve."
                    )
                logger.info("%s ran out of memory with %s free. Trying again with more room.", request, mib(free))
                rewind()
        finally:
            self.finish()
            if moved := self._moved() - moved_before:
                logger.info("Streamed for %s: %s", request, "; ".join(f"{c} {mib(size)}" for c, size in moved.items()))

    @contextlib.contextmanager
    def prepared(self, request: Request, margin: float) -> Iterator[None]:
        """Make room by estimate alone, for work that cannot be tried twice. The caller calls `finish`."""
        if self._in_progress is None or self._in_progress[0] != request:  # not again for each step
            self._in_progress = (request, self._first_terms(request, margin))
            self._make_room(request, self._in_progress[1])
        with _applied(self._in_progress[1].savers, request):
            yield

    @contextlib.contextmanager
    def with_room(self, size: int) -> Iterator[None]:
        """For work between requests that adds to the card, such as loading an adapter."""
        with self.lock:
            try:
                self._make_room(Request(1, 1), _Terms(size, (), self._ceilings().planned))
                yield
            finally:
                self.finish()

    def finish(self) -> None:
        """Restore the planned placement, and give back what the request left in the caches."""
        self._in_progress = None
        allocator.release_cache(self._device)  # first, or returning weights would split its large segments
        ceilings = self._ceilings()
        self._cap.set(ceilings.utmost)
        try:
            self.residency.return_borrowed()
            need = self.residency.evicted_bytes - self.residency.prefetcher.nbytes
            while (short := need - self._free(self._ceilings().roomy)) > 0 and tenants.evict(self._others, short):
                pass
            if short <= 0:
                self.residency.restore()
        finally:
            self._cap.set(self._limit)
            allocator.release_cache(self._device)
            host_memory.trim()

    @property
    def _limit(self) -> int:
        """Models that were loaded later have budgets of their own."""
        later = (other for other in self._others if other.number > self._tenant.number)
        return self._own_limit + sum(other.card_bytes for other in later)

    @property
    def _others(self) -> list[tenants.Tenant]:
        return tenants.others(self._device, self._tenant)

    def _can_free(self) -> int:
        return tenants.can_free([*self._others, self._tenant])

    def _ceilings(self) -> _Ceilings:
        reach, limit = allocator.reach(self._device), self._limit
        utmost = min(limit + self._budget.spare, reach)
        return _Ceilings(min(limit, reach - self._budget.reserve), min(limit, reach), utmost)

    def _free(self, ceiling: int) -> int:
        return ceiling - allocator.reserved(self._device)

    def _ladder(self, request: Request) -> list[tuple[Saver, ...]]:
        return ladder(self._savers, request, self.residency.host_spare)

    def _first_terms(self, request: Request, margin: float = 1) -> _Terms:
        self._cap.set(self._ceilings().utmost)
        self.residency.return_borrowed()
        allocator.release_cache(self._device)
        ceilings, evictable = self._ceilings(), self._can_free()
        floor = allocator.reserved(self._device) - evictable
        if self._estimator.least_activation_bytes(request, self._ladder(request)[-1]) > ceilings.utmost - floor:
            raise self._too_large(request, ceilings.utmost - floor)
        if known := self._learned.get(request):
            savers, need = known.savers, known.activation_bytes
        else:
            # By allocated memory, as in the plan, so that fragments never decide whether pixels change.
            most = ceilings.planned - allocator.allocated(self._device) + evictable
            savers, need = self._estimator.first_within(most, request, self._ladder(request))
        need = int(need * margin)
        return _Terms(need, savers, next((ceiling for ceiling in ceilings if floor + need <= ceiling), ceilings.utmost))

    def _make_room(self, request: Request, terms: _Terms) -> None:
        self._cap.set(self._ceilings().utmost)  # evicting may need larger buffers
        # Idle models go first. More than once, since a page that a block shares with its neighbour stays reserved.
        while (short := terms.activation_bytes - self._free(terms.ceiling)) > 0:
            if not tenants.evict([*self._others, self._tenant], short):
                break
        self.residency.resume()
        self._cap.set(terms.ceiling)
        for saver in terms.savers:
            if not saver.always_on:
                logger.info("To fit the card: %s", sentence(saver, request))

    def _try(self, request: Request, terms: _Terms, attempt: Callable[[], T]) -> T:
        self._make_room(request, terms)
        free, refusals = self._free(terms.ceiling), allocator.refusals(self._device)
        with _applied(terms.savers, request):
            result = attempt()
        if allocator.refusals(self._device) > refusals:
            # No second try: cuDNN remembers the engine that it fell back to, for this shape.
            logger.warning(
                "In %s, a library was refused memory and went on without it. For cuDNN that means a slower "
                "convolution, with other rounding, until a restart. To avoid it, plan for a larger size.", request,
            )  # fmt: skip
            self._learn(request, dataclasses.replace(terms, activation_bytes=self._after_evicting_more(free)))
        return result

    def _after_evicting_more(self, free: int) -> int:
        return free + min(max(free // 2, self._limit // 16), self._can_free())

    def _with_more_room(self, request: Request, terms: _Terms) -> _Terms:
        """What keeps the pixels and the reserve comes first."""
        ceilings, free = self._ceilings(), self._free(terms.ceiling)
        more_savers = [savers for savers in self._ladder(request) if len(savers) > len(terms.savers)]
        if self._can_free():
            terms = dataclasses.replace(terms, activation_bytes=self._after_evicting_more(free))
        elif terms.ceiling < ceilings.planned:
            terms = _Terms(self._free(ceilings.planned), terms.savers, ceilings.planned)
        elif more_savers:
            terms = dataclasses.replace(terms, savers=more_savers[0])
        elif terms.ceiling < ceilings.utmost:
            terms = _Terms(self._free(ceilings.utmost), terms.savers, ceilings.utmost)
        else:
            self._learned.pop(request, None)
            raise self._too_large(request, free)
        self._learn(request, terms)
        return terms

    def _with_more_outside(self, terms: _Terms) -> _Terms:
        """A kernel's code or a library's handle found no memory, so the allocator must leave more, and not take it."""
        free = self._free(terms.ceiling)
        need = min(terms.activation_bytes, free)
        unneeded = free - need + self._can_free()
        return _Terms(need, terms.savers, terms.ceiling - min(_OUTSIDE_STEP, unneeded))

    def _learn(self, request: Request, terms: _Terms) -> None:
        if len(self._learned) >= _REMEMBERED:
            self._learned.clear()
        self._learned[request] = terms

    def _moved(self) -> Counter[str]:
        """The bytes that have been streamed to the card, by component."""
        totals: Counter[str] = Counter()
        for name, size in self.residency.prefetcher.moved.items():
            totals[name.partition(".")[0]] += size
        return totals

    def _too_large(self, request: Request, most: int) -> BudgetError:
        estimate = self._estimator.activation_bytes(request, self._ladder(request)[-1])
        limit, utmost = self._limit + self._budget.spare, self._ceilings().utmost
        cure = "Ask for a smaller size, fewer images or fewer reference images."
        if limit - utmost >= MIB and estimate <= most + limit - utmost:
            cure = f"Another program has taken {mib(limit - utmost)} of the card since the load. Close it."
        elif estimate <= most:
            cure = f"That size should fit, so a long prompt is the likely cause: shorten it. Otherwise: {cure}"
        return BudgetError(
            f"A request for {request} does not fit: it needs more than the {mib(most)} that are left of the card's "
            f"{mib(limit)} with every weight moved off that can be (an estimated {mib(max(estimate, most))} or more). "
            f"{cure}"
        )


@contextlib.contextmanager
def _applied(savers: Sequence[Saver], request: Request) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for saver in savers:
            stack.enter_context(saver.applied(request))
        yield


def _outside_the_allocator(error: BaseException) -> str | None:
    """The shortage in words, unless it is the allocator's own."""
    cause = find_shortage(error)
    return None if cause is None or isinstance(cause, torch.OutOfMemoryError) else first_line(cause)


def rewinder(generators: object) -> Callable[[], None]:
    """A function that puts one generator, or a list of them, back to where it is now."""
    found = generators if isinstance(generators, list | tuple) else [generators]
    states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)

    return rewind
