"""Every check that needs a card: kernels, their speed, streams, and the load peak under a memory cap.

It needs torch 2.11, safetensors, tqdm, xxhash and platformdirs, and neither vLLM nor an install of this package. Where
diffusers imports, it also measures a full-size pipeline with random weights, which takes 31 GB in TMPDIR. With gguf
and comfy-kitchen too, it times a step beside theirs.
"""

import argparse
import dataclasses
import gc
import importlib.util
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpu_pipeline
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.cli.probes.kernel_speed import relative_speed
from lowvram_init.integrations import kernels  # noqa: F401 - it registers vLLM's kernels
from lowvram_init.loading.model_loader import Loader, LoadResult
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.model.assembly import BuildContext, Built, assemble
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import WeightSlice
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options
from lowvram_init.quant.check import find_fault
from lowvram_init.quant.choice import candidates, choose_kernels, on_device
from lowvram_init.quant.formats import FORMATS, FP8
from lowvram_init.quant.formats.ggml import Ggml
from lowvram_init.quant.formats.nvfp4 import Nvfp4
from lowvram_init.quant.kernels import LayerShape
from lowvram_init.system import allocator
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB, mib

BLOCKS = 12


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


class Stack(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(BLOCKS))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class Checks:
    def __init__(self, card: torch.device, width: int, folder: Path) -> None:
        self.card, self.width, self.folder = card, width, folder
        torch.manual_seed(0)
        with torch.device(card):
            blocks = [Block(width).bfloat16().cpu() for _ in range(BLOCKS)]
        save_file(nn.ModuleDict({"blocks": nn.ModuleList(blocks)}).state_dict(), folder / "model.safetensors")
        self.quantized_bytes = BLOCKS * 6 * width**2
        sides = ((3 * width, width), (width, 3 * width), (width, width))
        self.shapes = [LayerShape(*side, bias, torch.bfloat16, True) for side in sides for bias in (False, True)]
        self.in_vllm = importlib.util.find_spec("vllm") is not None
        fitted = (format.fitted(width) for format in (*FORMATS.values(), Ggml("Q4_K"), Nvfp4()))
        formats = [format for format in fitted if format is not None]
        known = [kernel for format in formats for kernel in on_device(candidates(format, "w8a8", self.in_vllm), card)]
        self.kernels = [kernel for kernel in known if kernel.why_not(self.shapes[0], card) is None]

    def load(self, format: str, device: torch.device, mode: Mode, **options: object) -> tuple[nn.Module, LoadResult]:
        checkpoints = CheckpointSet(Repository(self.folder))

        def parts(context: BuildContext) -> Built:
            with context.skeleton.building():
                stack = Stack(self.width).bfloat16()
            for name, stored in checkpoints.open(checkpoints.repository, "").items():
                context.skeleton.route(stack.get_parameter(name), [WeightSlice.whole(stored)])
            return Built([("transformer", Role.DIT, stack)])

        model = dataclasses.replace(assemble(checkpoints, parts), is_pipeline=mode is Mode.FIT, in_vllm=self.in_vllm)
        loader = Loader(model, Options.parse(options, format), RuntimeConfig(device, mode))
        return model.components[0].module, loader.execute(loader.plan())

    def kernels_match_the_reference(self) -> str:
        found = ((kernel, find_fault(kernel, shape, self.card)) for kernel in self.kernels for shape in self.shapes)
        faults = [f"{kernel.format.name} {kernel.label}: {fault}" for kernel, fault in found if fault]
        require(not faults, "; ".join(faults))
        started = time.perf_counter()
        tried = on_device(candidates(FP8, None, self.in_vllm), self.card)
        default = {kernel.name for kernel in choose_kernels(tried, self.shapes, self.card).values()}
        seconds = time.perf_counter() - started
        return f"{len(self.kernels)} kernels; fp8's start-up check chose {', '.join(default)} in {seconds:.1f} s"

    def kernel_speed_against_bf16(self) -> str:
        sound = [kernel for kernel in self.kernels if not find_fault(kernel, self.shapes[0], self.card)]
        return ", ".join(
            f"{k.format.name} {k.label} {relative_speed(k, self.shapes[0], self.card):.2f}x" for k in sound
        )

    def load_peak_under_a_cap(self) -> str:
        lines = []
        for format in FORMATS:
            gc.collect()
            allocator.release_cache(self.card)
            torch.accelerator.reset_peak_memory_stats(self.card)
            held = allocator.allocated(self.card)
            cap = allocator.Cap(self.card)
            cap.set(held + self.quantized_bytes + 384 * MIB)
            try:
                stack, loaded = self.load(format, self.card, Mode.WHOLE)
            finally:
                cap.lift()
            above = torch.accelerator.max_memory_allocated(self.card) - allocator.allocated(self.card)
            require(above <= 256 * MIB, f"{format} peaked {mib(above)} above its final size")
            expected = self.load(format, devices.CPU, Mode.WHOLE)[0].state_dict()
            state = {name: tensor.cpu() for name, tensor in stack.state_dict().items() if tensor.dtype == torch.int8}
            differing = max(float((codes != expected[name]).float().mean()) for name, codes in state.items())
            if format in ("int8", "fp8"):
                same = all(torch.equal(tensor.cpu(), expected[name]) for name, tensor in stack.state_dict().items())
            else:  # a rotation sums in the device's own order, which can tip a rounding
                same = differing < 0.01
            require(same, f"the card and the CPU quantize to different {format} bits, {differing:.2%} of the codes")
            lines.append(f"{format} {mib(above)} above its final size, in {loaded.report.seconds:.1f} s")
            del stack, loaded
        return "; ".join(lines)

    def streamed_equals_resident(self) -> str:
        """With few tokens the copies lag behind the kernels, and with many they run ahead: both orders can race."""
        inputs = [torch.randn(1, rows, self.width).bfloat16().to(self.card) for rows in (1, self.width)]
        for format in FORMATS:
            stack, loaded = self.load(format, self.card, Mode.FIT)
            assert loaded.requests is not None
            residency, expected = loaded.requests.residency, [stack(x) for x in inputs]
            require(residency.offload(self.quantized_bytes), "no block left the card")
            for state in ("pageable", "pinned", "back on the card"):
                outputs = [stack(x) for x in 3 * inputs]
                same = all(bool((a == b).all()) for a, b in zip(outputs, 3 * expected, strict=True))
                require(same, f"{format} blocks that are {state} give other outputs")
                if state == "pageable":
                    require(all(group.pin() for group in residency.groups if group.offloaded), "pinning failed")
                else:
                    residency.onload()
            loaded.cap.lift()
        return "pageable, pinned and restored blocks"

    def streamed_blocks_compile(self) -> str:
        backend = "inductor" if self.card.type == "cuda" else "aot_eager"
        x = torch.randn(1, 256, self.width).bfloat16().to(self.card)
        for format in FORMATS:
            stack, loaded = self.load(format, self.card, Mode.FIT)
            assert loaded.requests is not None
            eager = stack(x).float()
            torch.compiler.reset()
            for block in stack.blocks:
                block.forward = torch.compile(block.forward, backend=backend, fullgraph=True, dynamic=True)
            resident = stack(x)
            require((resident - eager).norm() < 0.1 * eager.norm(), f"compiling changes {format}'s output")
            loaded.requests.residency.offload(self.quantized_bytes)
            require((stack(x) == resident).all(), f"compiled {format} blocks give other outputs when streamed")
            loaded.cap.lift()
        return backend


