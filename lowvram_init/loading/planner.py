"""Turn a built model into a plan: choose formats, form groups, size them, and place them. It reads no weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lowvram_init.errors import OptionError, UnsupportedError
from lowvram_init.loading import cache
from lowvram_init.loading.layout import file_ranges, final_bytes
from lowvram_init.model.branches import with_branches
from lowvram_init.model.groups import WeightGroup, split
from lowvram_init.model.lazy_head import defer_heads
from lowvram_init.model.model import Model, Weight
from lowvram_init.offload import tenants
from lowvram_init.offload.savers import find_savers
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import Budget, find_budget
from lowvram_init.planning.estimator import make_estimator
from lowvram_init.planning.options import Options
from lowvram_init.planning.plan import GroupSize, Mode, Plan, make_plan
from lowvram_init.planning.savers import Saver
from lowvram_init.planning.selection import left_out, select
from lowvram_init.quant.kernels.choice import check_name
from lowvram_init.system.sizes import mib


@dataclass(frozen=True)
class RuntimeConfig:
    """What the integration decides about a load."""

    device: torch.device
    mode: Mode = Mode.FIT
    ranks: int = 1  # processes that share this host's memory
    first_blocks_stay: bool = False  # for a cache that reaches into a block from outside it
    expandable_segments: bool = True  # False for a feature that they break
    plan_only: bool = False  # perhaps for another machine


@dataclass(frozen=True)
class LoadPlan:
    """The model with its formats chosen, and the place of each of its groups."""

    model: Model
    plan: Plan
    sizes: Mapping[WeightGroup, GroupSize]
    budget: Budget  # as it was found; the plan's may have taken from the reserve
    estimator: ActivationEstimator | None  # None for a single model
    savers: Sequence[Saver]
    through_cache: bool  # the weights will come from a cache entry


def plan_load(model: Model, options: Options, runtime: RuntimeConfig) -> LoadPlan:
    model = with_branches(select(defer_heads(model), options))
    _refuse_conflicts(model, options, runtime)
    tenants.forget_the_deleted(runtime.device)
    evictable = tenants.can_free(tenants.others(runtime.device))
    budget = find_budget(options, runtime.device, ranks=runtime.ranks, plan_only=runtime.plan_only, evictable=evictable)
    through_cache = options.cache_dir is not None and cache.can_hold(model)
    return place(_with_advice(model, options, runtime.device), options, runtime, budget, through_cache)


def place(model: Model, options: Options, runtime: RuntimeConfig, budget: Budget, through_cache: bool) -> LoadPlan:
    groups = [group for component in model.components for group in split(component, runtime.first_blocks_stay)]
    sizes = {group: _size_of(group, runtime.device, through_cache) for group in groups}
    estimator, savers = (make_estimator(model), find_savers(model)) if model.is_pipeline else (None, [])
    plan = make_plan(list(sizes.values()), budget, runtime.mode, estimator, options.size, savers)
    return LoadPlan(model, plan, sizes, budget, estimator, savers, through_cache)


def _refuse_conflicts(model: Model, options: Options, runtime: RuntimeConfig) -> None:
    formats = {weight.format for weight in model.weights() if weight.format}
    if options.kernel is not None and all(format.needs_whole_layer for format in formats):
        raise OptionError("The kernel option is for quantized layers, and there are none. Add a quantization.")
    check_name(options.kernel)
    if runtime.mode.is_upstream_offload and any(format.needs_whole_layer for format in formats):
        raise UnsupportedError(f"{runtime.mode.value} cannot move torchao's tensors. Leave the flag out.")


def _with_advice(model: Model, options: Options, device: torch.device) -> Model:
    saving = sum(w.like.nbytes - format.nbytes(w.like, device) for w, format in left_out(model, options))
    if saving and saving > sum(final_bytes(weight, device) for weight in model.weights()) / 10:
        return model.with_notes(
            f'"include": ["*"] would save {mib(saving)} more, by also quantizing the layers that are kept for quality.'
        )
    return model


def _size_of(group: WeightGroup, device: torch.device, through_cache: bool) -> GroupSize:
    sizes = {weight: final_bytes(weight, device) for weight in group.weights}
    mappable = sum(size if through_cache and w.format else _mappable(w) for w, size in sizes.items())
    best_mapped = through_cache or any(source.file.best_mapped for weight in sizes for source in weight.sources)
    main = max(sizes, key=lambda weight: (weight.format is not None, sizes[weight]), default=None)
    component, quantized = group.component, any(weight.format for weight in sizes)
    total, beside = sum(sizes.values()), component.traits.runs_beside
    return GroupSize(
        component.name, component.role, group.kind, total, mappable, best_mapped, _label(main), quantized, beside
    )


def _mappable(weight: Weight) -> int:
    return sum(found.nbytes for found in file_ranges(weight) if found)


def _label(weight: Weight | None) -> str:
    if weight is None:
        return "-"
    return weight.format.name if weight.format else str(weight.like.dtype).removeprefix("torch.")
