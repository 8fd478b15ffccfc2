"""What the checks and the bookkeeping cost, on the software card and the CPU. It prints ratios from one run."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import rig

os.environ.update(rig.server.environment(card_mib=4000))  # which `import torch` picks up

import diffusers
import make_family
import torch

from lowvram_init import load, load_pipeline
from lowvram_init.checkpoint.checksums import Checksums
from lowvram_init.integrations.module_state import keeps_state, own_hooks
from lowvram_init.offload.request_runner import Job
from lowvram_init.planning.request import Request


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def checksums(export: Path) -> dict[str, float]:
    def load_and_read() -> None:
        for tensor in load(export, device="cpu").state_dict().values():
            tensor.view(-1).view(torch.uint8).max()

    checked, unchecked = [], []
    for _ in range(5):
        checked.append(seconds(load_and_read))
        with mock.patch.object(Checksums, "first_damaged", return_value=None):
            unchecked.append(seconds(load_and_read))
    return {"checked_s": min(checked), "unchecked_s": min(unchecked), "ratio": min(checked) / min(unchecked)}


def bookkeeping(base: Path, blocks: int) -> dict[str, float]:
    folder = shutil.copytree(base, base.with_name(str(blocks)))
    config = diffusers.FluxTransformer2DModel.load_config(base / "transformer")
    dit = diffusers.FluxTransformer2DModel.from_config(config, num_single_layers=blocks, num_attention_heads=1)
    dit.bfloat16().save_pretrained(folder / "transformer")
    loaded = load_pipeline(folder, size="64x64")._lowvram

    def empty_request() -> None:
        with loaded.watch.request():
            loaded.requests.serve(Job(Request(64, 64), keeps_state, own_hooks), lambda: None, lambda: True)

    idle, evictions = statistics.median(seconds(empty_request) for _ in range(21)), []
    for _ in range(3):
        evictions.append(seconds(lambda: loaded.requests.residency.offload(2**60)))
        loaded.requests.finish()
    return {"blocks": blocks, "evict_s": min(evictions), "idle_request_ms": idle * 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", nargs="?", type=Path, help="one exported model, to time its checksums too")
    if export := parser.parse_args().export:
        print(json.dumps(checksums(export)))
    with tempfile.TemporaryDirectory() as scratch:
        base = make_family.write("flux", Path(scratch, "flux"))
        few, many = bookkeeping(base, 30), bookkeeping(base, 300)
    print(json.dumps([few, many, {"evict_ratio": many["evict_s"] / few["evict_s"]}]))


if __name__ == "__main__":
    main()