def passes(name: str, step: Callable[[], str]) -> bool:
    try:
        print(f"ok    {name}: {step()}", flush=True)
    except Exception as error:  # time on a card is scarce, so the other checks still run
        traceback.print_exc()
        print(f"FAIL  {name}: {error}", flush=True)
        return False
    return True


def check_layers(card: torch.device, width: int) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checks = Checks(card, width, Path(folder))
        steps: list[Callable[[], str]] = [checks.kernels_match_the_reference, checks.kernel_speed_against_bf16]
        steps += [checks.load_peak_under_a_cap, checks.streamed_equals_resident, checks.streamed_blocks_compile]
        return [passes(step.__name__, step) for step in steps]


def can_run(part: str, libraries: list[str]) -> bool:
    try:
        for library in libraries:
            importlib.import_module(library)
    except ImportError as error:
        print(f"skip  {part}: a library does not import ({error})")
        return False
    return True


def check_pipeline(card: torch.device, args: argparse.Namespace, deadline: float) -> list[bool]:
    if not can_run("pipeline", ["diffusers"]):
        return [False] if args.only else []
    return [passes("pipeline", lambda: gpu_pipeline.run(card, args, deadline))]


def check_step(args: argparse.Namespace) -> list[bool]:
    def benchmark() -> str:
        script = Path(__file__).resolve().parents[1] / "benchmarks/step.py"
        subprocess.run([sys.executable, script, *["--small"] * args.small], check=True)
        return "the table is above"

    if not can_run("step", ["diffusers", "gguf", "comfy_kitchen"]):
        return [False] if args.only else []
    return [passes("step", benchmark)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["layers", "step", "pipeline"], help="run one of the three parts")
    parser.add_argument("--width", type=int, default=4096, help="of the test layers; the default is Qwen-Image-2.1's")
    parser.add_argument("--seconds", type=float, default=450, help="from the start; later pipeline rows are left out")
    gpu_pipeline.add_arguments(parser)
    args = parser.parse_args()
    deadline, card = time.monotonic() + args.seconds, devices.find_card()
    if card is None:
        sys.exit("PyTorch finds no card here.")
    print(f"{devices.name(card)}, capability {devices.capability(card)}, torch {torch.__version__}", flush=True)
    verdicts = []
    if args.only in (None, "layers"):
        verdicts += check_layers(card, args.width)
    if args.only in (None, "step"):
        verdicts += check_step(args)
    if args.only in (None, "pipeline"):
        verdicts += check_pipeline(card, args, deadline)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
