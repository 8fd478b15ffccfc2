"""The pipeline part of gpu_checks.py: random weights through `load_pipeline` under memory caps, as a Markdown table.

Each load has a process of its own. It then pays for its own pinned memory, starts with an empty allocator, and can be
stopped at the time limit.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.offload.placeholders import Offloaded
from lowvram_init.system.sizes import MIB, parse_size

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/rig"))

# A name for the table, and its arguments to `load_pipeline`. The time limit cuts from the end.
FORMATS: dict[str, dict[str, Any]] = {
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "int8-convrot": {"quantization": "int8-convrot"},
    "int4": {"quantization": "int4"},
}
WARM_UP_STEPS = 2  # these may compile: the first takes the prompt, and the second reads its cached keys and values
COLUMNS = [
    "Format", "Cap", "Blocks", "Load, s", "Files alone, s", "Streamed blocks", "Step, s", "Step / uncapped",
    "Reserved, MiB", "NVML, MiB", "Latents", "Pixels",
]  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--caps", nargs="+", default=["4GiB", "8GiB", "16GiB"], help="values of the vram option")
    parser.add_argument("--small", action="store_true", help="a pipeline of 0.3 GB at 64x64, for caps near 140MiB")


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    format: str
    cap: str | None
    compiled: bool = False
    cold: bool = False  # the files come from the disk, and not from the page cache

    @property
    def blocks(self) -> str:
        return "compiled" if self.compiled else "eager"

    @property
    def uncapped(self) -> "Case":
        return Case(self.format, None, self.compiled)

    def __str__(self) -> str:
        return f"{self.format} {self.cap or 'uncapped'} {self.blocks}" + (" from disk" if self.cold else "")


@dataclass
class Result:
    load_seconds: float
    disk_speed: float | None  # in bytes a second, for a cold case
    streamed_blocks: int
    blocks: int
    step_seconds: float
    reserved: int
    nvml: int | None
    latents: Tensor
    pixels: Tensor


@dataclass(frozen=True)
class Bench:
    """What every process of a run shares."""

    card: torch.device
    folder: Path
    small: bool

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def files(self) -> list[Path]:
        return sorted(self.model.rglob("*.safetensors"))

    @property
    def side(self) -> int:
        return 64 if self.small else 1024

    @property
    def steps(self) -> int:
        return WARM_UP_STEPS + (1 if self.small else 5)

    def result_file(self, case: Case) -> Path:
        return self.folder / f"{case}.pt"


def write_pipeline(bench: Bench) -> str:
    """Gives the model's name. The weights are drawn on the card: a CPU takes minutes over 15 billion numbers."""
    import diffusers

    if hasattr(diffusers, "QwenImage21Pipeline"):
        import make_pipeline

        make_pipeline.write(bench.model, "medium" if bench.small else "full", device=str(bench.card))
        return "Qwen-Image-2.1"
    import make_family

    shapes = make_family.published_shapes("z-image")
    if bench.small:
        smaller = {"dim": 1024, "n_heads": 8, "n_kv_heads": 8, "n_layers": 6, "cap_feat_dim": 64}
        shapes = {"transformer": shapes["transformer"] | smaller}
    make_family.enlarge(make_family.write("z-image", bench.model), shapes, hollow=False, device=str(bench.card))
    return "Z-Image-Turbo"


def bus_speed(card: torch.device, size: int) -> float:
    """Bytes a second from pinned memory to the card, at the best of a few copies."""
    source = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    target, seconds = torch.empty(size, dtype=torch.uint8, device=card), []
    for _ in range(5):
        torch.accelerator.synchronize()
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - started)
    return size / min(seconds)


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # the kernel keeps pages that are not written yet
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speed(files: list[Path]) -> float:
    """Bytes a second for the largest file, with several reads in flight as in a load. Leaves every file uncached."""
    drop_from_page_cache(files)
    path, chunk = max(files, key=os.path.getsize), 16 * MIB
    with path.open("rb") as file, ThreadPoolExecutor(8) as threads:
        started = time.perf_counter()
        offsets = range(0, path.stat().st_size, chunk)
        size = sum(threads.map(lambda offset: len(os.pread(file.fileno(), chunk, offset)), offsets))
        seconds = time.perf_counter() - started
    drop_from_page_cache([path])
    return size / seconds


def nvml_used(card: torch.device) -> int | None:
    """For the whole card, since containers and WSL hide which process holds what."""
    if card.type != "cuda":
        return None
    try:
        return torch.cuda.device_memory_used(card.index)
    except Exception:  # nvidia-ml-py may be missing, and has error types of its own
        return None


