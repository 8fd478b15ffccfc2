"""How fast blocks stream from a cold file, as a ratio to a plain multi-threaded read of it in the same run.

A pass calls blocks that compute nothing, so it is the readers, the ring and the copies that are timed. With no GPU it
runs on the software card, whose copies take the CPU's time. SOFTCARD_HOLLOW=1 leaves those out, as a GPU's DMA would.
"""

import argparse
import functools
import json
import mmap
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import server

if not Path("/dev/nvidiactl").exists():
    os.environ.update(server.environment(card_mib=4000))  # `import torch` picks it up.

import torch
from safetensors.torch import save_file
from torch import nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.state import HeldTensor, OffloadGroup
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

TARGET = 0.8
PLAIN_THREADS = (4, 8)
PLAIN_READ = 8 * MIB


def write_blocks(path: Path, blocks: int, block_mib: int) -> None:
    """Each block has eight matrices, and two small tensors beside each, as scales and biases are."""
    sizes = {"weight": block_mib * MIB // 16, "scale": 6_146, "bias": 3_073}
    noise = torch.randn(max(sizes.values())).bfloat16()
    names = [(f"{block}.{layer}_{kind}", kind) for block in range(blocks) for layer in range(8) for kind in sizes]
    save_file({name: noise[: sizes[kind]].clone() for name, kind in names}, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # Dirty pages cannot be dropped.


def streamed_blocks(path: Path, blocks: int, device: torch.device) -> Residency:
    stored, groups = open_checkpoint(Location(Repository(path.parent))), []
    for block in range(blocks):
        own = [tensor for name, tensor in stored.items() if name.startswith(f"{block}.")]
        held = [HeldTensor(nn.Parameter(tensor.map(), requires_grad=False), tensor) for tensor in own]
        groups.append(OffloadGroup(str(block), [nn.Identity()], held, device))
    return Residency([groups], groups, Prefetcher(device), host_spare=0)


def stream(residency: Residency, device: torch.device, direct: bool) -> None:
    for group in residency.groups:
        group.direct = direct
    for group in residency.groups:
        group.modules[0](0)
    devices.synchronize(device)


def read_plainly(path: Path, buffers: list[mmap.mmap], direct: bool) -> None:
    """One thread for each buffer, each taking the next range of the file."""
    descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    offsets = iter(range(0, path.stat().st_size, PLAIN_READ))

    def read(buffer: mmap.mmap) -> None:
        for offset in offsets:
            os.preadv(descriptor, [buffer], offset)

    with ThreadPoolExecutor(len(buffers)) as pool:
        list(pool.map(read, buffers))
    os.close(descriptor)


def cold_speed(path: Path, work: Callable[[], None]) -> float:
    """In MiB a second."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    work()
    return path.stat().st_size / MIB / (time.perf_counter() - started)


def plain_buffers(huge_pages: bool) -> list[mmap.mmap]:
    buffers = [mmap.mmap(-1, PLAIN_READ, flags=mmap.MAP_PRIVATE) for _ in range(max(PLAIN_THREADS))]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        buffer.write(bytes(PLAIN_READ))
    return buffers


def compare(path: Path, residency: Residency, device: torch.device, direct: bool, rounds: int) -> dict[str, float]:
    """Each round runs all in a random order. `ratio` is the median against the plain read that did best overall.

    A direct read into scattered pages takes more requests to the disk, so the plain read is tried on both page sizes.
    """
    works = {"streamed": functools.partial(stream, residency, device, direct)}
    works["streamed"]()  # The first pass allocates the ring and starts the threads.
    for pages in ("small", "huge"):
        buffers = plain_buffers(huge_pages=pages == "huge")
        for count in PLAIN_THREADS:
            works[f"{count}_threads_{pages}_pages"] = functools.partial(read_plainly, path, buffers[:count], direct)
    speeds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name in random.sample(list(works), len(works)):
            speeds[name].append(cold_speed(path, works[name]))
    medians = {f"{name}_mib_s": round(statistics.median(own)) for name, own in speeds.items()}
    ours = speeds.pop("streamed")
    best = max(speeds.values(), key=statistics.median)
    ratios = [round(own / other, 2) for own, other in zip(ours, best, strict=True)]
    return {**medians, "ratio": statistics.median(ratios), "least_ratio": min(ratios), "greatest_ratio": max(ratios)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--block-mib", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    device = devices.resolve(None)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path = Path(folder, "model.safetensors")
        write_blocks(path, arguments.blocks, arguments.block_mib)
        residency = streamed_blocks(path, arguments.blocks, device)
        results = {
            name: compare(path, residency, device, direct, arguments.rounds)
            for name, direct in {"buffered": False, "direct": True}.items()
        }
    print(json.dumps({"device": devices.name(device), **results}, indent=2))
    if any(result["ratio"] < TARGET for result in results.values()):
        sys.exit(f"A pass read at under {TARGET:.0%} of the plain read's speed.")


if __name__ == "__main__":
    main()
