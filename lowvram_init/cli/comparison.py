"""`plan --compare`: cards by formats."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from lowvram_init.cli.forecast import Forecast, forecast
from lowvram_init.planning.budget import host_budget, with_named_card
from lowvram_init.planning.cards import Card
from lowvram_init.planning.inventory import Inventory
from lowvram_init.planning.options import Options
from lowvram_init.planning.quantization import AUTO, NONE, Quantization
from lowvram_init.planning.savers import Effect
from lowvram_init.system.sizes import GIB, table

Comparison = Mapping[Card, Mapping[str, Forecast]]
_LINES = ("fits", "host memory", "savers on pixels", "moved a step", "seconds (estimate)")


def compare(inventory: Inventory, options: Options, cards: Sequence[Card]) -> Comparison:
    formats = [*inventory.accepted, AUTO] if inventory.quantizable else inventory.accepted[:1]
    host = host_budget(options)  # once, so that every cell has the same
    comparison = {}
    for card in cards:
        budget = with_named_card(host, options, card)
        asked = {name: dataclasses.replace(options, quantization=Quantization.parse(name)) for name in formats}
        comparison[card] = {
            name: forecast(inventory, own, budget, card, card.capability) for name, own in asked.items()
        }
    return comparison


def as_json(comparison: Comparison) -> dict[str, Any]:
    cells = [(name, cell) for row in comparison.values() for name, cell in row.items()]
    return {"plans": [cell.as_json() | {"quantization": name} for name, cell in cells]}


def as_text(comparison: Comparison) -> str:
    first = next(iter(comparison.values()))
    host = next(iter(first.values())).plan.budget.host
    rows = [["card", f"with {_gib(host)} of host", *("as it is" if name == NONE else name for name in first)]]
    for card, row in comparison.items():
        columns = [_cell(cell) for cell in row.values()]
        names = [f"{card.gigabytes:g} GB", card.name, *[""] * len(_LINES)]
        rows += [[""] * len(rows[0]), *map(list, zip(names, _LINES, *columns, strict=False))]
        if AUTO in row:
            choice = row[AUTO].choice
            for name, format in choice.formats.items():
                chosen = f"{format} + include" if name in choice.included else format
                rows.append(["", name, *[""] * (len(row) - 1), chosen])
    return table(rows, left=2)


def _cell(cell: Forecast) -> list[str]:
    plan = cell.plan
    if not plan.fits:
        return [f"no: the {'host' if plan.fits_card else 'card'}", _gib(plan.host_bytes), "-", "-", "-"]
    effect = {Effect.NONE: "none", Effect.ROUNDING: "rounding", Effect.PIXELS: "VAE tiles"}[plan.effect]
    size = str(dataclasses.replace(plan.request, references=0)) if plan.request else "yes"
    moved = _gib(plan.step_bytes + plan.spill)
    host = _gib(plan.host_bytes) + (" + disk" if plan.overflow_bytes else "")
    return [size, host, effect, moved, cell.seconds_in_words or "-"]


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
