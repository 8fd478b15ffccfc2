"""The sizes of a built model's groups: in the formats that it has, or in every format."""

import dataclasses
from collections.abc import Iterable, Mapping

import torch

from lowvram_init.errors import LowVramError
from lowvram_init.loading.layout import file_ranges, final_bytes
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.model.branches import with_branches
from lowvram_init.model.groups import WeightGroup, split
from lowvram_init.model.kinds import Granularity, Role
from lowvram_init.model.model import Component, Model, Weight
from lowvram_init.offload.savers import find_savers
from lowvram_init.offload.savers.memory_saver import MemorySaver
from lowvram_init.planning import auto, selection
from lowvram_init.planning.estimator import find_work, make_estimator, widened_layer
from lowvram_init.planning.inventory import Inventory, Variant, is_worth_including
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.quantization import NONE, Quantization
from lowvram_init.planning.request import Phase
from lowvram_init.planning.savers import Effect
from lowvram_init.quant.formats import FORMATS


class Sizer:
    """Turns a model's groups of weights into the plain sizes that the planner works on.

    Finding which of a weight's bytes can stay in a file is slow, and several ways to group the weights are tried, so
    each weight's sizes are remembered.
    """

    def __init__(self, runtime: RuntimeConfig, through_cache: bool) -> None:
        self._runtime, self._through_cache = runtime, through_cache
        self._known: dict[Weight, tuple[int, int]] = {}

    def groups(self, components: Iterable[Component], granularity: Granularity) -> dict[WeightGroup, GroupSize]:
        groups = (group for c in components for group in split(c, granularity, self._runtime.first_blocks_stay))
        return {group: self._size_of(group) for group in groups}

    def _size_of(self, group: WeightGroup) -> GroupSize:
        sizes = {weight: self._sizes(weight) for weight in group.weights}
        main = max(sizes, key=lambda weight: (weight.format is not None, sizes[weight][0]), default=None)
        return GroupSize(
            component=group.component.name,
            role=group.component.role,
            kind=group.kind,
            nbytes=sum(size for size, _ in sizes.values()),
            mappable=sum(mappable for _, mappable in sizes.values()),
            best_mapped=self._through_cache or any(s.file.best_mapped for weight in sizes for s in weight.sources),
            format=_label(main),
            quantized=any(weight.format for weight in sizes),
            runs_beside=group.component.traits.runs_beside,
            writes_text=group.component.traits.writes_text,
        )

    def _sizes(self, weight: Weight) -> tuple[int, int]:
        """In all, and what a file can stand in for."""
        if weight not in self._known:
            size = final_bytes(weight, self._runtime.device)
            if self._through_cache and weight.format:
                mappable = size
            else:
                mappable = sum(part.nbytes for part in file_ranges(weight) if part)
            self._known[weight] = size, mappable
        return self._known[weight]


def _label(weight: Weight | None) -> str:
    if weight is None:
        return "-"
    return weight.format.name if weight.format else str(weight.like.dtype).removeprefix("torch.")


def usable_savers(model: Model, runtime: RuntimeConfig) -> list[MemorySaver]:
    """Those inside the denoiser need its blocks to be ours to hook, and ranks must all make the same calls."""
    savers = find_savers(model) if model.is_pipeline else []
    if runtime.mode is Mode.WHOLE:
        return [saver for saver in savers if saver.phase is not Phase.DENOISE]
    return [saver for saver in savers if not runtime.is_parallel or saver.effect is not Effect.ROUNDING]


def include_saving(model: Model, component: Component, options: Options, device: torch.device) -> int:
    left_out = selection.left_out(model, component, options)
    return sum(weight.like.nbytes - format.nbytes(weight.like, device) for weight, format in left_out)


def take_inventory(model: Model, options: Options, runtime: RuntimeConfig) -> Inventory:
    """`model` has no formats yet."""
    variants: dict[str, dict[str, Variant]] = {component.name: {} for component in model.components}
    accepted, quantizable = [], set()
    for name in (NONE, *FORMATS):
        asked = dataclasses.replace(options, quantization=Quantization.parse(name))
        chosen = selection.assign_formats(model, asked)
        if _is_accepted(chosen, asked):
            accepted.append(name)
        for component in chosen.components:
            if any(weight.format and not weight.is_stored_quantized for weight in component.weights):
                quantizable.add(component.name)
        found = _variants(chosen, asked, runtime)
        # Whoever gives `include` has chosen the layers, so `auto` adds none.
        if name in auto.FORMATS and not options.include:
            found = _with_included(found, model, asked, runtime)
        for component_name, variant in found.items():
            variants[component_name][name] = variant
    return Inventory(
        variants,
        quantizable=[name for name in variants if name in quantizable],
        accepted=accepted,
        mode=runtime.mode,
        estimator=make_estimator(model) if model.is_pipeline else None,
        savers=usable_savers(model, runtime),
        through_cache=options.cache_dir is not None,
        notes=model.notes,
        added=model.added,
    )


def _is_accepted(chosen: Model, options: Options) -> bool:
    try:
        selection.refuse_slips(chosen, options)
    except LowVramError:
        return False
    return True


def _variants(chosen: Model, options: Options, runtime: RuntimeConfig) -> dict[str, Variant]:
    """By component. `chosen` has its formats."""
    model = with_branches(chosen)
    sizer = Sizer(runtime, through_cache=options.cache_dir is not None and bool(options.quantization))
    variants = {}
    for component in model.components:
        variants[component.name] = Variant(
            groups={granularity: list(sizer.groups([component], granularity).values()) for granularity in Granularity},
            widened_layer=widened_layer(model, component),
            include_saving=include_saving(model, component, options, runtime.device),
            work=find_work(model, component, options.kernel) if component.role is Role.DIT else None,
            notes=selection.remarks(model, component, options),
        )
    return variants


def _with_included(
    variants: Mapping[str, Variant], model: Model, options: Options, runtime: RuntimeConfig
) -> dict[str, Variant]:
    """Each variant gets its sizes under `include` too, where that saves enough to be worth the risk to quality."""
    variants = dict(variants)
    worthwhile = [name for name, own in variants.items() if is_worth_including(own.include_saving, own.nbytes)]
    if worthwhile:
        options = dataclasses.replace(options, include=("*",))
        included = _variants(selection.assign_formats(model, options), options, runtime)
        for name in worthwhile:
            variants[name] = dataclasses.replace(variants[name], included=included[name])
    return variants
