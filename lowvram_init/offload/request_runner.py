"""Plan the card for each request, run it, and plan again when it runs out of memory."""

import contextlib
import dataclasses
import functools
import gc
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

import torch

from lowvram_init.errors import BudgetError
from lowvram_init.model.model import Component
from lowvram_init.offload.limits import DeviceBudget
from lowvram_init.offload.loaded_models import LOCK
from lowvram_init.offload.phase_tracker import PhaseTracker
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.retry import CallGuard, Failure, KeepsState, OwnHooks, Scope, until_it_fits
from lowvram_init.offload.savers.memory_saver import MemorySaver, Workspace
from lowvram_init.planning import request_plan
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.corrections import Corrections
from lowvram_init.planning.plan import Plan
from lowvram_init.planning.request import Phase, PhaseBytes, Request
from lowvram_init.planning.request_plan import CardState, Demand, RequestPlan
from lowvram_init.planning.savers import Effect
from lowvram_init.system.log import logger
from lowvram_init.system.out_of_memory import is_out_of_memory
from lowvram_init.system.sizes import mib

T = TypeVar("T")
_OUTSIDE_RETRIES = 3
_REMEMBERED = 256
_NOTHING = PhaseBytes()
_NO_RESTART_MARGIN = 1.25  # on the estimate, where a request cannot start again


@dataclass(frozen=True)
class Job:
    """What an integration knows of a request."""

    request: Request
    keeps_state: KeepsState
    own_hooks: OwnHooks
    added: Sequence[Component] = ()  # These were put into the pipeline after the load.
    is_typical: bool = True  # A warm-up has no real prompt, and compiles, so it corrects no estimate.
    is_alone: bool = True  # One rank cannot repeat a call without the others.
    adapters: PhaseBytes = _NOTHING  # what its own adapters take of the card, beside its activations


@dataclass
class _Run:
    """One request, or one batch of step execution, through all its plans."""

    job: Job
    demand: Demand[MemorySaver]
    plan: RequestPlan[MemorySaver]
    guard: CallGuard
    other_bytes: int  # on the card beside the weights, before it began
    savers: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # those in force
    logged: set[str] = field(default_factory=set)
    retries: int = 0
    retries_outside: int = 0


