"""Run the real server at the published sizes, with hollow weights on the software card, and check its memory.

One trial takes a few minutes and up to 20 GiB of RAM. An export takes its real size on disk while its trial runs.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rig
from rig import recipe_page, server

OUT = rig.ROOT / "build/trials"


@dataclass
class Trial:
    card_mib: int
    flags: str
    requests: tuple[str, ...] = ("1024x1024",)
    family: str = "qwen-image-2.1"
    exported: bool = False
    most_card_mib: int | None = None
    most_host_mib: int = 20 * 1024
    dit_streams: tuple[bool | None, ...] = ()  # in each request; None for either


def recipe(path: Path) -> Trial:
    """The recipe's own command, which may not pass the recipe's own figures."""
    words, figures = recipe_page.read(path.read_text())
    card, host = (int(1.03 * figures[name]) for name in ("Peak on the card", "Peak on the host"))
    flags = shlex.join(words[words.index("lowvram") + 1 :])
    return Trial(figures["Free on the card"], flags, most_card_mib=card, most_host_mib=host)


INT8, TWICE = "--quantization int8", ("1024x1024",) * 2
TRIALS = {
    **{
        f"{format}-{kind}-offload": Trial(15_000, f"--quantization {format} --enable-{kind}-offload", TWICE)
        for kind in ("cpu", "layerwise")
        for format in ("fp8", "int8")
    },
    "references": Trial(15_000, INT8, ("1024x1024", "1248x832:4", "1024x1024"), dit_streams=(False, None, False)),
    "utilization": Trial(81_000, f"{INT8} --gpu-memory-utilization 0.2", most_card_mib=16_200),
    "z-image": Trial(15_000, INT8, family="z-image"),
    "flux": Trial(15_000, INT8, family="flux"),
    "export": Trial(3_072, "", exported=True, most_host_mib=3 * 1024),
    "export-20b": Trial(15_000, "", family="qwen-image", exported=True),
    **{f"recipe-{path.stem}": recipe(path) for path in sorted(rig.ROOT.glob("recipes/*gb.md"))},
}


def serve(model: Path, trial: Trial, out: Path) -> dict[str, Any]:
    flags, faults = ["--load-format", "lowvram", *shlex.split(trial.flags)], []
    with server.Server(model, flags, trial.card_mib, out, hollow=True) as running:
        if not running.wait_until_ready():
            return {"faults": [f"it did not start: {running.first_error()}"]}
        streamed = []
        for request in trial.requests:
            logged = len(running.log)
            if not (response := running.send(request)).is_success:
                faults.append(f"{request} got status {response.status_code}: {response.text[:300]}")
            streamed.append("".join(re.findall(r"Streamed for .*?: (.*)", running.log[logged:])))
    for wanted, line in zip(trial.dit_streams, streamed, strict=False):
        if wanted not in (None, "transformer" in line):
            faults.append(f"a request streamed {line or 'nothing'}")
    limits = {"card_mib": trial.most_card_mib or trial.card_mib, "host_mib": trial.most_host_mib}
    faults += [f"{key} passed {limit}" for key, limit in limits.items() if running.peaks[key] > limit]
    return {"faults": faults, **running.peaks, "streamed": streamed}


def run(name: str) -> dict[str, Any]:
    trial, out = TRIALS[name], OUT / name
    model = rig.full_size(trial.family)
    if not trial.exported:
        return serve(model, trial, out)
    try:
        command = ["lowvram", "export", str(model), str(out / "model"), *INT8.split()]
        subprocess.run(command, env=server.environment(), check=True, stdout=sys.stderr)
        return serve(out / "model", trial, out)
    finally:
        shutil.rmtree(out / "model", ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TRIAL", help=f"default: all of {', '.join(TRIALS)}")
    names, failed = parser.parse_args().names or list(TRIALS), False
    if unknown := set(names) - set(TRIALS):
        parser.error(f"there is no trial {min(unknown)!r}")
    for name in names:
        result = run(name)
        print(json.dumps({"trial": name, **result}), flush=True)
        failed |= bool(result["faults"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
