"""The one path that every load takes: select, plan, check, stream, place, report."""

from __future__ import annotations

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lowvram_init.checkpoint.reader import Reader
from lowvram_init.errors import BudgetError, OptionError, UnsupportedError
from lowvram_init.loading import cache
from lowvram_init.loading.chunks import CARD_SCRATCH, ChunkLoader
from lowvram_init.loading.fill import Filler, WeightPlacement, bytes_to_read, final_bytes, final_tensors, stored_whole
from lowvram_init.loading.report import ERROR_LIMIT, ComponentReport, Report
from lowvram_init.model.groups import WeightGroup, split
from lowvram_init.model.lazy_head import defer_heads, lazy_heads
from lowvram_init.model.model import Model, Role, Weight
from lowvram_init.offload import placement
from lowvram_init.offload.check import check_streaming
from lowvram_init.offload.requests import RequestMemoryManager
from lowvram_init.planning import explain
from lowvram_init.planning.activation_sizes import make_estimator
from lowvram_init.planning.budget import find_budget
from lowvram_init.planning.options import Options, Scheme
from lowvram_init.planning.plan import GroupSize, Mode, Place, Plan, make_plan
from lowvram_init.planning.selection import is_export, linear_weights, select
from lowvram_init.quant.check import LayerShape, choose_kernels
from lowvram_init.quant.formats import INT8, Format
from lowvram_init.quant.kernels import REFERENCE, Kernel, candidates
from lowvram_init.quant.torchao_engine import TorchaoScheme, plain_tensors
from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices
from lowvram_init.system.log import ByteProgress, logger
from lowvram_init.system.phases import phase
from lowvram_init.system.shortage import is_shortage
from lowvram_init.system.sizes import MIB


@dataclass(frozen=True)
class RuntimeConfig:
    """What the integration decides about a load."""

    device: torch.device
    mode: Mode = Mode.FIT
    ranks: int = 1  # processes that share this host's memory
    always_tiled: bool = False
    first_blocks_stay: bool = False  # for a cache that reaches into a block from outside it
    expandable_segments: bool = True  # False for a feature that they break
    plan_only: bool = False  # only a plan is wanted, perhaps for another machine


@dataclass
class LoadResult:
    plan: Plan
    report: Report
    requests: RequestMemoryManager | None  # None where there is no card, or no pipeline
    cap: allocator.Cap


