"""Run the real server at the published sizes, with hollow weights on the software card, and check its memory.

One trial takes a few minutes and up to 20 GiB of RAM. An export takes its real size on disk while trials use it.
"""

import argparse
import dataclasses
import io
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
from PIL import Image
from rig import recipe_page, server

from lowvram_init.planning.cards import OVERHEAD
from lowvram_init.system.sizes import MIB

OUT = rig.ROOT / "build/trials"
EXPORTS, CACHE = OUT / "exports", OUT / "cache"
INT8, TWICE = "--quantization int8", ("1024x1024",) * 2
STEP = r"each denoising step: ([\d,]+) MiB"
TIMEOUT = 3600  # seconds, for a start and for a request
MOST_CACHED_MIB = 256  # reserved and not allocated, after a request
CLIP_MIB = 371  # 832x480x81 in float32: upstream frees it only after we have emptied the cache


@dataclass
class Trial:
    card_mib: int
    flags: str
    requests: tuple[str, ...] = ("1024x1024",)
    family: str = "qwen-image-2.1"
    exported: bool = False
    files: dict[str, list[str]] | None = None  # by component, from `rig.hollow_files`
    most_card_mib: int | None = None
    most_host_mib: int = 20 * 1024
    dit_streams: tuple[bool | None, ...] = ()  # in each request; None for either
    least_free_mib: int = 400  # of the card, at every moment
    expandable: bool = True
    most_step_mib: int | None = None  # and then the log's count must be the plan's
    forbidden: str | None = None  # in the log
    template: str | None = None  # The model is this file of `rig.templates`, with the family's folder as its base.
    video_fields: dict[str, Any] | None = None  # Each request is then for a video from an image.


def options(**given: object) -> str:
    return shlex.join(["--additional-config", json.dumps({"lowvram": given})])


def recipe(path: Path) -> Trial:
    """The recipe's own command, which may not pass the recipe's own figures."""
    words, figures = recipe_page.read(path.read_text())
    card, host = (int(1.03 * figures[name]) for name in ("Peak on the card", "Peak on the host"))
    flags, given = recipe_page.flags_and_options(words)
    given |= {"ram": f"{figures['Host budget']}MiB"} | ({"cache_dir": str(CACHE)} if "cache_dir" in given else {})
    is_video = "Wan" in words[2]
    request = given.get("size", "832x480x81" if is_video else "1024x1024")
    return Trial(
        figures["Free on the card"],
        f"{shlex.join(flags)} {options(**given)}",
        (f"{request}:{given['references']}" if "references" in given else request,),
        family="wan" if is_video else "qwen-image-2.1",
        most_card_mib=card,
        most_host_mib=host,
        least_free_mib=figures["Reserve"],
    )


def steps(format: str, vram_mib: int, most_step_mib: int) -> Trial:
    flags = f"--quantization {format} {options(vram=f'{vram_mib}MiB')}"
    return Trial(24_000, flags, TWICE, most_card_mib=vram_mib, most_step_mib=most_step_mib, forbidden="in tiles")


def template(name: str, gigabytes: int, family: str, file: str, size: str, lora: str = "", **fields: Any) -> Trial:
    """A ComfyUI template's files, on what `plan --card` takes to be free, and within 6 GiB of the host."""
    given = {"base": str(rig.TEMPLATES / family), "ram": "12GiB", "size": size}
    given |= {"loras": [str(rig.TEMPLATES / "ComfyUI/models/loras" / lora)]} if lora else {}
    return Trial(
        gigabytes * 1024 - OVERHEAD // MIB,
        options(**given),
        (size,),
        family=name,
        most_host_mib=6 * 1024,
        least_free_mib=400 if gigabytes > 4 else 0,
        template=file,
        video_fields=fields,
    )


