import argparse
import contextlib
import json
import logging
import shlex
from collections.abc import Iterator

from lowvram_init.cli import comparison
from lowvram_init.cli.commands.target import Target
from lowvram_init.cli.forecast import Forecast, forecast
from lowvram_init.cli.inventories import StoredInventory
from lowvram_init.cli.status import status
from lowvram_init.errors import LowVramError, OptionError
from lowvram_init.planning import cards, explain
from lowvram_init.planning.budget import host_budget, with_named_card
from lowvram_init.planning.inventory import Formats, Inventory
from lowvram_init.planning.largest import find_largest
from lowvram_init.planning.quantization import AUTO, NONE
from lowvram_init.system.log import logger
from lowvram_init.system.sizes import GIB


def run(args: argparse.Namespace) -> tuple[str, int]:
    card = None if args.card is None else cards.parse_card(args.card)
    if args.compare and (args.quantization or args.vram):
        raise OptionError("--compare tries every format on each card. Leave out --quantization and --vram.")
    target = Target(args)
    with _only_warnings():
        inventory = _inventory(target.with_quantization(AUTO) if args.compare else target)
    if not args.compare:
        return _one_plan(target, inventory, card)
    table = comparison.compare(inventory, target.options, [card] if card else cards.TYPICAL)
    return json.dumps(comparison.as_json(table), indent=2) if args.json else comparison.as_text(table), 0


@contextlib.contextmanager
def _only_warnings() -> Iterator[None]:
    """What a build reports is about a server that will not start."""
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def _inventory(target: Target) -> Inventory:
    stored = StoredInventory(target)
    inventory = stored.read()
    if inventory and _is_surely_accepted(target, inventory):
        return inventory
    with status(target.building):
        if inventory is None:
            with contextlib.suppress(LowVramError):  # the build as it was asked for gives the error, if there is one
                inventory = _built(target if target.options.quantization else target.with_quantization(AUTO))
                stored.write(inventory)
                if target.options.quantization or _is_surely_accepted(target, inventory):
                    return inventory
        as_asked = _built(target)
    return inventory or as_asked


def _built(target: Target) -> Inventory:
    from lowvram_init.cli import backend  # only now, since stored sizes need no torch

    return backend.inventory(target)


def _is_surely_accepted(target: Target, inventory: Inventory) -> bool:
    """Otherwise only the loader's own checks can tell."""
    options, quantization = target.options, target.options.quantization
    if not quantization.components:
        return bool(quantization.automatic and inventory.accepted) or quantization.format_name("") in inventory.accepted
    is_plain = inventory.accepted == list(inventory.variants[next(iter(inventory.variants))])
    return is_plain and not options.ignore and quantization.components.keys() <= set(inventory.quantizable)


def _one_plan(target: Target, inventory: Inventory, described: cards.Card | None) -> tuple[str, int]:
    options = target.options
    if described:
        budget = with_named_card(host_budget(options), options, described)
        found = forecast(inventory, options, budget, described, described.capability)
    else:
        found = _forecast_here(target, inventory)
    inventory = inventory.including(found.choice.included)
    plan, card, largest = found.plan, found.card, None
    estimator = inventory.estimator_for(found.choice.formats)
    if plan.fits and plan.request and estimator:
        largest = find_largest(plan, estimator, inventory.savers)
    command, python, lacked = _ways_to_load(target, inventory, found)
    if target.args.json:
        size_of_largest = str(largest.request) if largest and largest.request else None
        extra = {"largest_size": size_of_largest, "command": command, "python": python}
        return json.dumps(found.as_json() | extra, indent=2), int(not plan.fits)
    lines = [*found.choice.sentences(), explain.as_text(plan)]
    if card and found.seconds:
        lines.append(f"A step takes {found.seconds_in_words} seconds on an {card.name} (estimate).")
    if largest:
        lines.append(largest.sentence())
    lines += inventory.remarks(found.choice.formats, options.quantization)
    if plan.budget.card is None and target.args.device is None:
        lines.append(
            "No card was found, so this plan is for the CPU. Name a card with --card, or a budget with --vram."
        )
    elif plan.fits and command:
        lines += ["", command]
    elif plan.fits and python:
        lines += ["", f"vLLM-Omni has no {lacked}, so it cannot serve this model. In Python:", python]
    return "\n".join(lines), int(not plan.fits)


def _forecast_here(target: Target, inventory: Inventory) -> Forecast:
    """For this machine's own card, which only torch can ask."""
    from lowvram_init.planning.device_budget import find_budget
    from lowvram_init.system import allocator
    from lowvram_init.system import device as devices

    device, card = devices.resolve(target.args.device), None
    if device != devices.CPU:
        size = allocator.total(device) / GIB
        card = min(cards.named(devices.name(device)), key=lambda card: abs(card.gigabytes - size), default=None)
    budget = find_budget(target.options, device, plan_only=True)
    return forecast(inventory, target.options, budget, card, card.capability if card else devices.capability(device))


def _ways_to_load(target: Target, inventory: Inventory, found: Forecast) -> tuple[str | None, str | None, str | None]:
    """The server's command, the line of Python, and what the server lacks. They repeat what `auto` chose."""
    if not target.is_pipeline:
        return None, None, None
    if target.options.quantization.automatic:
        target = target.with_quantization(_named(found.choice.formats), found.choice.include)
    lacked = target.unserved_class or next((f"place for {name!r}" for name in inventory.added), None)
    command = None if lacked else shlex.join(target.serve_command())
    return command, target.python_line(found.plan.budget.card), lacked


def _named(formats: Formats) -> object:
    names = set(formats.values())
    if len(names) <= 1:
        return next((name for name in names if name != NONE), None)
    return dict(formats)
