"""`--quantization auto`: the best format for each component, on one card and host."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.cards import Capability, of_generation
from lowvram_init.planning.inventory import Formats, Inventory
from lowvram_init.planning.options import Options
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.planning.quantization import NONE

_WEIGHT_ONLY, _FOUR_BITS = "int8", "int4"
_EIGHT_BITS = (_WEIGHT_ONLY, "int8-convrot", "fp8")  # among equally fast ones, the first is taken
_TOKENS = 4096  # of a 1024x1024 image


class Choice(NamedTuple):
    """Each component's format, and for those that were left to us, why."""

    formats: Formats
    reasons: Mapping[str, str]

    def sentences(self) -> list[str]:
        names = {name: "no quantization" if self.formats[name] == NONE else self.formats[name] for name in self.reasons}
        return [f"auto chose {names[name]} for {name}: {reason}." for name, reason in self.reasons.items()]


def choose_formats(inventory: Inventory, options: Options, budget: Budget, capability: Capability | None) -> Choice:
    """No loss where that is resident; then the fastest 8 bits; 4 bits only where 8 do not fit."""
    formats = inventory.formats(options.quantization)
    roles = {name: inventory.variants[name][NONE].role for name in formats if options.quantization.is_automatic(name)}
    # The DiTs first, since they run in every step, and among equals the cheapest.
    names = sorted(roles, key=lambda name: (roles[name] is not Role.DIT, inventory.variants[name][NONE].nbytes))
    if not names:
        return Choice(formats, {})

    # The reserve is spent only in place of a refusal, and never for a wider format.
    strict = dataclasses.replace(budget, spare=0)
    if budget.spare and inventory.plan(formats | dict.fromkeys(names, _FOUR_BITS), strict, options).fits:
        budget = strict

    def plan(changes: Formats) -> Plan:
        return inventory.plan({**formats, **changes}, budget, options)

    eight = {name: _eight_bits(inventory, name, capability) for name in names}
    formats |= {name: format for name, (format, _) in eight.items()}
    reasons = {name: reason for name, (_, reason) in eight.items()}
    best = plan({})
    if not best.fits or best.smaller_than_usual:
        leanest = plan(dict.fromkeys(names, _FOUR_BITS))
        if not leanest.fits or leanest.shortfall < best.shortfall:
            formats |= dict.fromkeys(names, _FOUR_BITS)
            for name in names:  # each gets its 8 bits back if it can
                wider = plan({name: eight[name][0]})
                if wider.fits and wider.shortfall <= leanest.shortfall:
                    formats[name] = eight[name][0]
                else:
                    reasons[name] = f"8 bits do not fit the {'card' if wider.fits_host else 'host'}"
            best = plan({})
    # These options are about quantized layers, so whoever gives one wants some.
    for name in () if options.ignore or options.include or options.kernel else names:
        lossless = plan({name: NONE})
        kept = [name, *(other for other in names if formats[other] == NONE)]
        if _is_no_worse(lossless, best) and all(_is_resident(lossless, component) for component in kept):
            formats[name], reasons[name], best = NONE, "it fits as it is, with nothing lost", lossless
    return Choice(formats, {name: reasons[name] for name in formats if name in reasons})


def _eight_bits(inventory: Inventory, name: str, capability: Capability | None) -> tuple[str, str]:
    """They all move the same bytes, so the time of their linear layers decides, as `plan` estimates it."""
    works = {format: work for format in _EIGHT_BITS if (work := inventory.variants[name][format].work)}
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
    is_as_good = (
        plan.shortfall <= other.shortfall
        and plan.effect <= other.effect
        and plan.overflow_bytes <= other.overflow_bytes
    )
    return plan.fits and is_as_good and plan.step_bytes + plan.spill <= other.step_bytes + other.spill


def _is_resident(plan: Plan, component: str) -> bool:
    """Its blocks are on the card whenever it runs; or, with no card, in host memory."""
    home = Place.HOST if plan.budget.card is None else Place.CARD
    own = (item for item in plan.places if item.component == component and item.kind is Kind.BLOCK)
    return all(plan.places[item] is home or item in plan.restored for item in own)
