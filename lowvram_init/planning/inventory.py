"""A model's sizes in every format: enough to plan it for any card, with no model at hand."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lowvram_init.model.kinds import Granularity, Role
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.cards import Card
from lowvram_init.planning.granularity import choose_granularity, savers_for
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import Plan, make_plan
from lowvram_init.planning.quantization import NONE, Quantization
from lowvram_init.planning.savers import Saver
from lowvram_init.planning.speed import Work, step_seconds
from lowvram_init.system.sizes import mib

Formats = Mapping[str, str]  # a format's name by component, for those that can be quantized


@dataclass(frozen=True)
class Variant:
    """One component in one format."""

    groups: Mapping[Granularity, Sequence[GroupSize]]
    widened_layer: int = 0
    include_saving: int = 0  # what `include` could still save
    work: Work | None = None  # of a DiT
    notes: Sequence[str] = ()
    included: Variant | None = None  # with the kept layers quantized too, where `auto` may choose that

    @property
    def role(self) -> Role:
        return self.groups[Granularity.BLOCKS][0].role

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups[Granularity.BLOCKS])


@dataclass(frozen=True)
class Inventory:
    """Each component's groups in each format and at each granularity, and what requests need beside them.

    A plan takes one variant of each component, so any mixture of formats can be tried without building the model
    again. The values are plain throughout, so that it can be stored.
    """

    variants: Mapping[str, Mapping[str, Variant]]  # by component, and by the format that is asked for
    quantizable: Sequence[str]  # the components whose format can be chosen
    accepted: Sequence[str]  # the formats that the options allow for the whole model
    mode: Mode
    estimator: ActivationEstimator | None
    savers: Sequence[Saver]
    through_cache: bool = False
    notes: Sequence[str] = ()
    added: Sequence[str] = ()

    def formats(self, quantization: Quantization) -> dict[str, str]:
        return {name: quantization.format_name(name) for name in self.quantizable}

    def including(self, components: Collection[str]) -> Inventory:
        """As if `include` named all the layers of these components."""
        variants = dict(self.variants)
        for name in components:
            variants[name] = {format: variant.included or variant for format, variant in variants[name].items()}
        return dataclasses.replace(self, variants=variants)

    def plan(self, formats: Formats, budget: Budget, options: Options) -> Plan:
        variants, estimator = self._chosen(formats), self.estimator_for(formats)
        requests = options.requests(estimator.usual_requests()) if estimator else ()
        is_cached = self.through_cache and any(format != NONE for format in formats.values())

        def plan_with(granularity: Granularity) -> Plan:
            groups = [group for variant in variants for group in variant.groups[granularity]]
            if is_cached:
                groups = [dataclasses.replace(group, best_mapped=True) for group in groups]
            return make_plan(groups, budget, self.mode, estimator, requests, savers_for(granularity, self.savers))

        return choose_granularity(plan_with)[1]

    def step_seconds(self, formats: Formats, plan: Plan, card: Card) -> tuple[float, float] | None:
        """Of the main DiT."""
        dits = [variant for variant in self._chosen(formats) if variant.role is Role.DIT]
        dit = max(dits, key=lambda variant: variant.nbytes, default=None)
        if dit is None or dit.work is None or self.estimator is None or not plan.fits:
            return None
        return step_seconds(plan, dit.work, self.estimator, card)

    def remarks(self, formats: Formats, quantization: Quantization) -> list[str]:
        """As the load's summary would give them."""
        asked = {name: formats.get(name) or quantization.format_name(name) for name in self.variants}
        variants = [self.variants[name][format] for name, format in asked.items()]
        advice = include_advice(sum(v.include_saving for v in variants), sum(v.nbytes for v in variants))
        return [*self.notes, *(note for variant in variants for note in variant.notes), *advice]

    def _chosen(self, formats: Formats) -> list[Variant]:
        return [variants[formats.get(name, NONE)] for name, variants in self.variants.items()]

    def estimator_for(self, formats: Formats) -> ActivationEstimator | None:
        def widened(role: Role) -> int:
            return max((v.widened_layer for v in self._chosen(formats) if v.role is role), default=0)

        if self.estimator is None:
            return None
        return dataclasses.replace(
            self.estimator, widened_dit_layer=widened(Role.DIT), widened_encoder_layer=widened(Role.ENCODER)
        )


def is_worth_including(saving: int, total: int) -> bool:
    return saving > total / 10


def include_advice(saving: int, total: int) -> list[str]:
    if not is_worth_including(saving, total):
        return []
    return [f'"include": ["*"] would save {mib(saving)} more, by also quantizing the layers that are kept for quality.']
