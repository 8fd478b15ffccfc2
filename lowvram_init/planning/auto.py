"""`--quantization auto`: the best format for each component, on one card and host."""

import dataclasses
import glob
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lowvram_init.model.kinds import Granularity, Kind, Role
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.cards import Capability, of_generation
from lowvram_init.planning.inventory import Formats, Inventory, Variant
from lowvram_init.planning.options import Options
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.planning.quantization import NONE

_WEIGHT_ONLY, _FOUR_BITS = "int8", "int4"
_EIGHT_BITS = (_WEIGHT_ONLY, "int8-convrot", "fp8")  # among equally fast ones, the first is taken
FORMATS = (*_EIGHT_BITS, _FOUR_BITS)  # those that it chooses from
_TOKENS = 4096  # of a 1024x1024 image


class Choice(NamedTuple):
    """Each component's format, and for those that were left to us, why."""

    formats: Formats
    reasons: Mapping[str, str]
    included: Sequence[str] = ()  # the components whose kept layers are quantized too

    @property
    def include(self) -> tuple[str, ...]:
        """The patterns with which the `include` option repeats the choice."""
        return tuple(f"{glob.escape(name)}.*" for name in self.included)

    def sentences(self) -> list[str]:
        sentences = []
        for name, reason in self.reasons.items():
            chosen = "no quantization" if self.formats[name] == NONE else self.formats[name]
            layers = ", with the layers that are usually kept" if name in self.included else ""
            sentences.append(f"auto chose {chosen} for {name}{layers}: {reason}.")
        return sentences


class _Level(NamedTuple):
    """One way to store a component."""

    format: str
    includes: bool = False  # the layers that are usually kept for quality are quantized too
    is_beaten: bool = False  # another level is no larger and loses less


_Levels = dict[str, _Level]  # by component


def choose_formats(inventory: Inventory, options: Options, budget: Budget, capability: Capability | None) -> Choice:
    """No loss where that is resident; then the fastest 8 bits; then 8 bits in more layers; and only then 4 bits.

    The mixtures of levels are the same for every budget, and the best one is taken. So what fits one machine fits
    every larger one.
    """
    formats = inventory.formats(options.quantization)
    plain = {name: inventory.variants[name][NONE] for name in formats if options.quantization.is_automatic(name)}
    kept = {name: "its file is quantized already" for name, own in plain.items() if _is_in_a_quantized_file(own)}
    formats = {name: NONE if name in kept else format for name, format in formats.items()}
    # The DiTs first, since they run in every step, and among equals the cheapest.
    names = sorted(
        (name for name in plain if name not in kept),
        key=lambda name: (plain[name].role is not Role.DIT, plain[name].nbytes),
    )
    if not names:
        return Choice(formats, kept)

    def choice(levels: _Levels, reasons: Mapping[str, str]) -> Choice:
        chosen = formats | {name: level.format for name, level in levels.items()}
        return Choice(chosen, reasons, [name for name in names if levels[name].includes])

    def plan(levels: _Levels, budget: Budget = budget) -> Plan:
        chosen = choice(levels, {})
        return inventory.including(chosen.included).plan(chosen.formats, budget, options)

    eight = {name: _eight_bits(inventory, name, capability) for name in names}
    ladders = {name: _ladder(inventory, name, eight[name][0]) for name in names}
    levels, best = _least_lossy(ladders, plan, budget)
    reasons = dict(kept)
    for name in names:
        widest = ladders[name][0]
        if levels[name] == widest:
            reasons[name] = eight[name][1]
            continue
        # The host is to blame if a large one would have let the component keep its usual 8 bits.
        wider = levels | {name: widest}
        roomy = plan(wider, dataclasses.replace(budget, host=sys.maxsize))
        limit = "host" if roomy.fits and _merit(wider, roomy, budget) <= _merit(levels, best, budget) else "card"
        otherwise = "" if levels[name].format == _FOUR_BITS else " otherwise"
        reasons[name] = f"8 bits do not fit the {limit}{otherwise}"

    # These options are about quantized layers, so whoever gives one wants some.
    if not (options.ignore or options.include or options.kernel):
        for name in names:
            wider = levels | {name: _Level(NONE)}
            lossless = plan(wider)
            unquantized = [other for other in names if wider[other].format == NONE]
            if _is_no_worse(lossless, best) and all(_is_resident(lossless, other) for other in unquantized):
                levels, best = wider, lossless
                reasons[name] = "it fits as it is, with nothing lost"
    return choice(levels, {name: reasons[name] for name in formats if name in reasons})


