import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from lowvram_init.cli.commands.target import Target
from lowvram_init.cli.probes import figures
from lowvram_init.errors import LowVramError


def _measure(args: argparse.Namespace, stock: bool) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "journal")
        journal.touch()
        job = json.dumps({"args": vars(args), "stock": stock, "journal": str(journal)})
        # From the command line, so that the current folder cannot shadow a library.
        code = "import sys; sys.path.remove(''); from lowvram_init.cli.probes.child import main; main(sys.argv[1])"
        status = subprocess.run([sys.executable, "-c", code, job], check=False).returncode
        events = [json.loads(line) for line in journal.read_text().splitlines(keepends=True) if line.endswith("\n")]
    if not any(event["event"] == "end" for event in events):
        killed = status == -signal.SIGKILL  # the kernel's answer to a full host
        outcome, error = ("out of host memory", None) if killed else ("failed", f"The load ended with status {status}.")
        events.append({"event": "end", "outcome": outcome, "error": error})
    return figures.summarize(events), [event for event in events if event["event"] == "sample"]


def run(args: argparse.Namespace) -> tuple[str, int]:
    target = Target(args)
    plot = target.output_file(args.plot) if args.plot else None
    runs = {"lowvram": _measure(args, stock=False)}
    ours = runs["lowvram"][0]
    if ours["error"]:
        raise LowVramError(ours["error"])
    if args.baseline:
        runs["stock"] = _measure(args, stock=True)
    if plot:
        from lowvram_init.cli.probes.plot import draw

        draw(runs, plot)
    results = {name: result for name, (result, _) in runs.items()}
    as_json = ours | ({"baseline": results["stock"]} if args.baseline else {})
    return json.dumps(as_json, indent=2) if args.json else figures.as_text(results), int(ours["outcome"] != "loaded")
