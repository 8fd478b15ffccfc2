"""Count the waits and copies of a full-size load on the software card, and fail if there are too many.

The card counts its own traffic and the kernel counts the bytes read, so the loader is not asked.
"""

import argparse
import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import rig
from rig import server

from lowvram_init.system.sizes import MIB, mib, table

MOST_WRITES = 1.01  # of each host-bound byte
MOST_ABOVE_FINAL = 256 * MIB
Counts = dict[str, int]


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def host_writes(counts: Counts) -> int:
    """What is read and does not go up to the card is written to the host too."""
    return counts["bytes_down"] + counts["bytes_within_host"] + max(0, counts["bytes_read"] - counts["bytes_up"])


def measure(model: Path, quantization: str, ram: str) -> list[str]:
    """Prints the figures, and gives the faults."""
    import torch
    from softcard.traffic import counted

    from lowvram_init import load_pipeline
    from lowvram_init.planning.plan import Place
    from lowvram_init.system import phases

    found: dict[str, Counts] = {}

    @contextlib.contextmanager
    def count(name: str) -> Iterator[None]:
        before = bytes_read()
        with counted() as traffic:
            yield
        if name not in ("build", "plan", "check"):  # which read no weight
            found[name] = dataclasses.asdict(traffic) | {"bytes_read": bytes_read() - before}

    phases.listener.set(count)
    pipeline = load_pipeline(model, quantization=quantization, ram=ram)
    rows = [["phase", *(key.removeprefix("bytes_").replace("_", " ") for key in found["place"])]]
    for name, counts in found.items():
        rows.append([name, *(mib(n) if key.startswith("bytes") else f"{n:,}" for key, n in counts.items())])
    host_bound, written = pipeline._lowvram.plan.bytes_in(Place.HOST), sum(map(host_writes, found.values()))
    peak, final = torch.accelerator.max_memory_reserved(), torch.accelerator.memory_allocated()
    print(table(rows))
    print(f"Bound for the host: {mib(host_bound)}. Written there: {mib(written)}.")
    print(f"Pinned: {mib(torch.ops.softcard.locked_bytes())}.")
    print(f"The card holds {mib(final)}, and its peak was {mib(peak - final)} above that.")
    faults = [f"{name} waits for the card more than once." for name, own in found.items() if own["card_waits"] > 1]
    if written > MOST_WRITES * host_bound + MIB:
        faults.append("Bytes are written to the host more than once.")
    if peak - final > MOST_ABOVE_FINAL:
        faults.append(f"The peak is more than {mib(MOST_ABOVE_FINAL)} above the final size.")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="qwen-image-2.1")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--card-mib", type=int, default=7000)
    parser.add_argument("--ram", default="22GiB", help="the host's budget, of which 75%% may be pinned")
    args = parser.parse_args()
    model = rig.full_size(args.family)
    if "SOFTCARD_HOLLOW" not in os.environ:  # the card is set up as torch is imported
        env = server.environment(args.card_mib, hollow=True, next_diffusers=True) | {"TQDM_DISABLE": "1"}
        os.execve(sys.executable, [sys.executable, *sys.argv], env)
    sys.exit("\n".join(measure(model, args.quantization, args.ram)) or 0)


if __name__ == "__main__":
    main()
