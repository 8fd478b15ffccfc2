"""One denoising step of FLUX's single blocks, beside diffusers and beside comfy-kitchen called directly.

It writes the DiT with random weights, as a Q4_K GGUF and as ComfyUI's rotated int8, and runs each file eagerly in the
same pipeline. On a GPU the DiT has FLUX's width, the files take 5 GB in TMPDIR, and the seconds are held to the
targets. With no GPU a small DiT runs on the software card, which gives launches and bytes. The exit status is 1 where
a target is missed, or where two runs of one file disagree.
"""

# ruff: noqa: E402
import argparse
import contextlib
import functools
import gc
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "scripts", "tests", "tests/rig")]

import torch

if __name__ == "__main__" and not torch.accelerator.is_available():
    import softcard

    os.environ.setdefault("SOFTCARD_MIB", "4000")
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "softcard-build")))
    softcard.install()

import comfy_kitchen
import diffusers
import gguf
import launches
import make_family
import makers
import numpy as np
from accelerate import init_empty_weights
from checkpoints import relative_error
from gpu_pipeline import bus_speed
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from weights import random_tensor

from lowvram_init import load_pipeline
from lowvram_init.offload.placeholders import Offloaded
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

MOST_OVER_KITCHEN = 1.05
LEAST_OVER_DIFFUSERS = 1.5
MOST_OVER_STREAMING_FLOOR = 1.1
LARGEST_DISAGREEMENT = 0.05  # of the latents; one side may round its activations to 8 bits


@dataclass(frozen=True)
class Size:
    heads: int  # of 128 channels
    blocks: int
    side: int  # of the image
    prompt_tokens: int
    vram: int  # under which most blocks stream
    steps: int  # that are timed, after a request's first
    requests: int  # that are timed, after one that warms up; the fastest counts


FULL = Size(heads=24, blocks=24, side=1024, prompt_tokens=512, vram=1536 * MIB, steps=8, requests=3)
SMALL = Size(heads=4, blocks=6, side=32, prompt_tokens=4, vram=40 * MIB, steps=1, requests=1)


@dataclass(frozen=True)
class Step:
    seconds: float
    count: launches.Count | None  # None on a GPU, where compiled kernels would not be seen
    streamed_bytes: int  # of our blocks that are off the card between steps
    latents: Tensor


class Bench:
    """Writes the files into `folder`, and makes a pipeline from them in each of the ways that are compared."""

    def __init__(self, folder: Path, size: Size, card: torch.device) -> None:
        self.size, self.card = size, card
        self.model = make_family.write("flux", folder / "flux")
        self.gguf, self.int8 = folder / "dit.gguf", folder / "dit.safetensors"
        self.config = diffusers.FluxTransformer2DModel.load_config(self.model / "transformer")
        self.config |= {"num_layers": 0, "num_single_layers": size.blocks, "num_attention_heads": size.heads}
        make_family.enlarge(self.model, {"transformer": self.config}, hollow=True)
        self._write_files()

    def _empty_dit(self) -> nn.Module:
        with init_empty_weights():
            return diffusers.FluxTransformer2DModel.from_config(self.config).eval()

    def _write_files(self) -> None:
        """The blocks' matrices of one shape get the same values, since quantizing them all would take minutes."""
        layout, arguments, comfy_config = makers.COMFY["int8-convrot"]

        @functools.cache
        def quantized(shape: torch.Size) -> tuple[np.ndarray, dict[str, Tensor]]:
            weight = random_tensor("weight", shape, "cpu").float()
            blocks = makers.gguf_blocks(weight, "Q4_K", np.random.default_rng(0))
            return blocks, layout.state_dict_tensors(*layout.quantize(weight, **arguments))

        writer, tensors = gguf.GGUFWriter(self.gguf, "flux"), {}
        for name, empty in self._empty_dit().state_dict().items():
            if "blocks" in name and empty.dim() == 2:
                blocks, parts = quantized(empty.shape)
                writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
                tensors |= {name + end: part.clone() for end, part in parts.items()}
                tensors[name.removesuffix("weight") + "comfy_quant"] = makers.json_tensor(comfy_config)
            else:
                tensors[name] = random_tensor(name, empty.shape, "cpu")
                writer.add_tensor(name, tensors[name].float().numpy())
        save_file(tensors, self.int8)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def ours(self, file: Path, vram: int | None = None) -> Any:
        size = f"{self.size.side}x{self.size.side}"
        return load_pipeline(self.model, transformer=file, device=self.card, size=size, vram=vram)

    def diffusers_gguf(self, offloads: bool = False) -> Any:
        dit = diffusers.FluxTransformer2DModel.from_single_file(
            str(self.gguf),
            config=str(self.model / "transformer"),
            quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
            dtype=torch.bfloat16,
        )
        if offloads:
            # diffusers has streams only on CUDA.
            dit.enable_group_offload(self.card, num_blocks_per_group=1, use_stream=self.card.type == "cuda")
        return self._stock_pipeline(dit)

    def kitchen(self) -> Any:
        dit, tensors = self._empty_dit(), load_file(self.int8)
        for path in [name.removesuffix(".comfy_quant") for name in tensors if name.endswith(".comfy_quant")]:
            dit.set_submodule(path, KitchenLinear(tensors[f"{path}.weight"], tensors[f"{path}.weight_scale"]))
            del tensors[f"{path}.comfy_quant"]
        dit.load_state_dict(tensors, assign=True)
        return self._stock_pipeline(dit)

    def _stock_pipeline(self, dit: nn.Module) -> Any:
        pipeline = diffusers.FluxPipeline.from_pretrained(self.model, transformer=dit, dtype=torch.bfloat16)
        return pipeline.to(self.card)


