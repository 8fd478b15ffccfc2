"""Compare the activation estimates with measured peaks, for each family at its published size on the software card.

The formula's estimate of each phase must be within 25% of its allocated peak. After one request, the corrected estimate
must be within 10% at another size. The reserved peak, with the cache of a roomy card in it, is shown too.
A family takes a minute or two.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import rig
import torch
from PIL import Image
from rig import server

from lowvram_init.planning.request import Phase, Request
from lowvram_init.system.sizes import MIB

PEAKS = rig.ROOT / "tests/planning/measured_peaks.json"
CARD_MIB = 200_000  # every weight stays, and no saver is needed
FIRST, CORRECTED = 0.25, 0.10
PLAIN = (Request(1024, 1024), Request(768, 768))
GUIDED = tuple(dataclasses.replace(request, guided=True) for request in PLAIN)
# The second request of each is the one whose corrected estimate is judged.
CASES = {
    "qwen-image-2.1": PLAIN,
    "qwen-image-2.1-guided": GUIDED,
    "qwen-image-2.1-edit": (Request(1248, 832, references=1), Request(1248, 832, references=4)),
    "qwen-image": PLAIN,
    "z-image": GUIDED,
    "flux": PLAIN,
    "klein": PLAIN,
    "sd3": PLAIN,
    "wan": (Request(832, 480, 81), Request(640, 384, 49)),
    "sdxl": GUIDED,
}
# The rig's tokenizers make a token of each character. With the template, these make the formula's 256.
PROMPT_LENGTHS = {"qwen-image-2.1": 184, "qwen-image": 94}

Send = Callable[[Request, str], object]


class Meter:
    """Each phase's peaks above the request's start. It shares no code with the product's own measuring."""

    def __init__(self, components: dict[str, Any]) -> None:
        self._phase: Phase | None = None
        self._peaks: dict[Phase, tuple[int, int]] = {}
        for name, component in components.items():
            phase = Phase.DECODE if "vae" in name else Phase.ENCODE if "encoder" in name else Phase.DENOISE
            for module in component.modules() if isinstance(component, torch.nn.Module) else ():
                module.register_forward_pre_hook(functools.partial(self._enter, phase))

    def measure(self, work: Callable[[], object]) -> dict[str, list[int]]:
        gc.collect()
        torch.accelerator.empty_cache()
        allocated, reserved = torch.accelerator.memory_allocated(), torch.accelerator.memory_reserved()
        self._peaks = dict.fromkeys(Phase, (allocated, reserved))
        # vLLM-Omni resets the same counters in each request.
        with mock.patch.object(torch.accelerator, "reset_peak_memory_stats", self._reset):
            work()
            self._enter(None)
        return {
            "allocated": [self._peaks[phase][0] - allocated for phase in Phase],
            "reserved": [self._peaks[phase][1] - reserved for phase in Phase],
        }

    def _enter(self, phase: Phase | None, *call: object) -> None:
        if phase is self._phase:
            return
        torch.accelerator.empty_cache()
        self._reset()
        self._phase = phase

    def _reset(self, device: object = None) -> None:
        if self._phase is not None:
            allocated, reserved = self._peaks[self._phase]
            self._peaks[self._phase] = (
                max(allocated, torch.accelerator.max_memory_allocated()),
                max(reserved, torch.accelerator.max_memory_reserved()),
            )
        torch.accelerator.memory.reset_peak_memory_stats()


@contextlib.contextmanager
def through_omni(model: Path) -> Iterator[tuple[Any, Meter, Send]]:
    import engines
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    def send(request: Request, text: str) -> object:
        prompt: dict[str, Any] = {"prompt": text} | ({"negative_prompt": text[::-1]} if request.guided else {})
        if request.references:
            pictures = [Image.new("RGB", (request.width, request.height), (n, 0, 0)) for n in range(request.references)]
            prompt["multi_modal_data"] = {"image": pictures}
        sizes = {"width": request.width, "height": request.height, "num_frames": request.frames}
        scales = {"true_cfg_scale": 4.0, "guidance_scale": 4.0} if request.guided else {}
        params = OmniDiffusionSamplingParams(seed=0, num_inference_steps=2, **sizes, **scales)
        return running.omni.generate(prompt, params, use_tqdm=False)

    with (
        mock.patch.object(engines, "tiny_z_image", contextlib.nullcontext),
        engines.engine(model, quantization="int8") as running,
    ):
        yield running.runner.loaded, Meter(dict(running.runner.pipeline.named_children())), send