@contextlib.contextmanager
def nvml_peaks(card: torch.device, idle: int | None) -> Iterator[Callable[[], int | None]]:
    """Gives a function for the most that was in use above `idle` since its last call."""
    if idle is None:
        yield lambda: None
        return
    readings, stop = [], threading.Event()

    def sample() -> None:
        while not stop.wait(0.01):
            readings.append(nvml_used(card))

    def take_peak() -> int:
        peak = max(filter(None, [*readings, nvml_used(card)]), default=idle)
        readings.clear()
        return peak - idle

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield take_peak
    finally:
        stop.set()
        thread.join()


class Steps:
    """A pipeline's callback at the end of each step."""

    def __init__(self, count: int, blocks: list[nn.Module]) -> None:
        self.count, self.blocks = count, blocks
        self.ends: dict[int, float] = {}  # by step, so that a second try at the request replaces the first
        self.streamed = 0
        self.latents = torch.empty(0)

    def __call__(self, pipeline: Any, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        torch.accelerator.synchronize()
        self.ends[step] = time.perf_counter()
        if step == self.count - 1:
            self.streamed = sum(any(isinstance(p, Offloaded) for p in block.parameters()) for block in self.blocks)
            self.latents = tensors["latents"].cpu()
        return tensors

    @property
    def seconds(self) -> float:
        return statistics.median(self.ends[step] - self.ends[step - 1] for step in range(WARM_UP_STEPS, self.count))


def generate(pipeline: Any, side: int, steps: Steps) -> Tensor:
    unguided = {"guidance_scale": 0.0} if type(pipeline).__name__ == "ZImagePipeline" else {}  # as Turbo is run
    pipeline.set_progress_bar_config(disable=True)
    output = pipeline(
        prompt="a red fox in snow", height=side, width=side, num_inference_steps=steps.count, output_type="np",
        generator=torch.Generator().manual_seed(0), callback_on_step_end=steps, **unguided,
    )  # fmt: skip
    return torch.from_numpy(output.images[0])


def measure(bench: Bench, cases: list[Case], nvml_idle: int | None) -> None:
    """One load, then a request for each case. Each result is saved at once, in case the process is stopped."""
    import diffusers

    from lowvram_init import load_pipeline

    first, size = cases[0], f"{bench.side}x{bench.side}"
    # Imports and the card's context are no part of a load's time.
    getattr(diffusers, diffusers.DiffusionPipeline.load_config(bench.model)["_class_name"])
    torch.zeros(1, device=bench.card)
    disk = disk_speed(bench.files) if first.cold else None
    with nvml_peaks(bench.card, nvml_idle) as nvml_peak:
        started = time.perf_counter()
        pipeline = load_pipeline(bench.model, vram=first.cap, size=size, **FORMATS[first.format])
        torch.accelerator.synchronize()
        load_seconds = time.perf_counter() - started
        dit = pipeline.transformer
        blocks = [module for module in dit.modules() if type(module).__name__ in dit._repeated_blocks]
        backend = "inductor" if bench.card.type == "cuda" else "aot_eager"
        for case in cases:
            if case.compiled:
                for block in blocks:  # as the server does it, with the hooks outside the graph
                    block.forward = torch.compile(block.forward, backend=backend, dynamic=True)
            steps = Steps(bench.steps, blocks)
            pixels = generate(pipeline, bench.side, steps)
            result = Result(
                load_seconds, disk, steps.streamed, len(blocks), steps.seconds,
                torch.accelerator.max_memory_reserved(), nvml_peak(), steps.latents, pixels,
            )  # fmt: skip
            partial = bench.folder / "partial.pt"
            torch.save(vars(result), partial)
            partial.rename(bench.result_file(case))
            torch.accelerator.reset_peak_memory_stats()


def plan_loads(formats: list[str], caps: list[str]) -> list[list[Case]]:
    """The cases, grouped by the load that they share. Only one load is from disk, since that may take minutes."""
    loads = []
    for format in formats:
        for cap in (None, *caps):
            cold = (format, cap) == (formats[0], caps[-1])
            loads.append([Case(format, cap, cold=cold), Case(format, cap, compiled=True)])
    return loads


def measure_in_child(bench: Bench, cases: list[Case], deadline: float) -> int | None:
    """The child's exit status, or None if the time ran out."""
    if time.monotonic() >= deadline:
        return None
    child = multiprocessing.get_context("spawn").Process(target=measure, args=(bench, cases, nvml_used(bench.card)))
    child.start()
    child.join(deadline - time.monotonic())
    status = child.exitcode
    child.kill()
    child.join()
    return status


def find_faults(case: Case, result: Result, uncapped: Result | None) -> list[str]:
    """Pixels may differ with no fault: a small card decodes in tiles, and cuDNN picks its engine by free memory."""
    faults = []
    if not (result.latents.isfinite().all() and result.pixels.isfinite().all() and result.pixels.std() > 0):
        faults.append(f"{case} gave a blank or non-finite output")
    if uncapped is not None and not torch.equal(result.latents, uncapped.latents):
        faults.append(f"{case} gave other latents than {case.uncapped}")
    if case.cap is not None and result.reserved > parse_size(case.cap, "--caps"):
        faults.append(f"{case} reserved more than its cap")
    return faults


def difference(found: Tensor, expected: Tensor) -> str:
    if torch.equal(found, expected):
        return "equal"
    return f"{(found.float() - expected.float()).norm() / expected.float().norm():.2%} off"


def table_row(case: Case, result: Result, uncapped: Result | None, file_bytes: int, bus: float) -> list[str]:
    load = ["-", "-"]  # a compiled case shares the eager one's load
    if not case.compiled:
        source, speed = ("disk", result.disk_speed) if result.disk_speed else ("bus", bus)
        load = [f"{result.load_seconds:.1f}", f"{file_bytes / speed:.1f} ({source})"]
    ratio = latents = pixels = "-"
    if uncapped is not None:
        ratio = f"{result.step_seconds / uncapped.step_seconds:.2f}"
        latents, pixels = difference(result.latents, uncapped.latents), difference(result.pixels, uncapped.pixels)
    peaks = ["-" if size is None else f"{size // MIB:,}" for size in (result.reserved, result.nvml)]
    step = [f"{result.streamed_blocks} of {result.blocks}", f"{result.step_seconds:.3f}", ratio]
    return [case.format, case.cap or "none", case.blocks, *load, *step, *peaks, latents, pixels]


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [COLUMNS, ["---"] * len(COLUMNS), *rows])