class RequestRunner:
    """Runs one pipeline's requests.

    `_start` reads the card, gets a `RequestPlan` from the planner, and offloads until that fits. While the request
    runs, a `CallGuard` starts each phase and catches running out of memory. `_recover` then gets the next plan, and the
    failed call is repeated. What a request turned out to need is remembered. `finish` returns to the load's placement.
    """

    def __init__(
        self,
        load: Plan,
        estimator: ActivationEstimator,
        savers: Sequence[MemorySaver],
        residency: Residency,
        phases: PhaseTracker,
        budget: DeviceBudget,
        workspace: Workspace,
    ) -> None:
        self.estimator, self.residency = estimator, residency
        self._load, self._savers = load, savers
        self._phases, self._budget, self._workspace = phases, budget, workspace
        self._corrections = Corrections()
        # By a request and its adapters' bytes, each with the usual limit of its time.
        self._learned: dict[tuple[Request, PhaseBytes], tuple[RequestPlan[MemorySaver], int]] = {}
        self._steps: _Run | None = None
        residency.host_allocations = workspace.spill.held

    def estimate(self, request: Request) -> PhaseBytes:
        """With no savers, and as corrected by the requests so far."""
        return self._corrections.applied(self.estimator.activations(request).phases)

    def serve(self, job: Job, call: Callable[[], T], rewind: Callable[[], bool]) -> T:
        """After `call` has failed, `rewind` undoes what it can, and says whether it is safe to call again."""
        with LOCK:
            moved_before = self._moved()
            try:
                run = self._start(job, self._demand(job.request), 1 if job.is_alone else _NO_RESTART_MARGIN)
                result = self._run(run, call, lambda: rewind() and job.is_alone and run.guard.is_stateless)
                self._review(run)
                return result
            finally:
                self._log_traffic(job.request, self._moved() - moved_before)
                self.finish()

    def serve_step(self, job: Job, call: Callable[[], T]) -> T:
        """One step of a batch, which as a whole is never repeated. The caller calls `finish` after the last."""
        with LOCK:
            if self._steps is None or self._steps.job != job:
                demand = self._demand(job.request)
                # The caches of a batch's requests are joined and split by copying.
                doubled = dataclasses.replace(demand.activations, cache=2 * demand.activations.cache)
                demand = dataclasses.replace(demand, activations=doubled)
                self._steps = self._start(job, demand, _NO_RESTART_MARGIN)
            return self._run(self._steps, call, lambda: False)

    @contextlib.contextmanager
    def adding(self, size: int, name: str) -> Iterator[None]:
        """For work between requests that puts about `size` more bytes on the card, such as loading an adapter."""
        with LOCK:
            limit = self._budget.limits().usual
            try:
                self._budget.fit(PhaseBytes(size, size, size), limit)
                yield
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise BudgetError(
                    f"{name} does not fit the {mib(max(0, limit))} of the card that this pipeline may use. What is "
                    "added after the load stays on the card, so give it to load_pipeline, which can stream it."
                ) from None
            finally:
                self.finish()

    def finish(self) -> None:
        """Return to the load's placement, and give back what the request left in the caches."""
        with LOCK:
            self._steps = None
            self._workspace.spill.prefetcher.close()
            self._budget.restore()

    def _demand(self, request: Request) -> Demand[MemorySaver]:
        return Demand(request, self.estimator.activations(request), self._savers)

    def _start(self, job: Job, demand: Demand[MemorySaver], margin: float) -> _Run:
        self._budget.clear()
        card = self._budget.read()
        learned = self._recall(job, card)
        plan = request_plan.plan_request(demand, card, self._load, self._corrections, learned, margin)
        if learned is None:
            plan = dataclasses.replace(plan, needs=PhaseBytes(*map(operator.add, plan.needs, job.adapters)))
        if self._steps is not None:  # What an earlier step has spilled must still be onloaded.
            names = {saver.name for saver in plan.savers}
            kept = [s for s in self._steps.plan.savers if s.effect is Effect.NONE and s.name not in names]
            plan = dataclasses.replace(plan, savers=(*kept, *plan.savers))
        components = [*self._workspace.components, *job.added]
        guard = CallGuard(components, job.keeps_state, job.own_hooks, self._phases, self._budget.device)
        run = _Run(job, demand, plan, guard, self._budget.other_bytes())
        self._fit(run, in_flight=0)
        return run

    def _run(self, run: _Run, call: Callable[[], T], rewind: Callable[[], bool]) -> T:
        recover = functools.partial(self._recover, run)
        with run.savers, run.guard.installed(recover if run.job.is_alone else None):
            self._apply_savers(run)
            return until_it_fits(call, rewind, recover, Scope.REQUEST)

    def _fit(self, run: _Run, in_flight: int) -> None:
        card = self._budget.fit(run.plan.needs, run.plan.limit, in_flight)
        displaced = self.residency.displaced_bytes
        self._phases.start(request_plan.onload_budgets(run.plan, run.job.request, card, self._load, displaced))

    def _apply_savers(self, run: _Run) -> None:
        run.savers.close()
        workspace = self._workspace._replace(components=[*self._workspace.components, *run.job.added])
        for saver in run.plan.savers:
            run.savers.enter_context(saver.applied(workspace))
            sentence = saver.sentence(run.job.request)
            if not saver.always_on and sentence not in run.logged:
                logger.info("To fit the card: %s", sentence)
                run.logged.add(sentence)

    def _recover(self, run: _Run, failure: Failure) -> None:
        """Put the next plan in force, for the failed call to be repeated. The calls around it are still under way."""
        gc.collect()
        with self.residency.running(failure.running):
            self._budget.clear()
            if failure.scope is Scope.REQUEST:
                run.other_bytes = self._budget.other_bytes()
            in_flight = max(0, self._budget.other_bytes() - run.other_bytes)
            card = self._budget.read(in_flight)
            if failure.scope is None:
                self._refuse(run, card)
            phase = self._phases.usage.phase
            had = card.free(run.plan.limit) - self._phases.usage.weights
            plan = self._next_plan(run, card, failure.outside)
            has_other_savers = plan.savers != run.plan.savers
            if has_other_savers and failure.scope is Scope.MODULE:
                # A saver that began in mid-request would give an image that no later request gives again.
                raise torch.OutOfMemoryError(f"{run.job.request} needs another memory saver.")
            logger.info(
                "%s ran out of memory with %s free to %s. Trying again%s.",
                run.job.request,
                mib(had),
                phase,
                failure.scope.value,
            )
            run.plan = plan
            run.retries += 1
            if failure.outside is None:
                self._remember(run.job, plan, card)
            self._fit(run, in_flight)
            if has_other_savers:
                self._apply_savers(run)

    def _next_plan(self, run: _Run, card: CardState, outside: str | None) -> RequestPlan[MemorySaver]:
        usage = self._phases.usage
        if outside is not None:
            run.retries_outside += 1
            if run.retries_outside > _OUTSIDE_RETRIES:
                raise BudgetError(
                    f"The card keeps running out of memory outside PyTorch's allocator ({outside}). "
                    "Close other programs that use it, or set a larger reserve."
                )
            return request_plan.with_more_outside(run.plan, card, usage.phase)
        plan = request_plan.with_the_same_pixels(run.plan, card, usage.phase, usage.weights)
        if plan is not None:
            return plan
        if not run.retries:  # Emptying the allocator's cache may have been enough.
            return run.plan
        return self._with_more_savers(run, card)

    def _with_more_savers(self, run: _Run, card: CardState) -> RequestPlan[MemorySaver]:
        phase = self._phases.usage.phase
        # Ranks must all make the same calls, so one of them cannot take a saver.
        demand = run.demand if run.job.is_alone else dataclasses.replace(run.demand, savers=run.plan.savers)
        plan = request_plan.with_more_savers(run.plan, demand, card, phase)
        if plan is None:
            self._learned.pop((run.job.request, run.job.adapters), None)
            raise request_plan.too_large(run.demand, card, self._load, phase, run.plan.limit)
        return plan

    def _refuse(self, run: _Run, card: CardState) -> NoReturn:
        """The next request like this one gets all that the phase can have, since each failure costs the user a call."""
        usage = self._phases.usage
        plan = request_plan.with_the_same_pixels(run.plan, card, usage.phase, usage.weights)
        plan = plan or self._with_more_savers(run, card)
        plan = request_plan.with_all_memory(plan, card, usage.phase, max(plan.limit, card.limits.usual))
        self._remember(run.job, plan, card)
        raise BudgetError(
            f"A request for {run.job.request} ran out of memory to {usage.phase}. Repeating the work could have "
            "changed the image, as with a step cache, a callback, a hook, step execution or several ranks. More memory "
            "is now set aside for this size: send the same request again."
        )

    def _remember(self, job: Job, plan: RequestPlan[MemorySaver], card: CardState) -> None:
        if len(self._learned) >= _REMEMBERED:
            self._learned.clear()
        self._learned[job.request, job.adapters] = plan, card.limits.usual

    def _recall(self, job: Job, card: CardState) -> RequestPlan[MemorySaver] | None:
        """What was learned while another program crowded the card must not change pixels once that has gone."""
        plan, limit = self._learned.get((job.request, job.adapters), (None, 0))
        return plan if card.limits.usual <= limit + request_plan.WAVERING else None

    def _review(self, run: _Run) -> None:
        self._budget.clear()
        request, usage = run.job.request, self._phases.usage
        if run.job.is_typical and not run.retries and not any(run.job.adapters):
            estimate = run.demand.estimate(run.plan.savers)
            for phase in set(Phase) - usage.refused:
                if phase in usage.peaks:
                    self._corrections.note(phase, estimate[phase], usage.peaks[phase])
                elif phase in usage.bounds:
                    self._corrections.note_bound(phase, estimate[phase], usage.bounds[phase])
        if not usage.refused:
            return
        # There is no second try: cuDNN remembers the engine that it fell back to, for this shape.
        logger.warning(
            "In %s, a library was refused memory and went on without it. For cuDNN that means a slower "
            "convolution, with other rounding, until a restart. To avoid it, plan for a larger size.",
            request,
        )
        card, plan = self._budget.read(), run.plan
        for phase in usage.refused:
            plan = request_plan.with_fewer_weights(plan, card, phase, 0) or plan
        self._remember(run.job, plan, card)

    def _moved(self) -> Counter[str]:
        """The bytes that have been copied to the card, by component."""
        totals: Counter[str] = Counter()
        for prefetcher in (self.residency.prefetcher, self._workspace.spill.prefetcher):
            for name, size in prefetcher.moved.items():
                totals[name.partition(".")[0]] += size
        return totals

    def _log_traffic(self, request: Request, moved: Counter[str]) -> None:
        if moved:
            parts = "; ".join(f"{name} {mib(size)}" for name, size in moved.items())
            step = mib(self._phases.usage.pass_bytes)
            logger.info("Streamed for %s: %s. Weights moved in each denoising step: %s", request, parts, step)
