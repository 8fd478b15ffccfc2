import argparse
import json
import shlex

from lowvram_init.cli.commands.target import Target
from lowvram_init.planning import explain


def run(args: argparse.Namespace) -> tuple[str, int]:
    target = Target(args)
    with target.prepared(plan_only=True) as (_, _, planned):
        plan, notes = planned.plan, planned.model.notes
        lacked = target.unserved_class or next((f"place for {name!r}" for name in planned.model.added), None)
    command = shlex.join(target.serve_command()) if target.is_pipeline and not lacked else None
    python = target.python_line() if target.is_pipeline else None
    if args.json:
        return json.dumps(explain.as_json(plan) | {"command": command, "python": python}, indent=2), int(not plan.fits)
    lines = [explain.as_text(plan), *notes]
    if plan.budget.card is None and args.device is None:
        lines.append("No card was found, so this plan is for the CPU. Name a card's size with --vram.")
    elif plan.fits and command:
        lines += ["", command]
    elif plan.fits and python:
        lines += ["", f"vLLM-Omni has no {lacked}, so it cannot serve this model. In Python:", python]
    return "\n".join(lines), int(not plan.fits)