def run(card: torch.device, args: argparse.Namespace, deadline: float) -> str:
    """Prints the table, and raises if a row is at fault. `deadline` is on the monotonic clock."""
    for cap in args.caps:
        parse_size(cap, "--caps")
    if time.monotonic() >= deadline:
        raise TimeoutError("no time is left for any row")
    results: dict[Case, Result] = {}
    rows, faults, left_out = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        bench, started = Bench(card, Path(folder), args.small), time.monotonic()
        name = write_pipeline(bench)
        file_bytes = sum(path.stat().st_size for path in bench.files)
        print(f"Wrote {file_bytes / 1e9:.1f} GB in {time.monotonic() - started:.0f} s.", flush=True)
        bus = bus_speed(card, (16 if args.small else 512) * MIB)
        gc.collect()
        torch.accelerator.empty_cache()
        for cases in plan_loads(args.formats, args.caps):
            status = measure_in_child(bench, cases, deadline)
            for case in cases:
                if bench.result_file(case).exists():
                    uncapped = results.get(case.uncapped)
                    result = results[case] = Result(**torch.load(bench.result_file(case)))
                    rows.append(table_row(case, result, uncapped, file_bytes, bus))
                    faults += find_faults(case, result, uncapped)
                    print(f"Measured {case}: {', '.join(rows[-1][3:])}", flush=True)  # in case we are stopped too
                elif status is None:
                    left_out.append(str(case))
                else:
                    faults.append(f"{case} ended with status {status}")

    disk = next((f"{r.disk_speed / 1e9:.2f} GB/s" for r in results.values() if r.disk_speed), "not measured")
    print(f"\n{name}{', scaled down' if args.small else ''}, {bench.side}x{bench.side}, with random weights.")
    print(f"Files: {file_bytes / 1e9:.1f} GB. Disk: {disk}. Bus, from pinned memory: {bus / 1e9:.1f} GB/s.")
    print('"Files alone" is their size over that speed. Loads that name the bus read from the page cache.')
    print(f"\n{markdown(rows)}\n", flush=True)
    if left_out:
        print(f"Left out for lack of time: {', '.join(left_out)}.\n", flush=True)
    if faults or not rows:
        raise AssertionError("; ".join(faults) or "the time ran out before the first row")
    return f"{len(rows)} of {len(rows) + len(left_out)} rows"
