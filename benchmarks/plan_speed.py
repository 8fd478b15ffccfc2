"""Time `lowvram plan` of the full-size Qwen-Image-2.1 against importing the backend's pipeline module."""

import json
import os
import subprocess
import sys
import tempfile
import time

import rig
from rig import server

PIPELINE = "vllm_omni.diffusion.models.qwen_image_21.pipeline_qwen_image_21"
FIRST = ["--compare"]
LATER = (
    ["--compare"],
    ["--card", "RTX 3060", "-q", "auto"],
    ["--card", "24GB", "-q", "fp8"],
    ["--vram", "8GiB", "-q", "int4"],
)
MOST_FIRST, MOST_LATER = 1.3, 0.1


def timed(command: list[str], cache: str) -> tuple[float, str]:
    env = server.environment() | {"XDG_CACHE_HOME": cache}
    started = time.perf_counter()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def main() -> int:
    plan = ["lowvram", "plan", os.fspath(rig.full_size("qwen-image-2.1")), "--ram", "22GiB", "--json"]
    with tempfile.TemporaryDirectory() as cache:
        # The faster of two, so that the first one warms the page cache for all.
        importing = min(timed([sys.executable, "-c", f"import {PIPELINE}"], cache)[0] for _ in range(2))
        first, _ = timed(plan + FIRST, cache)
        print(f"Import: {importing:.1f} s. First plan {' '.join(FIRST)}: {first / importing:.2f} of that.")
        failed = first > MOST_FIRST * importing
        for flags in LATER:
            seconds, later = timed(plan + flags, cache)
            with tempfile.TemporaryDirectory() as empty:
                is_same = json.loads(later) == json.loads(timed(plan + flags, empty)[1])
            print(f"Later plan {' '.join(flags)}: {seconds / importing:.3f}, {'the same' if is_same else 'OTHER'} JSON")
            failed |= seconds > MOST_LATER * importing or not is_same
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