@contextlib.contextmanager
def through_diffusers(model: Path) -> Iterator[tuple[Any, Meter, Send]]:
    from lowvram_init import load_pipeline

    def send(request: Request, text: str) -> object:
        scale = 5.0 if request.guided else 1.0
        return pipeline(text, width=request.width, height=request.height, num_inference_steps=2, guidance_scale=scale)

    pipeline = load_pipeline(model, dtype=torch.bfloat16)
    yield pipeline._lowvram, Meter(pipeline.components), send


def family_of(case: str) -> str:
    return case.removesuffix("-guided").removesuffix("-edit")


def measure(case: str) -> dict[str, Any]:
    family, runs = family_of(case), []
    with (through_diffusers if family == "sdxl" else through_omni)(rig.full_size(family)) as (loaded, meter, send):
        estimator = loaded.requests.estimator
        for number, request in enumerate(CASES[case]):
            text = (f"{number} red foxes in snow " * 20)[: PROMPT_LENGTHS.get(family, 230)]  # embeddings are cached
            run = {"request": dataclasses.asdict(request), "corrected": list(loaded.requests.estimate(request))}
            run["estimate"] = list(estimator.activations(request).phases)
            runs.append(run | meter.measure(functools.partial(send, request, text)))
        return {"estimator": dataclasses.asdict(estimator), "runs": runs}


def measure_in_child(case: str) -> dict[str, Any]:
    """The software card is set up when PyTorch is imported."""
    rig.full_size(family_of(case))
    env = server.environment(CARD_MIB, hollow=True)
    env |= {"HF_HUB_OFFLINE": "1", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    with tempfile.NamedTemporaryFile("r") as out:
        command = [sys.executable, __file__, case, "--child", out.name]
        child = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if child.returncode:
            sys.exit(f"{child.stdout[-4000:]}\n{case} could not be measured.")
        return json.load(out)


def report(case: str, runs: list[dict[str, Any]]) -> bool:
    """Prints a row for each phase of each request, and gives whether all were within their limits."""
    passed = True
    for number, run in enumerate(runs):
        for phase in Phase:
            estimate, allocated, reserved, corrected = (
                run[key][phase] for key in ("estimate", "allocated", "reserved", "corrected")
            )
            first, second = (size / max(allocated, 1) - 1 for size in (estimate, corrected))
            misses = {
                "first": abs(first) > FIRST,
                "corrected": number > 0 and abs(second) > CORRECTED,
            }
            cells = [case, Request(**run["request"]), phase, f"{estimate / MIB:,.0f} ({first:+.0%})"]
            cells += [f"{allocated / MIB:,.0f}", f"{reserved / MIB:,.0f}"]
            cells += [f"{corrected / MIB:,.0f} ({second:+.0%})" if number else ""]
            cells += [", ".join(name for name, missed in misses.items() if missed)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            passed &= not any(misses.values())
    return passed


def keep(case: str, result: dict[str, Any]) -> None:
    kept = json.loads(PEAKS.read_text()) if PEAKS.exists() else {}
    runs = [{key: run[key] for key in ("request", "allocated", "reserved")} for run in result["runs"]]
    kept[case] = {"estimator": result["estimator"], "runs": runs}
    lines = (f" {json.dumps(name)}: {json.dumps(kept[name])}" for name in CASES if name in kept)
    PEAKS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--write", action="store_true", help=f"keep the peaks in {PEAKS.name}, for the quick test")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args, passed = parser.parse_args(), True
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    if args.child:
        args.child.write_text(json.dumps(measure(args.cases[0])))
        return 0
    print("| Case | Request | Phase | Estimate, MiB | Allocated | Reserved | Corrected | Missed |\n" + "|---" * 8 + "|")
    for case in args.cases or CASES:
        result = measure_in_child(case)
        passed &= report(case, result["runs"])
        if args.write:
            keep(case, result)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
