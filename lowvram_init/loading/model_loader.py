"""The path that every diffusion load takes: plan, then check, read, place and report."""

from __future__ import annotations

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lowvram_init.checkpoint.files import WeightFile, close_idle_files
from lowvram_init.errors import BudgetError
from lowvram_init.loading import cache
from lowvram_init.loading.chunks import CARD_SCRATCH, ChunkLoader
from lowvram_init.loading.fill import WeightPlacement, fill
from lowvram_init.loading.kernels import choose_kernels, install_kernels
from lowvram_init.loading.layout import file_ranges, final_tensors
from lowvram_init.loading.placements import Placements, place_weights
from lowvram_init.loading.planner import LoadPlan, place, plan_load
from lowvram_init.loading.recompiles import count_kinds_of_block
from lowvram_init.loading.report import Report, report_components, worst_losses
from lowvram_init.loading.request_watch import Watch
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.model.lazy_head import install_heads
from lowvram_init.model.model import Model, Weight
from lowvram_init.offload import loaded_models
from lowvram_init.offload.limits import DeviceBudget
from lowvram_init.offload.loaded_models import LoadedModel
from lowvram_init.offload.phase_tracker import PhaseTracker
from lowvram_init.offload.pinning import Pinning
from lowvram_init.offload.request_runner import RequestRunner
from lowvram_init.offload.state import HeldTensor
from lowvram_init.offload.wiring import make_groups, make_residency, make_workspace
from lowvram_init.planning import explain
from lowvram_init.planning.options import Options
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.system import allocator, host_memory
from lowvram_init.system.device import CPU
from lowvram_init.system.folders import user_cache
from lowvram_init.system.log import ByteProgress, logger
from lowvram_init.system.out_of_memory import is_out_of_memory
from lowvram_init.system.phases import phase
from lowvram_init.system.sizes import MIB, mib


@dataclass(frozen=True)
class LoadResult:
    """What a finished load leaves for its integration."""

    device: torch.device
    plan: Plan
    report: Report
    requests: RequestRunner | None  # None where there is no card, or no pipeline
    cap: allocator.Cap
    loaded_model: LoadedModel
    watch: Watch
    options: Options


