"""The sizes of a built model's groups: in the formats that it has, or in every format."""

import dataclasses
from collections.abc import Iterable, Mapping

import torch

from lowvram_init.errors import LowVramError
from lowvram_init.loading.layout import file_ranges, final_bytes
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.model.branches import with_branches
from lowvram_init.model.groups import WeightGroup, split
from lowvram_init.model.kinds import Grain, Role
from lowvram_init.model.model import Component, Model, Weight
from lowvram_init.offload.savers import find_savers
from lowvram_init.offload.savers.memory_saver import MemorySaver
from lowvram_init.planning import selection
from lowvram_init.planning.estimator import find_work, make_estimator, widened_layer
from lowvram_init.planning.inventory import Inventory, Variant
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options
from lowvram_init.planning.quantization import NONE, Quantization
from lowvram_init.planning.request import Phase
from lowvram_init.planning.savers import Effect
from lowvram_init.planning.turns import GroupSize
from lowvram_init.quant.formats import FORMATS


class Sizer:
    """Remembers each weight's sizes, since several ways to group them are tried."""

    def __init__(self, runtime: RuntimeConfig, through_cache: bool) -> None:
        self._runtime, self._through_cache = runtime, through_cache
        self._known: dict[Weight, tuple[int, int]] = {}

    def groups(self, components: Iterable[Component], grain: Grain) -> dict[WeightGroup, GroupSize]:
        groups = (group for c in components for group in split(c, grain, self._runtime.first_blocks_stay))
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
        )

    def _sizes(self, weight: Weight) -> tuple[int, int]:
        """In all, and what a file can stand in for."""
        if weight not in self._known:
            size = final_bytes(weight, self._runtime.device)
            is_cached = self._through_cache and weight.format
            self._known[weight] = size, size if is_cached else sum(r.nbytes for r in file_ranges(weight) if r)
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
    accepted, quantizable = [], {}
    for name in (NONE, *FORMATS):
        asked = dataclasses.replace(options, quantization=Quantization.parse(name))
        chosen = selection.assign_formats(model, asked)
        accepted += [name] if _is_accepted(chosen, asked) else []
        chosen = with_branches(chosen)
        sizer = Sizer(runtime, through_cache=options.cache_dir is not None and name != NONE)
        for component in chosen.components:
            variants[component.name][name] = _variant(chosen, component, asked, sizer, runtime.device)
            if any(weight.format and not weight.is_stored_quantized for weight in component.weights):
                quantizable[component.name] = True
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


def _variant(model: Model, component: Component, options: Options, sizer: Sizer, device: torch.device) -> Variant:
    groups: Mapping[Grain, list[GroupSize]] = {g: list(sizer.groups([component], g).values()) for g in Grain}
    return Variant(
        groups,
        widened_layer=widened_layer(model, component),
        include_saving=include_saving(model, component, options, device),
        work=find_work(model, component, options.kernel) if component.role is Role.DIT else None,
        notes=selection.remarks(model, component, options),
    )