def _is_in_a_quantized_file(plain: Variant) -> bool:
    """Such an encoder stays in that file and runs once, so quantizing it would only cost the host its size."""
    blocks = [item for item in plain.groups[Granularity.BLOCKS] if item.kind is Kind.BLOCK]
    return plain.role is Role.ENCODER and all(item.best_mapped and item.mappable for item in blocks)


def _ladder(inventory: Inventory, name: str, eight_bits: str) -> list[_Level]:
    """A component's levels, from the least loss to the most."""
    levels: list[_Level] = []
    sizes: list[int] = []
    for format in (eight_bits, _FOUR_BITS):
        usual = inventory.variants[name][format]
        for variant in filter(None, (usual, usual.included)):
            is_beaten = any(size <= variant.nbytes for size in sizes)
            levels.append(_Level(format, variant is not usual, is_beaten))
            sizes.append(variant.nbytes)
    return levels


def _loss(levels: _Levels) -> tuple[object, ...]:
    """Lower is better. 4 bits in any component count for more than 8 bits in any number of kept layers."""
    four_bits = [level.format == _FOUR_BITS for level in levels.values()]
    return four_bits, [level.includes for level in levels.values()]


class _Merit(NamedTuple):
    """What counts before the loss does. Lower is better."""

    shortfall: tuple[bool, bool, int]
    beaten: int
    takes_reserve: bool  # which is spent in place of a refusal or a smaller request, and never for a wider format


def _merit(levels: _Levels, plan: Plan, budget: Budget) -> _Merit:
    beaten = sum(level.is_beaten for level in levels.values())
    return _Merit(plan.shortfall, beaten, plan.budget.reserve < budget.reserve)


def _least_lossy(
    ladders: Mapping[str, Sequence[_Level]], plan: Callable[[_Levels], Plan], budget: Budget
) -> tuple[_Levels, Plan]:
    """Of the mixtures that serve the largest request. If none fits, the smallest.

    A beaten level is taken only where nothing else will do. That can happen on a very small host, since the layers
    that it leaves unquantized can stay in their files.
    """
    mixtures = [dict(zip(ladders, levels, strict=True)) for levels in itertools.product(*ladders.values())]
    tried = []
    for levels in sorted(mixtures, key=_loss):
        found = plan(levels)
        merit = _merit(levels, found, budget)
        if found.fits and not (found.smaller_than_usual or merit.beaten or merit.takes_reserve):
            return levels, found
        if found.fits:
            tried.append((merit, levels, found))
    if tried:
        _, levels, found = min(tried, key=lambda attempt: attempt[0])
        return levels, found
    smallest = {name: [level for level in ladder if not level.is_beaten][-1] for name, ladder in ladders.items()}
    return smallest, plan(smallest)


def _eight_bits(inventory: Inventory, name: str, capability: Capability | None) -> tuple[str, str]:
    """They all move the same bytes, so the time of their linear layers decides, as `plan` estimates it."""
    variants = {format: inventory.variants[name][format] for format in _EIGHT_BITS}
    works = {format: variant.work for format, variant in variants.items() if variant.work}
    if not works or inventory.estimator is None:
        return _WEIGHT_ONLY, "it would not stay on the card unquantized, and runs weight-only"
    if capability is not None:
        card = of_generation(capability)
        fastest = min(works, key=lambda format: works[format].linear_seconds(_TOKENS, card))
        kernel = works[fastest].main_kernel(card)
        if kernel and kernel.arithmetic:
            return fastest, f"it would stream unquantized, and this is the card's fastest 8-bit kernel ({kernel.name})"
    return _WEIGHT_ONLY, "it would stream unquantized, and no fused 8-bit kernel is known for this card"


def _is_no_worse(plan: Plan, other: Plan) -> bool:
    return (
        plan.fits
        and plan.shortfall == other.shortfall
        and plan.budget.reserve >= other.budget.reserve
        and plan.effect <= other.effect
        and plan.overflow_bytes <= other.overflow_bytes
        and plan.step_bytes + plan.spill <= other.step_bytes + other.spill
    )


def _is_resident(plan: Plan, component: str) -> bool:
    """Its blocks are on the card whenever it runs; or, with no card, in host memory."""
    home = Place.HOST if plan.budget.card is None else Place.CARD
    own = (item for item in plan.places if item.component == component and item.kind is Kind.BLOCK)
    return all(plan.places[item] is home or item in plan.onloaded for item in own)