# Every step takes the same memory, so each stage or DiT runs only one.
ONE_STEP_EACH = json.dumps({"stage_1_sigmas": [1, 0], "stage_2_sigmas": [0.85, 0]})
TEMPLATES = {
    "ltx-2.3": {
        "family": "ltx-2.3",
        "file": "checkpoints/ltx-2.3-22b-dev-fp8.safetensors",
        "lora": "ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16.safetensors",
        "size": "1280x704x121",
        "extra_params": ONE_STEP_EACH,
    },
    "ltx-2.5": {
        "family": "ltx-2.5",
        "file": "diffusion_models/ltx-2.5-22b-distilled-transformer-comfy-int8-convrot.safetensors",
        "size": "1280x704x121",
        "extra_params": ONE_STEP_EACH,
    },
    "minimax-h3": {
        "family": "MiniMax-H3",
        "file": "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
        "size": "864x480x124",
        "num_inference_steps": 1,
    },
    "wan-i2v": {
        "family": "wan2.2-i2v-a14b",
        "file": "diffusion_models/wan2.2_i2v_high_noise_14B_fp8_scaled.safetensors",
        "size": "640x640x81",
        "num_inference_steps": 2,
        "guidance_scale": 1,
        "boundary_ratio": 0.85,
    },
}
RECIPES = [page for page in sorted(rig.ROOT.glob("recipes/*.md")) if "| Through start-up" in page.read_text()]
EDIT = ("1248x832:4",)
TRIALS = {
    "spill": Trial(5_000, "", EDIT, exported=True, most_host_mib=11 * 1024),
    "spill-to-disk": Trial(5_000, options(ram="4GiB"), EDIT, exported=True, most_host_mib=6 * 1024),
    "vram-2048": Trial(15_000, f"{INT8} {options(vram='2048MiB')}", TWICE, most_card_mib=2_048),
    "steps-11000": steps("int8", 11_000, 0),
    "steps-7000": steps("int8", 7_000, 2_200),
    "steps-7000-int4": steps("int4", 7_000, 0),
    "wan": Trial(7_000, "", ("832x480x81",), family="wan", exported=True),
    **{
        f"{format}-{kind}-offload": Trial(15_000, f"--quantization {format} --enable-{kind}-offload", TWICE)
        for kind in ("cpu", "layerwise")
        for format in ("fp8", "int8")
    },
    **{
        f"fp8-{card}{'' if expandable else '-fixed-segments'}": Trial(
            card, "--quantization fp8", TWICE, least_free_mib=400 if card > 4_000 else 0, expandable=expandable
        )
        for card in (3_072, 7_000, 11_000, 15_000)
        for expandable in (True, False)
    },
    "references": Trial(15_000, INT8, ("1024x1024", "1248x832:4", "1024x1024"), dit_streams=(False, None, False)),
    "utilization": Trial(81_000, f"{INT8} --gpu-memory-utilization 0.2", most_card_mib=16_200),
    "z-image": Trial(15_000, INT8, family="z-image"),
    "flux": Trial(15_000, INT8, family="flux"),
    "export": Trial(3_072, "", exported=True, most_host_mib=3 * 1024, least_free_mib=0),
    "comfy-files": Trial(
        7_000,
        "",
        files={"transformer": ["dit.safetensors"], "text_encoder": ["encoder.safetensors"]},
        most_host_mib=3072,
    ),
    "gguf-files": Trial(
        7_000,
        "",
        files={"transformer": ["dit.gguf"], "text_encoder": ["encoder.gguf", "mmproj.gguf"]},
        most_host_mib=3072,
    ),
    "export-20b": Trial(15_000, "", family="qwen-image", exported=True),
    **{f"{name}-{card}gb": template(name, card, **own) for name, own in TEMPLATES.items() for card in (4, 6)},
    **{f"recipe-{path.stem}": recipe(path) for path in RECIPES},
}


def step_mib(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1].replace(",", "")) if found else 0


def send(running: server.Server, request: str, trial: Trial) -> Any:
    if trial.video_fields is None:
        return running.send(request)
    width, height, frames = map(int, request.split("x"))
    Image.new("RGB", (width, height)).save(picture := io.BytesIO(), "PNG")
    fields = {"prompt": "a red fox in snow", "size": f"{width}x{height}", "num_frames": frames, "seed": 2301}
    files = {"input_reference": ("first.png", picture.getvalue(), "image/png")}
    return running.client.post("/v1/videos/sync", data=fields | trial.video_fields, files=files)