class Loader:
    """Making one reads no weight. `plan` is then what `run` will do."""

    def __init__(self, model: Model, options: Options, runtime: RuntimeConfig, started: float | None = None) -> None:
        self.model, self.options, self.runtime = model, options, runtime
        self._started = started or time.perf_counter()
        with phase("plan"):
            defer_heads(model)
            select(model, options)
            self._caches = options.cache_dir is not None and cache.can_hold(model)
            self._refuse_conflicts()
            self._estimator = make_estimator(model) if model.is_pipeline else None
            self._groups = [group for c in model.components for group in split(c, runtime.first_blocks_stay)]
            self._budget = find_budget(options, runtime.device, ranks=runtime.ranks, plan_only=runtime.plan_only)
            self._make_plan(as_if_exported=self._caches)

    def _refuse_conflicts(self) -> None:
        schemes = {weight.scheme for weight in self.model.weights()}
        if self.options.kernel is not None and not any(isinstance(scheme, Format) for scheme in schemes):
            raise OptionError("The kernel option is for fp8 and int8 layers, and there are none. Add a quantization.")
        candidates(INT8, self.options.kernel, None)  # refuses an unknown name
        if self.runtime.mode.is_upstream_offload and any(isinstance(scheme, TorchaoScheme) for scheme in schemes):
            raise UnsupportedError(f"{self.runtime.mode.value} cannot move torchao's tensors. Leave the flag out.")

    def _make_plan(self, as_if_exported: bool) -> None:
        exported = as_if_exported or is_export(self.model)
        self._items = {group: self._item(group, exported, as_if_exported) for group in self._groups}
        items, runtime = list(self._items.values()), self.runtime
        self.plan = make_plan(
            items, self._budget, runtime.mode, self._estimator, self.options.size, runtime.always_tiled
        )

    def _item(self, group: WeightGroup, exported: bool, as_if_exported: bool) -> GroupSize:
        sizes = {weight: final_bytes(weight, self.runtime.device) for weight in group.weights}
        mappable = sum(size for w, size in sizes.items() if stored_whole(w) or (as_if_exported and w.scheme))
        main = max(sizes, key=lambda weight: (weight.scheme is not None, sizes[weight]), default=None)
        format = "-" if main is None else main.scheme.name if main.scheme else str(main.tensor.dtype).split(".")[1]
        name, role, quantized = group.component.name, group.component.role, any(weight.scheme for weight in sizes)
        return GroupSize(name, role, group.kind, sum(sizes.values()), mappable, exported, format, quantized)

    def run(self) -> LoadResult:
        if not self.plan.fits:
            raise BudgetError(f"{self.model.repository.name}:\n{explain.as_text(self.plan)}")
        device, card = self.runtime.device, self.plan.budget.card
        cap, held = allocator.Cap(device), allocator.allocated(device)
        # `load()` shares the process with other models, so only a pipeline changes the allocator.
        if card is not None and self.model.is_pipeline:
            if self.runtime.expandable_segments:
                allocator.use_expandable_segments(device)
            cap.set(held + card + self.plan.budget.spare)
        with self._undone_on_failure(cap), torch.inference_mode(False), torch.no_grad():
            self._gather_files()
            logger.log(
                logging.INFO if self.model.is_pipeline else logging.DEBUG, "Plan:\n%s", explain.as_text(self.plan)
            )
            with phase("check"):
                kernels = self._choose_kernels()
            report, requests = self._load(kernels, cap, held)
        logger.info("%s", report)
        return LoadResult(self.plan, report, requests, cap)

    def _gather_files(self) -> None:
        if self._caches and self.options.cache_dir is not None:
            with phase("cache"):
                cache.use(self.model, self.options.cache_dir, self.runtime.device)
            self._make_plan(as_if_exported=False)
            if not self.plan.fits:
                raise BudgetError(explain.refusal(self.plan))
        sources = [source for weight in self.model.weights() for source in weight.sources]
        self.model.repository.fetch(source.path for source in [*sources, *(h.source for h in lazy_heads(self.model))])

    def _choose_kernels(self) -> dict[Weight, Kernel]:
        device, choice = self.runtime.device, self.options.kernel
        groups: dict[tuple[Format, str | None], dict[Weight, LayerShape]] = {}
        for component in self.model.components:
            # An encoder runs once a request, on few tokens, and has large outliers: it stays weight-only.
            fast = component.role is Role.DIT or (choice is not None and not self.model.is_pipeline)
            wanted = choice if fast and (choice or device != devices.CPU) else "reference"
            for w in component.weights:
                if isinstance(w.scheme, Format):
                    shape = LayerShape(w.tensor.shape[0], w.tensor.shape[1], w.layer.bias is not None, w.tensor.dtype)
                    groups.setdefault((w.scheme, wanted), {})[w] = shape
        chosen: dict[Weight, Kernel] = {}
        for (format, wanted), shapes in groups.items():
            kernels = candidates(format, wanted, devices.capability(device), self.model.kernels)
            if not kernels and wanted not in (None, "reference"):
                logger.warning("Passing over the %s kernel %r: it does not exist on this card.", format.name, wanted)
            by_shape = choose_kernels(format, kernels, shapes.values(), device)
            chosen |= {weight: by_shape[shape] for weight, shape in shapes.items()}
        if self.plan.eviction_order:
            used = {kernel: weight.tensor.dtype for weight, kernel in chosen.items()}
            for kernel, dtype in (used or {REFERENCE[INT8]: torch.float32}).items():
                check_streaming(kernel, dtype, device)
        allocator.release_cache(device)
        return chosen

    def _load(
        self, kernels: dict[Weight, Kernel], cap: allocator.Cap, held: int
    ) -> tuple[Report, RequestMemoryManager | None]:
        device, plan = self.runtime.device, self.plan
        places = {group: plan.places[item] for group, item in self._items.items()}
        orders = {weight: _order(weight, place, device) for group, place in places.items() for weight in group.weights}
        trusted = is_export(self.model)
        # Leaving the card drops an export's weights. Other files are mapped only where the plan says so.
        views = {w: found for w, order in orders.items() if (trusted or order.mapped) and (found := stored_whole(w))}
        spare = (plan.budget.card or 0) - plan.bytes_in(Place.CARD)
        host_peak = 0
        with contextlib.closing(Reader()) as reader:
            with ByteProgress(sum(bytes_to_read(order, trusted) for order in orders.values())) as progress:
                stream = ChunkLoader(reader, device, max(MIB, min(CARD_SCRATCH, spare // 2)), progress.update)
                filler = Filler(reader, stream, device, trusted)
                for component in self.model.components:
                    with phase(f"load.{component.name}"):
                        filler.fill([orders[weight] for weight in component.weights])
                        host_peak = max(host_peak, host_memory.resident()[0])
            errors = filler.errors
            del stream, filler  # and their scratch memory
            for weight, kernel in kernels.items():
                self.model.linears.use_kernel(weight.layer, kernel)
            components = self._count(orders, kernels)
            requests = None
            with phase("place"):
                allocator.release_cache(device)
                allocator.release_pinned_cache(device)
                if self._estimator is not None and self._budget.card is not None:
                    mapped = {weight: [reader.map(part) for part in found] for weight, found in views.items()}
                    residency = placement.settle(plan, self._items, device, mapped)
                    vaes = [c.module for c in self.model.components if c.role is Role.VAE]
                    requests = RequestMemoryManager(residency, self._estimator, vaes, device, cap, plan.budget, held)
                    requests.finish()
        lossy = {
            f"{c.name}.{w.checkpoint_names[0]}": errors[w]
            for c in self.model.components
            for w in c.weights
            if errors.get(w, 0) > ERROR_LIMIT
        }
        host_peak = max(host_peak, host_memory.resident()[0])
        seconds = time.perf_counter() - self._started
        return Report(components, allocator.peak(device), host_peak, seconds, lossy, self.model.notes), requests

    def _count(self, orders: dict[Weight, WeightPlacement], kernels: dict[Weight, Kernel]) -> list[ComponentReport]:
        """From the tensors themselves, not from the plan."""
        reports = []
        for component in self.model.components:
            sizes = dict.fromkeys(Place, 0)
            for weight in component.weights:
                for tensor in final_tensors(weight):
                    place = Place.FILE if orders[weight].mapped else Place.HOST if tensor.is_cpu else Place.CARD
                    sizes[place] += tensor.nbytes
            quantized = {next(iter(w.owners)): kernels.get(w) for w in component.weights if w.scheme}
            kept = sum(weight.scheme is None for weight in linear_weights(self.model, component))
            used = sorted({_described(w.scheme, kernels.get(w)) for w in component.weights if w.scheme})
            reports.append(ComponentReport(component.name, quantized, kept, used, *sizes.values()))
        return reports

    @contextlib.contextmanager
    def _undone_on_failure(self, cap: allocator.Cap) -> Iterator[None]:
        """Free the memory at once: whoever catches the error holds this model through its traceback."""
        try:
            yield
        except BaseException as error:
            for weight in self.model.weights():
                for tensor in (*plain_tensors(weight.tensor), getattr(weight.layer, "weight_scale", None)):
                    if tensor is not None and not tensor.is_meta:
                        tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
            traceback.clear_frames(error.__traceback__)
            allocator.release_cache(self.runtime.device)
            cap.lift()
            if is_shortage(error):
                raise BudgetError(
                    f"The card ran out of memory while {self.model.repository.name} was loading, although the plan "
                    "fitted. Another program may have taken some: free the card, or set a smaller vram."
                ) from error
            raise


def _described(scheme: Scheme, kernel: Kernel | None) -> str:
    return scheme.name if kernel is None else f"{scheme.name} {kernel.name}"


def _order(weight: Weight, place: Place, device: torch.device) -> WeightPlacement:
    if place is Place.CARD:
        return WeightPlacement(weight, device)
    return WeightPlacement(weight, devices.CPU, mapped=place is Place.FILE and stored_whole(weight) is not None)
