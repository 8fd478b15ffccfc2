"""Make room for each request, and try again when the card runs short."""

import contextlib
import functools
import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from lowvram_init.errors import BudgetError, first_line
from lowvram_init.model.model import Component
from lowvram_init.offload import tenants
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.room import Room
from lowvram_init.offload.savers.base import Workspace
from lowvram_init.offload.terms import Terms, TermsPolicy
from lowvram_init.offload.turns import Turns
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.plan import Plan
from lowvram_init.planning.request import PhaseBytes, Request
from lowvram_init.planning.savers import Effect
from lowvram_init.system.log import logger
from lowvram_init.system.patching import shadowed
from lowvram_init.system.shortage import find_shortage, is_shortage
from lowvram_init.system.sizes import mib

T = TypeVar("T")
_OUTSIDE_RETRIES = 3


@dataclass
class _Job:
    """One request, through all its attempts."""

    request: Request
    terms: Terms
    savers: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # those in force
    logged: set[str] = field(default_factory=set)
    retries: int = 0
    outside_shortages: int = 0


class RequestMemoryManager:
    """Stands around each request of one pipeline."""

    def __init__(
        self, plan: Plan, residency: Residency, turns: Turns, room: Room, policy: TermsPolicy, workspace: Workspace
    ) -> None:
        self.residency, self._plan, self._turns, self._room = residency, plan, turns, room
        self._policy, self._workspace = policy, workspace
        self._in_progress: _Job | None = None
        residency.host_guests = workspace.spill.held

    def estimate(self, request: Request) -> PhaseBytes:
        """With no savers, and as corrected by the requests so far."""
        return self._policy.estimate(request)

    def serve(
        self, request: Request, attempt: Callable[[], T], rewind: Callable[[], None], is_typical: bool = True
    ) -> T:
        """`rewind` undoes what a failed attempt did to the random generators, so that the image stays the same.

        Only a typical request corrects the estimates. A warm-up has no real prompt, and compiles.
        """
        moved_before = self._moved()
        try:
            job = _Job(request, self._policy.first(request))
            is_new = is_typical and not self._policy.has_measured(request, job.terms)
            measuring = self._turns.measuring() if is_new else contextlib.nullcontext()
            with measuring, job.savers, self._turns.following(), self._retrying_the_vae(job):
                self._begin(job)
                result = self._until_it_fits(job, attempt, rewind, "Trying again")
            self._review(job)
            return result
        finally:
            self._log_traffic(request, self._moved() - moved_before)
            self.finish()

    @contextlib.contextmanager
    def prepared(
        self, request: Request, margin: float, copies_cache: bool = False, alone: bool = False
    ) -> Iterator[None]:
        """Make room by estimate, for work that cannot be tried twice. The caller calls `finish`.

        A rank that runs `alone` can still call the VAE again.
        """
        earlier = job = self._in_progress
        if job is None or job.request != request:  # not again for each step
            terms = self._policy.first(request, margin, copies_cache)
            # What an earlier step has spilled must still be fetched.
            names = {saver.name for saver in terms.savers}
            kept = (
                [s for s in earlier.terms.savers if s.effect is Effect.NONE and s.name not in names] if earlier else []
            )
            self._in_progress = job = _Job(request, Terms(terms.needs, (*kept, *terms.savers), terms.ceiling))
            self._make_room(job)
        with job.savers, self._turns.following(), self._retrying_the_vae(job) if alone else contextlib.nullcontext():
            self._apply_savers(job)
            yield

    @contextlib.contextmanager
    def with_room(self, size: int) -> Iterator[None]:
        """For work between requests that adds to the card, such as loading an adapter."""
        with tenants.LOCK:
            try:
                self._room.make(PhaseBytes(size, size, size), self._room.ceilings().planned)
                yield
            finally:
                self.finish()

    def finish(self) -> None:
        """Restore the planned placement, and give back what the request left in the caches."""
        self._in_progress = None
        self._workspace.spill.prefetcher.close()
        self._room.restore()

    def _begin(self, job: _Job) -> None:
        self._make_room(job)
        self._apply_savers(job)

    def _make_room(self, job: _Job) -> None:
        terms, plan = job.terms, self._plan
        room = self._room.make(terms.needs, terms.ceiling) - terms.needs.denoise
        if job.request == plan.request:
            room = min(room, plan.weights.denoise - plan.resident_bytes + self.residency.evicted_bytes)
        self._turns.start(0 if plan.mode is Mode.LAYERWISE_OFFLOAD else room)

    def _apply_savers(self, job: _Job) -> None:
        job.savers.close()
        for saver in job.terms.savers:
            job.savers.enter_context(saver.applied(self._workspace))
            if not saver.always_on and (sentence := saver.sentence(job.request)) not in job.logged:
                logger.info("To fit the card: %s", sentence)
                job.logged.add(sentence)

    def _until_it_fits(self, job: _Job, attempt: Callable[[], T], rewind: Callable[[], None], again: str) -> T:
        while True:
            try:
                return attempt()
            except Exception as error:
                if not is_shortage(error):
                    raise
                # Only text leaves this block: the traceback holds the failed attempt's tensors.
                outside = _outside_the_allocator(error)
            rewind()
            gc.collect()
            self._room.clear()
            usage, job.retries = self._turns.usage, job.retries + 1
            had = self._room.free(job.terms.ceiling) - usage.weights
            job.terms = self._after_shortage(job, outside)
            logger.info(
                "%s ran out of memory with %s free to %s. %s with more room.", job.request, mib(had), usage.phase, again
            )
            self._begin(job)

    def _after_shortage(self, job: _Job, outside: str | None) -> Terms:
        if outside is None:
            return self._policy.with_more_room(job.request, job.terms, self._turns.usage)
        job.outside_shortages += 1
        if job.outside_shortages > _OUTSIDE_RETRIES:
            raise BudgetError(
                f"The card keeps running short outside PyTorch's allocator ({outside}). "
                "Close other programs that use it, or set a larger reserve."
            )
        return self._policy.with_more_outside(job.terms, self._turns.usage.phase)

    @contextlib.contextmanager
    def _retrying_the_vae(self, job: _Job) -> Iterator[None]:
        """Its input is still there after a shortage, so the steps need not run again."""
        with contextlib.ExitStack() as undo:
            for component in self._workspace.components:
                for name in component.traits.repeatable:
                    method = self._repeatable(job, component, getattr(component.module, name))
                    undo.enter_context(shadowed(component.module, name, method))
            yield

    def _repeatable(self, job: _Job, vae: Component, method: Callable[..., Any]) -> Callable[..., Any]:
        thread = threading.get_ident()

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:  # another's call is not this request's
                return method(*args, **kwargs)
            rewind_generator = rewinder(kwargs.get("generator"))

            def attempt() -> Any:
                self._turns.enter(vae.name)
                return method(*args, **kwargs)

            def rewind() -> None:
                rewind_generator()
                if vae.traits.reset:
                    getattr(vae.module, vae.traits.reset)()

            return self._until_it_fits(job, attempt, rewind, "Trying again from the VAE's input")

        return call

    def _review(self, job: _Job) -> None:
        usage, terms = self._turns.usage, job.terms
        if not job.retries:
            self._policy.note(job.request, terms, usage)
        if usage.refused:
            # No second try: cuDNN remembers the engine that it fell back to, for this shape.
            logger.warning(
                "In %s, a library was refused memory and went on without it. For cuDNN that means a slower "
                "convolution, with other rounding, until a restart. To avoid it, plan for a larger size.", job.request,
            )  # fmt: skip
            self._room.clear()
        for phase in usage.refused:
            terms = self._policy.note_refusal(job.request, terms, phase)

    def _moved(self) -> Counter[str]:
        """The bytes that have been brought to the card, by component."""
        totals: Counter[str] = Counter()
        for prefetcher in (self.residency.prefetcher, self._workspace.spill.prefetcher):
            for name, size in prefetcher.moved.items():
                totals[name.partition(".")[0]] += size
        return totals

    def _log_traffic(self, request: Request, moved: Counter[str]) -> None:
        if moved:
            parts = "; ".join(f"{name} {mib(size)}" for name, size in moved.items())
            step = mib(self._turns.usage.pass_bytes)
            logger.info("Streamed for %s: %s. Weights moved in each denoising step: %s", request, parts, step)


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
