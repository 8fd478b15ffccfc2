"""One plan for one card, with what the commands say beside it."""

from dataclasses import dataclass
from typing import Any

from lowvram_init.planning import explain
from lowvram_init.planning.auto import Choice, choose_formats
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.cards import Capability, Card
from lowvram_init.planning.inventory import Inventory
from lowvram_init.planning.options import Options
from lowvram_init.planning.plan import Plan


@dataclass(frozen=True)
class Forecast:
    """The formats, the plan, and a range of seconds for a step where the card's speeds are known."""

    card: Card | None
    choice: Choice
    plan: Plan
    seconds: tuple[float, float] | None

    def as_json(self) -> dict[str, Any]:
        return explain.as_json(self.plan) | {
            "card": self.card and str(self.card),
            "formats": dict(self.choice.formats),
            "include": list(self.choice.include),
            "reasons": dict(self.choice.reasons),
            "estimated_step_seconds": self.seconds and [round(seconds, 3) for seconds in self.seconds],
        }

    @property
    def seconds_in_words(self) -> str:
        return " to ".join(map(_rounded, self.seconds or ()))


def _rounded(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f}"
    if seconds < 10:
        return f"{seconds:.1f}"
    return f"{seconds:.0f}"


def forecast(
    inventory: Inventory, options: Options, budget: Budget, card: Card | None, capability: Capability | None
) -> Forecast:
    choice = choose_formats(inventory, options, budget, capability)
    inventory = inventory.including(choice.included)
    plan = inventory.plan(choice.formats, budget, options)
    return Forecast(card, choice, plan, inventory.step_seconds(choice.formats, plan, card) if card else None)