class Loader:
    """Loads one built model. What `plan` gives is what `execute` does."""

    def __init__(self, model: Model, options: Options, runtime: RuntimeConfig, started: float | None = None) -> None:
        self.options, self.runtime = options, runtime
        self._model, self._device = model, runtime.device
        self._started = started or time.perf_counter()

    def plan(self) -> LoadPlan:
        with phase("plan"):
            return plan_load(self._model, self.options, self.runtime)

    def execute(self, planned: LoadPlan) -> LoadResult:
        _refuse_unless_it_fits(planned)
        cap = allocator.Cap(self._device)
        with loaded_models.LOCK, self._undone_on_failure(planned, cap), torch.inference_mode(False), torch.no_grad():
            return self._load(planned, cap)

    def _load(self, planned: LoadPlan, cap: allocator.Cap) -> LoadResult:
        """In a frame of its own, which a failure can clear: it holds the pinned memory."""
        held = self._prepare_card(planned, cap)
        planned = self._gather_files(planned)
        model = planned.model
        with phase("check"):
            streams = bool(planned.plan.offload_order)
            kernels = choose_kernels(model, self.options.kernel, self._device, streams, planned.decode_scratch)
        with phase("pin"):
            placements, pinning = place_weights(planned, self._device)
        if self.options.keep_alive is not None:  # Weights will be read again, and a mere `touch` must not stop that.
            for file in _files_of(model):
                file.keep_checksums()
        errors, host_peak = self._read_weights(planned, placements)
        allocator.release_workspaces(self._device)
        components = report_components(model, placements, kernels)
        install_kernels(model, kernels)
        install_heads(model, self._device)
        count_kinds_of_block(model)
        with phase("place"):
            loaded_model, requests = self._start_offloading(planned, placements, pinning, cap, held)
        watch = self._watch(model, placements, streams=requests is not None)
        peaks = allocator.peak(self._device), max(host_peak, host_memory.resident()[0])
        report = Report(
            components, *peaks, time.perf_counter() - self._started, worst_losses(model, errors), model.notes
        )
        logger.info("%s", report)
        return LoadResult(self._device, planned.plan, report, requests, cap, loaded_model, watch, self.options)

    def _prepare_card(self, planned: LoadPlan, cap: allocator.Cap) -> int:
        """Offload idle models as far as this one needs. Gives what the process holds besides, and cannot offload."""
        budget, others = planned.budget, loaded_models.others(self._device)
        held = allocator.allocated(self._device) - loaded_models.offloadable_bytes(others)
        if budget.card is None:
            return held
        if planned.model.is_pipeline and self.runtime.expandable_segments:  # `load()` leaves the allocator as it is
            allocator.use_expandable_segments(self._device)
        if planned.model.is_pipeline or others:  # the second lifts another pipeline's cap, which is not meant for us
            cap.set(held + budget.card + budget.spare)
        most = held + budget.card - planned.plan.device_bytes - CARD_SCRATCH
        while (excess := allocator.reserved(self._device) - most) > 0 and loaded_models.offload(others, excess):
            pass
        return held

    def _gather_files(self, planned: LoadPlan) -> LoadPlan:
        if planned.through_cache and self.options.cache_dir is not None:
            with phase("cache"):
                cached = cache.use(planned.model, self.options.cache_dir, self._device)
            planned = place(cached, self.options, self.runtime, planned.budget, through_cache=False)
            _refuse_unless_it_fits(planned)
        level = logging.INFO if planned.model.is_pipeline else logging.DEBUG
        logger.log(level, "Plan:\n%s", explain.as_text(planned.plan))
        if remote := [file for file in _files_of(planned.model) if file.is_remote]:
            logger.info("Downloading %s, in %d files.", mib(sum(file.size for file in remote)), len(remote))
        for file in remote:
            file.fetch()
        return planned

    def _read_weights(self, planned: LoadPlan, placements: Placements) -> tuple[dict[Weight, float], int]:
        """Gives what quantizing lost in each weight, and the host's peak."""
        budget = planned.plan.budget
        spare = (budget.card or 0) - budget.gaps - planned.plan.bytes_in(Place.CARD)
        errors, host_peak = {}, 0
        with ByteProgress(sum(placement.bytes_to_read for placement in placements.values())) as progress:
            chunks = ChunkLoader(self._device, _scratch_within(spare), progress.update)
            for component in planned.model.components:
                with phase(f"load.{component.name}"):
                    errors.update(fill([placements[weight] for weight in component.weights], chunks, self._device))
                    host_peak = max(host_peak, host_memory.resident()[0])
        return errors, host_peak

    def _start_offloading(
        self, planned: LoadPlan, placements: Placements, pinning: Pinning, cap: allocator.Cap, held: int
    ) -> tuple[LoadedModel, RequestRunner | None]:
        allocator.release_cache(self._device)
        allocator.release_pinned_cache(self._device)
        plan, movable = planned.plan, set(planned.plan.offload_order)
        fixed_bytes = plan.bytes_in(Place.CARD, (size for size in plan.places if size not in movable))
        if planned.estimator is None or plan.budget.card is None:
            cap.lift()
            return LoadedModel(self._device, fixed_bytes), None
        will_idle = self.options.keep_alive is not None
        tensors = {weight: _held_tensors(placement, will_idle) for weight, placement in placements.items()}
        groups = make_groups(plan, planned.sizes, self._device, tensors, pinning)
        residency = make_residency(plan, groups, self._device)
        loaded_model = LoadedModel(self._device, fixed_bytes, residency)
        phases = PhaseTracker(residency, plan, groups, self._device)
        budget = DeviceBudget(loaded_model, residency, phases, cap, plan.budget, held, self._users_limit())
        # Not the system's temporary folder, which is often held in memory.
        folder = self.options.cache_dir or user_cache()
        workspace = make_workspace(plan, planned.model.components, residency, self._device, folder)
        requests = RequestRunner(plan, planned.estimator, planned.savers, residency, phases, budget, workspace)
        requests.finish()
        return loaded_model, requests

    def _users_limit(self) -> int:
        """The most of the card that the options allow this process, however much comes free."""
        total = allocator.total(self._device)
        share = self.options.gpu_memory_utilization or 1
        return min(int(total * share), self.options.vram or total)

    def _watch(self, model: Model, placements: Placements, streams: bool) -> Watch:
        files = _files_of(model)
        for file in files:
            file.check_unchanged()
        mapped = [] if streams else [found for own in placements.values() for found in own.ranges if found]
        watch = Watch(model, [file for file in files if file.is_held], mapped, self.options.watch)
        if not model.is_pipeline:  # it has no requests, and its weights may be used at once
            watch.check_files()
        return watch

    @contextlib.contextmanager
    def _undone_on_failure(self, planned: LoadPlan, cap: allocator.Cap) -> Iterator[None]:
        """Free the memory at once: whoever catches the error holds this model through its traceback."""
        model = planned.model
        try:
            yield
        except BaseException as error:
            for tensor in (tensor for weight in model.weights() if weight.slices for tensor in final_tensors(weight)):
                if not tensor.is_meta:  # only what can be read again: the user may have passed modules in
                    tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
            traceback.clear_frames(error.__traceback__)
            allocator.release_workspaces(self._device)
            allocator.release_cache(self._device)
            allocator.release_pinned_cache(self._device)
            cap.lift()
            if is_out_of_memory(error):
                other_program = "Another program may have taken some: free the card, or set a smaller vram."
                raise BudgetError(
                    f"The card ran out of memory while {model.repository.name} was loading, although the plan "
                    f"fitted. {explain.gaps_and_cure(planned.budget) if planned.budget.gaps else other_program}"
                ) from error
            raise
        finally:
            close_idle_files()


def _scratch_within(spare: int) -> int:
    """Tensors of over 1 MiB each open a segment of 20 MiB, so with little to spare the chunks stay under that."""
    return max(MIB, min(spare // 2, 4 * MIB), min(CARD_SCRATCH, (spare - 64 * MIB) // 2))


def _refuse_unless_it_fits(planned: LoadPlan) -> None:
    if not planned.plan.fits:
        raise BudgetError(f"{planned.model.repository.name}:\n{explain.as_text(planned.plan)}")


def _files_of(model: Model) -> list[WeightFile]:
    sources = [source for weight in model.weights() for source in weight.sources]
    sources += [component.deferred_head for component in model.components if component.deferred_head]
    return sorted({file for source in sources for file in source.files()}, key=lambda file: file.path)


def _held_tensors(placement: WeightPlacement, will_idle: bool) -> list[HeldTensor]:
    """Leaving the card drops the bytes of a file that is best mapped, and under `keep_alive` those of any file.

    Others are mapped only where the plan says so.
    """
    tensors = final_tensors(placement.weight)
    ranges = file_ranges(placement.weight) + [None] * len(tensors)  # torchao's have more tensors, and no ranges
    is_dropped = placement.mapped or (will_idle and placement.device != CPU)
    return [
        HeldTensor(tensor, found if found and (is_dropped or found.file.best_mapped) else None)
        for tensor, found in zip(tensors, ranges, strict=False)
    ]
