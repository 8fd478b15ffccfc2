"""A plan in words, as a table, and as JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lowvram_init.model.kinds import Kind
from lowvram_init.planning.budget import FREE_MEMORY, Budget
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.planning.request import Phase
from lowvram_init.system.sizes import mib, table


def _main_format(items: Sequence[GroupSize]) -> str:
    """The one with the most bytes, and a quantized one if there is any."""
    sizes: Counter[str] = Counter()
    for item in [item for item in items if item.quantized] or items:
        sizes[item.format] += item.nbytes
    return sizes.most_common(1)[0][0]


def _components(plan: Plan) -> dict[str, dict[str, Any]]:
    components = {}
    for name in dict.fromkeys(item.component for item in plan.places):
        items = [item for item in plan.places if item.component == name]
        blocks = [item for item in items if item.kind is Kind.BLOCK]
        resident = sum(plan.places[item] is Place.CARD for item in blocks)
        in_steps = resident + sum(item in plan.onloaded for item in blocks)
        if all(plan.places[item] is Place.CARD for item in items):
            place = "card"
        elif plan.budget.card is None:
            place = "host"
        elif in_steps == len(blocks) > resident or not blocks:
            place = "card while it runs"
        else:
            place = f"{in_steps} of {len(blocks)} blocks on the card" + (
                " while it runs" if in_steps > resident else ""
            )
        components[name] = {
            "format": _main_format(items),
            "place": place,
            "bytes": sum(item.nbytes for item in items),
            "device_bytes": plan.bytes_in(Place.CARD, items),
            "host_bytes": plan.bytes_in(Place.HOST, items),
            "file_bytes": plan.bytes_in(Place.FILE, items),
            "blocks": len(blocks),
            "resident_blocks": in_steps,
        }
    return components


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "fits": plan.fits,
        "device_bytes": plan.device_bytes,
        "host_bytes": plan.host_bytes,
        "file_bytes": plan.bytes_in(Place.FILE),
        "device_budget_bytes": plan.budget.card,
        "reserve_bytes": None if plan.budget.card is None else plan.budget.reserve,
        "host_budget_bytes": plan.budget.host,
        "size": str(plan.request) if plan.request else None,
        "estimated_request_bytes": plan.activation_bytes,
        "step_bytes": plan.step_bytes,
        "once_bytes": plan.once_bytes,
        "spill_bytes": plan.spill,
        "phases": {
            str(p): {"device_bytes": plan.weights[p], "estimated_request_bytes": plan.activations[p]} for p in Phase
        },
        "vae_tiling": any(saver.name == "vae_tiling" for saver in plan.savers),
        "savers": [saver.name for saver in plan.savers],
        "components": _components(plan),
        "refusal": None if plan.fits else refusal(plan),
    }


def as_text(plan: Plan) -> str:
    keys = ("bytes", "device_bytes", "host_bytes", "file_bytes")
    rows = [["component", "format", "place", "size", "card", "host", "mapped"]]
    rows += [[name, c["format"], c["place"], *(mib(c[key]) for key in keys)] for name, c in _components(plan).items()]
    lines, budget = [table(rows, left=3)], plan.budget
    if budget.card is not None and plan.request:
        lines.append(f"Card: {mib(budget.card)} ({budget.card_origin}). For a {plan.request} request:")
        phases = [[f"  {p}", mib(plan.weights[p]), mib(plan.activations[p])] for p in Phase]
        lines.append(table([["  phase", "weights", "activations (estimate)"], *phases], left=1))
    elif budget.card is not None:
        lines.append(f"Card: {mib(plan.device_bytes)} of weights, of {mib(budget.card)} ({budget.card_origin})")
    if budget.gaps:
        lines.append(_gaps(budget))
    host = f"{mib(plan.bytes_in(Place.HOST))} of weights"
    host += f" + {mib(plan.spill - plan.disk_bytes)} of conditioning cache" if plan.spill else ""
    lines.append(f"Host: {host}, of {mib(budget.host)} ({budget.host_source})")
    if plan.disk_bytes and plan.fits:
        lines.append(f"Temporary files: {mib(plan.disk_bytes)} of conditioning cache, read again in each step")
    if plan.request and plan.fits:
        lines += [saver.sentence(plan.request) for saver in plan.savers]
    if plan.fits and any(place is Place.FILE and not item.best_mapped for item, place in plan.places.items()):
        lines.append("The host is short of memory, so unquantized weights are read from disk as they are needed.")
    return "\n".join([*lines, verdict(plan)])


def _gaps(budget: Budget) -> str:
    return f"{mib(budget.gaps)} of the card is in gaps between the tensors that this process already holds."


def gaps_and_cure(budget: Budget) -> str:
    larger = "" if budget.card_source == FREE_MEMORY else f", or raise {budget.card_source}"
    return f"{_gaps(budget)} Free those tensors{larger}."


def verdict(plan: Plan) -> str:
    if not plan.fits:
        return refusal(plan)
    catches = [f"only up to about {plan.request}"] if plan.smaller_than_usual else []
    moved = plan.step_bytes + plan.spill
    if moved:
        catches.append(f"{mib(moved)} must cross the bus in each step")
    return f"It fits, but {', and '.join(catches)}." if catches else "It fits."


def summary(plan: Plan) -> list[str]:
    """What was chosen, in a few lines."""
    parts = [f"{name} in {own['format']} ({own['place']})" for name, own in _components(plan).items()]
    lines = [f"Serving {'; '.join(parts)}."]
    if plan.request:
        moved = f"For {plan.request}, {mib(plan.step_bytes + plan.spill)} moves to the card in each step."
        lines.append(" ".join([moved, *(saver.sentence(plan.request) for saver in plan.savers)]))
    return lines


def refusal(plan: Plan) -> str:
    """What is needed, what there is, and what would help."""
    cures = [] if any(item.quantized for item in plan.places) else ["set the quantization to auto"]
    reasons = []
    if not plan.fits_card:
        reasons.append(_card_refusal(plan, [*cures, *_card_cures(plan)]))
    if not plan.fits_host:
        cures.append("set cache_dir, or serve a folder from `lowvram export`, so that weights stay in files")
        if plan.mode.is_preset:
            cures.append(f"leave out {plan.mode.value}")
        reasons.append(
            f"It does not fit the host: it needs {mib(plan.bytes_in(Place.HOST))}, and there are "
            f"{mib(plan.budget.host)} ({plan.budget.host_source}). What would help: {'; '.join(cures)}."
        )
    return "\n".join(reasons)


def _card_refusal(plan: Plan, cures: list[str]) -> str:
    need, phase = mib(plan.least_card), plan.tightest
    if plan.request:
        estimate = f"an estimated {mib(plan.activations[phase])} to {phase} a {plan.request} request"
        need += f" ({mib(plan.weights[phase])} of weights, {estimate})"
    return (
        f"It does not fit the card: it needs {need}, and there are {mib(plan.budget.card or 0)} "
        f"({plan.budget.card_origin}). What would help: {'; '.join(cures) or 'a smaller model'}."
    )


def _card_cures(plan: Plan) -> list[str]:
    budget, cures = plan.budget, []
    if plan.mode is Mode.WHOLE:
        cures.append("let blocks stream, as load_pipeline and the server do")
    elif not plan.smaller_than_usual:
        cures.append("plan for a smaller size")
    if not budget.is_described:
        if budget.card_source != FREE_MEMORY:
            return [*cures, f"raise {budget.card_source}"]
        cures.append("free the card")
    if budget.reserve:
        cures.append("set a smaller reserve")
    return cures
