"""Turn a built model into a plan: choose formats, form groups, size them, and place them. It reads no weight."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lowvram_init.errors import OptionError
from lowvram_init.loading import cache
from lowvram_init.loading.layout import final_bytes
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.loading.sizing import Sizer, include_saving, take_inventory, usable_savers
from lowvram_init.model.branches import with_branches
from lowvram_init.model.groups import WeightGroup
from lowvram_init.model.kinds import Granularity, Role
from lowvram_init.model.lazy_head import defer_heads
from lowvram_init.model.model import Model
from lowvram_init.offload import loaded_models
from lowvram_init.offload.savers.memory_saver import MemorySaver
from lowvram_init.planning import selection
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.auto import Choice, choose_formats
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.device_budget import find_budget
from lowvram_init.planning.estimator import make_estimator
from lowvram_init.planning.granularity import choose_granularity, savers_for
from lowvram_init.planning.inventory import Inventory, include_advice
from lowvram_init.planning.options import Options
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import Plan, make_plan, usable
from lowvram_init.planning.request import Phase
from lowvram_init.quant.choice import check_name
from lowvram_init.system import device as devices


@dataclass(frozen=True)
class LoadPlan:
    """The model with its formats chosen, and the place of each of its groups."""

    model: Model
    plan: Plan
    sizes: Mapping[WeightGroup, GroupSize]
    budget: Budget  # as it was found; the plan's may have taken from the reserve
    estimator: ActivationEstimator | None  # None for a single model
    savers: Sequence[MemorySaver]
    through_cache: bool  # the weights will come from a cache entry
    granularity: Granularity
    skeleton: Model  # as it was before `plan_load` gave it formats
    inventory: Inventory | None = None  # where the formats were left to us

    @property
    def decode_scratch(self) -> dict[Role, int]:
        """What the plan leaves for the temporaries of decoding a layer. Larger layers are decoded in runs of rows."""
        plan = self.plan
        if plan.budget.card is None:  # small runs stay in the CPU's cache
            return {}
        phases = {Role.ENCODER: Phase.ENCODE, Role.DIT: Phase.DENOISE}
        spare = {role: usable(plan.budget.card) - plan.weights[p] - plan.activations[p] for role, p in phases.items()}
        # The other half is for the error of the estimate, or for a single model's own activations.
        scratch = {role: max(0, size) // 2 for role, size in spare.items()}
        if self.estimator and plan.request:
            scratch[Role.DIT] += self.estimator.idle_in_a_matmul(plan.request)
        return scratch


def plan_load(model: Model, options: Options, runtime: RuntimeConfig) -> LoadPlan:
    skeleton, inventory = defer_heads(model), None
    model = selection.assign_formats(skeleton, options)
    selection.refuse_slips(model, options)
    _refuse_conflicts(model, options)
    loaded_models.forget_the_deleted(runtime.device)
    offloadable = loaded_models.offloadable_bytes(loaded_models.others(runtime.device))
    budget = find_budget(
        options, runtime.device, ranks=runtime.ranks, plan_only=runtime.plan_only, offloadable=offloadable
    )
    if options.quantization.automatic:
        inventory = take_inventory(skeleton, options, runtime)
        choice = _agreed(choose_formats(inventory, options, budget, devices.capability(runtime.device)), runtime)
        quantization = options.quantization.resolved(choice.formats)
        options = dataclasses.replace(options, quantization=quantization, include=options.include + choice.include)
        model = selection.assign_formats(skeleton, options).with_notes(*choice.sentences())
    model = _with_remarks(with_branches(model), options, runtime.device)
    through_cache = options.cache_dir is not None and cache.can_hold(model)
    return dataclasses.replace(
        place(model, options, runtime, budget, through_cache), skeleton=skeleton, inventory=inventory
    )


def place(model: Model, options: Options, runtime: RuntimeConfig, budget: Budget, through_cache: bool) -> LoadPlan:
    estimator = make_estimator(model) if model.is_pipeline else None
    savers = usable_savers(model, runtime)
    requests = options.requests(estimator.usual_requests()) if estimator else ()
    sizes = functools.cache(functools.partial(Sizer(runtime, through_cache).groups, model.components))
    granularity, plan = choose_granularity(
        lambda granularity: make_plan(
            list(sizes(granularity).values()),
            budget,
            runtime.mode,
            estimator,
            requests,
            savers_for(granularity, savers),
        )
    )
    savers = savers_for(granularity, savers)
    return LoadPlan(
        model, plan, sizes(granularity), budget, estimator, savers, through_cache, granularity, skeleton=model
    )


def _agreed(choice: Choice, runtime: RuntimeConfig) -> Choice:
    """The first rank's choice, for the components that were left to us."""
    formats = runtime.agree({name: choice.formats[name] for name in choice.reasons})
    included = runtime.agree({name: choice.formats[name] for name in choice.included})
    return Choice(formats, runtime.agree(choice.reasons), list(included))


def _refuse_conflicts(model: Model, options: Options) -> None:
    check_name(options.kernel)
    formats = {weight.format for weight in model.weights() if weight.format}
    if options.quantization.automatic and any(format.needs_whole_layer for format in formats):
        raise OptionError("auto cannot choose beside a torchao config. Name a format for each component.")


def _with_remarks(model: Model, options: Options, device: torch.device) -> Model:
    saving = sum(include_saving(model, component, options, device) for component in model.components)
    notes = [note for component in model.components for note in selection.remarks(model, component, options)]
    if saving:
        notes += include_advice(saving, sum(final_bytes(weight, device) for weight in model.weights()))
    return model.with_notes(*notes)