class KitchenLinear(nn.Module):
    """One call of comfy-kitchen on the stored tensors, with nothing around it."""

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", torch.empty(len(weight)))

    def forward(self, x: Tensor) -> Tensor:
        return comfy_kitchen.int8_linear(x, self.weight, self.weight_scale, self.bias, x.dtype, convrot=True)


@contextlib.contextmanager
def stopwatch() -> Iterator[list[float]]:
    seconds: list[float] = []
    torch.accelerator.synchronize()
    started = time.perf_counter()
    yield seconds
    torch.accelerator.synchronize()
    seconds.append(time.perf_counter() - started)


def request(pipeline: Any, size: Size, steps: int, meter: Callable[[], Any]) -> tuple[Any, int, Tensor]:
    """Gives what `meter` yields around `steps` steps that follow a first, the bytes that stream, and the latents."""
    measured, streamed = None, 0

    def after_step(pipeline: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        nonlocal measured, streamed
        if index == 0:
            measured = metering.enter_context(meter())
        if index == steps:
            metering.close()
            streamed = sum(p.nbytes for p in pipeline.transformer.parameters() if isinstance(p, Offloaded))
        return tensors

    with contextlib.ExitStack() as metering:
        latents = pipeline(
            prompt="a fox",
            width=size.side,
            height=size.side,
            max_sequence_length=size.prompt_tokens,
            num_inference_steps=steps + 1,
            generator=torch.Generator().manual_seed(0),
            callback_on_step_end=after_step,
            output_type="latent",
        ).images
    return measured, streamed, latents.float().cpu()


def measure(pipeline: Any, size: Size, counts: bool) -> Step:
    pipeline.set_progress_bar_config(disable=True)
    count, _, _ = request(pipeline, size, 1, launches.counted if counts else contextlib.nullcontext)
    timed = [request(pipeline, size, size.steps, stopwatch) for _ in range(size.requests)]
    [seconds], streamed, latents = min(timed, key=lambda result: result[0])
    return Step(seconds / size.steps, count, streamed, latents)


def measure_all(bench: Bench, counts: bool) -> dict[str, Step]:
    """The others run first, before one of our pipelines has capped the allocator."""
    makes = {
        "int8, comfy-kitchen": bench.kitchen,
        "GGUF, diffusers": bench.diffusers_gguf,
        "GGUF, diffusers' group offloading": lambda: bench.diffusers_gguf(offloads=True),
        "int8, resident": lambda: bench.ours(bench.int8),
        "GGUF, resident": lambda: bench.ours(bench.gguf),
        "int8, streamed": lambda: bench.ours(bench.int8, bench.size.vram),
        "GGUF, streamed": lambda: bench.ours(bench.gguf, bench.size.vram),
    }
    steps = {}
    for name, make in makes.items():
        steps[name] = measure(make(), bench.size, counts)
        gc.collect()
        torch.accelerator.empty_cache()
    return steps


def table(steps: dict[str, Step]) -> str:
    lines = ["| Step | Launches | Bytes, MiB | Streamed, MiB | Seconds |", "|---|---:|---:|---:|---:|"]
    for name, step in sorted(steps.items()):
        launched = f"{step.count.launches:,} | {step.count.bytes / MIB:,.0f}" if step.count else "- | -"
        streamed = f"{step.streamed_bytes / MIB:,.0f}" if step.streamed_bytes else "-"
        lines.append(f"| {name} | {launched} | {streamed} | {step.seconds:.3f} |")
    return "\n".join(lines)


def find_faults(steps: dict[str, Step]) -> Iterator[str]:
    """What would make the comparison meaningless."""
    for name, step in steps.items():
        resident = steps[name.partition(",")[0] + ", resident"]
        error = relative_error(step.latents, resident.latents)
        if not error <= LARGEST_DISAGREEMENT:
            yield f"{name}: its latents differ from our resident ones by {error:.1%}"
        if name.endswith("streamed") != bool(step.streamed_bytes):
            yield f"{name}: {step.streamed_bytes / MIB:,.0f} MiB of blocks streamed"


def judge(steps: dict[str, Step], bytes_per_second: float) -> Iterator[tuple[bool, str]]:
    """For each target, whether it is met, and the figure."""
    ratio = steps["int8, resident"].seconds / steps["int8, comfy-kitchen"].seconds
    yield ratio <= MOST_OVER_KITCHEN, f"int8 takes {ratio:.2f} of comfy-kitchen's time (at most {MOST_OVER_KITCHEN})"
    ratio = steps["GGUF, diffusers"].seconds / steps["GGUF, resident"].seconds
    yield ratio >= LEAST_OVER_DIFFUSERS, f"GGUF has {ratio:.2f} of diffusers' speed (at least {LEAST_OVER_DIFFUSERS})"
    for format in ("int8", "GGUF"):
        streamed = steps[f"{format}, streamed"]
        arithmetic, transfer = steps[f"{format}, resident"].seconds, streamed.streamed_bytes / bytes_per_second
        ratio = streamed.seconds / max(arithmetic, transfer)
        floor = f"the longer of its arithmetic, {arithmetic:.3f} s, and its transfer, {transfer:.3f} s"
        figure = f"streamed {format} takes {ratio:.2f} of {floor} (at most {MOST_OVER_STREAMING_FLOOR})"
        yield ratio <= MOST_OVER_STREAMING_FLOOR, figure


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the small DiT on a GPU too; its seconds are not judged")
    card = devices.resolve(None)
    is_gpu = card.type == "cuda"
    size = SMALL if parser.parse_args(arguments).small or not is_gpu else FULL
    print(f"{devices.name(card)}: {size.blocks} blocks of width {128 * size.heads:,}, {size.side}x{size.side}")
    speed = bus_speed(card, 256 * MIB if size is FULL else MIB)
    with tempfile.TemporaryDirectory() as folder:
        steps = measure_all(Bench(Path(folder), size, card), counts=not is_gpu)
    print(table(steps))
    faults = list(find_faults(steps))
    if is_gpu and not comfy_kitchen.list_backends()["cuda"]["available"]:
        faults.append("comfy-kitchen has no CUDA backend here, so its seconds are those of its fallback")
    for is_met, figure in judge(steps, speed):
        if size is SMALL:
            print(f"Not judged, at this size or with no GPU: {figure}")
        elif is_met:
            print(f"Met: {figure}")
        else:
            faults.append(figure)
    for fault in faults:
        print(f"Missed: {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    sys.exit(main())