def serve(model: Path, trial: Trial, out: Path) -> dict[str, Any]:
    flags, faults = ["--load-format", "lowvram", *shlex.split(trial.flags)], []
    env = {} if trial.expandable else {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}
    env["VLLM_OMNI_VIDEO_SYNC_TIMEOUT"] = str(TIMEOUT)
    with server.Server(model, flags, trial.card_mib, out, hollow=True, env=env, timeout=TIMEOUT) as running:
        if not running.wait_until_ready():
            return {"faults": [f"it did not start: {running.first_error()}"]}
        streamed, cached = [], 0
        for request in trial.requests:
            logged = len(running.log)
            if not (response := send(running, request, trial)).is_success:
                faults.append(f"{request} got status {response.status_code}: {response.text[:300]}")
            streamed.append("".join(re.findall(r"Streamed for .*?: (.*)", running.log[logged:])))
            card = running.card()
            cached = max(cached, card.reserved - card.allocated)
    figures = {"least_free_mib": trial.card_mib - card.fullest, "cached_mib": cached, "refusals": card.refusals}
    if figures["least_free_mib"] < trial.least_free_mib:
        faults.append(f"the card had under {trial.least_free_mib} MiB free")
    most_cached = MOST_CACHED_MIB + (CLIP_MIB if trial.family.startswith("wan") else 0)
    if cached > most_cached:
        faults.append(f"a request left over {most_cached} MiB in the cache")
    if card.lost_workspaces and trial.expandable:
        faults.append(f"{card.lost_workspaces} convolutions got no workspace")
    for wanted, line in zip(trial.dit_streams, streamed, strict=False):
        if wanted not in (None, "transformer" in line):
            faults.append(f"a request streamed {line or 'nothing'}")
    if trial.most_step_mib is not None:
        planned, moved = step_mib(r"For \S+, ([\d,]+) MiB moves", running.log), step_mib(STEP, streamed[-1])
        if moved != planned or moved > trial.most_step_mib:
            faults.append(f"a step moved {moved} MiB, against the plan's {planned}")
    if trial.forbidden and trial.forbidden in running.log:
        faults.append(f"the log says {trial.forbidden!r}")
    figures["retries"] = running.log.count("Trying again")
    figures["savers"] = sorted(set(re.findall("To fit the card: (.*)", running.log)))
    limits = {"card_mib": trial.most_card_mib or trial.card_mib, "host_mib": trial.most_host_mib}
    faults += [f"{key} passed {limit}" for key, limit in limits.items() if running.peaks[key] > limit]
    return {"faults": faults, **running.peaks, **figures, "streamed": streamed}


def run(name: str) -> dict[str, Any]:
    trial, out = TRIALS[name], OUT / name
    if trial.template:
        return serve(rig.templates(trial.family) / trial.template, trial, out)
    if trial.files:
        folder = rig.hollow_files()
        components = {name: [str(folder / file) for file in files] for name, files in trial.files.items()}
        flags = options(components=components)
        return serve(folder / "base", dataclasses.replace(trial, flags=flags), out)
    model = rig.full_size(trial.family)
    if not trial.exported:
        return serve(model, trial, out)
    export = EXPORTS / trial.family
    if not export.exists():
        command = ["lowvram", "export", str(model), str(export), *INT8.split()]
        subprocess.run(command, env=server.environment(), check=True, stdout=sys.stderr)
    return serve(export, trial, out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TRIAL", help=f"default: all of {', '.join(TRIALS)}")
    parser.add_argument("--keep-exports", action="store_true", help="for the next run")
    args = parser.parse_args()
    names, failed = args.names or list(TRIALS), False
    if unknown := set(names) - set(TRIALS):
        parser.error(f"there is no trial {min(unknown)!r}")
    for index, name in enumerate(names):
        result = run(name)
        print(json.dumps({"trial": name, **result}), flush=True)
        failed |= bool(result["faults"])
        shutil.rmtree(CACHE, ignore_errors=True)
        family, later = TRIALS[name].family, [TRIALS[other] for other in names[index + 1 :]]
        if not args.keep_exports and not any(trial.exported and trial.family == family for trial in later):
            shutil.rmtree(EXPORTS / family, ignore_errors=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
