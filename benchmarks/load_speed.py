"""Time quantizing loaders side by side on the CPU, each case in a fresh process, with imports excluded."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import rig
from rig import server

from lowvram_init.system.sizes import mib, table

PEERS = {
    "diffusers TorchAoConfig": "torchao_on_load",
    "load, then quantize_": "torchao_afterwards",
    "optimum-quanto": "quanto",
}
ONE_PEER = {
    "int8-convrot": ("lowvram", "comfy_kitchen"),
    "int4": ("lowvram", "comfy_kitchen"),
    "gguf": ("lowvram_gguf", "diffusers_gguf"),
}
FORMATS = ["int8", "fp8", *ONE_PEER]
HUGE = ", huge pages"
Figures = dict[str, float]


def set_page_cache(folder: Path, warm: bool) -> None:
    for path in (*folder.glob("*.safetensors"), *folder.parent.glob("*.gguf")):
        with path.open("rb", buffering=0) as file:
            if warm:
                buffer = bytearray(1 << 24)
                while file.readinto(buffer):
                    pass
            else:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_case(case: str, folder: Path, format: str, huge: bool = False, warm: bool = True) -> Figures:
    set_page_cache(folder, warm)
    env = server.environment(next_diffusers=True) | {"THP_MEM_ALLOC_ENABLE": str(int(huge)), "TQDM_DISABLE": "1"}
    command = [sys.executable, str(Path(__file__).with_name("load_cases.py")), case, str(folder), format]
    log = rig.ROOT / "build/benchmark.log"
    with log.open("w") as errors, subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=errors) as child:
        assert child.stdout is not None
        child.stdout.readline()
        peak = 0
        while child.poll() is None:  # from outside, so that sampling is not on the case's CPU time
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{child.pid}/status").read_text()
                peak = max(peak, 1024 * int(re.findall(r"RssAnon:\s+(\d+)", status)[0]))
            time.sleep(0.01)
        output = child.stdout.read()
    if child.returncode:
        sys.exit(f"The case {case} failed:\n{log.read_text()}")
    figures: Figures = json.loads(output)
    figures["anonymous"] = max(peak, figures["anonymous"]) - figures["anonymous_before"]
    figures["total"] -= figures["total_before"]
    return figures


def exported(dit: Path, format: str) -> Path:
    out = rig.MODELS / f"wide-dit-{format}"
    command = ["lowvram", "export", str(dit), str(out), "--quantization", format, "--device", "cpu"]
    if not out.exists():
        subprocess.run(command, env=server.environment(next_diffusers=True), check=True, capture_output=True)
    return out


def fastest(runs: list[Figures]) -> Figures:
    return min(runs, key=lambda figures: figures["wall"])


def compare(dit: Path, format: str, repeats: int, cold: bool, peers: bool) -> str:
    cases = {"lowvram": ("lowvram", dit, False), "lowvram, from an export": ("export", exported(dit, format), False)}
    cases["floor"] = ("floor", dit, False)
    for label, case in PEERS.items() if peers else ():
        cases |= {label: (case, dit, False), label + HUGE: (case, dit, True)}
    runs: dict[str, list[Figures]] = {label: [] for label in cases}
    for _ in range(repeats):  # in turns, so that a slow minute hits every case
        for label, (case, folder, huge) in cases.items():
            runs[label].append(run_case(case, folder, format, huge))
    warm = {label: fastest(found) for label, found in runs.items()}
    if len({figures["layers"] for figures in warm.values() if "layers" in figures}) != 1:
        sys.exit(f"The cases did not quantize the same number of layers: {warm}")
    rows = [[format, "wall s", "CPU s", "cold wall s", "cold CPU s", "peak anonymous", "peak total"]]
    for label, (case, folder, huge) in cases.items():
        timed = (warm[label], run_case(case, folder, format, huge, warm=False) if cold else {})
        seconds = [f"{figures[key]:.2f}" if figures else "-" for figures in timed for key in ("wall", "cpu")]
        rows.append([label, *seconds, mib(int(warm[label]["anonymous"])), mib(int(warm[label]["total"]))])
    return "\n".join([table(rows), *ratios(warm)])


def ratios(warm: dict[str, Figures]) -> list[str]:
    ours = warm["lowvram"]
    found = {
        "Wall time against the floor": ours["wall"] / warm["floor"]["wall"],
        "Speed of an export against quantizing": ours["wall"] / warm["lowvram, from an export"]["wall"],
    }
    if PEERS.keys() <= warm.keys():
        found["Speed against the best peer as shipped"] = min(warm[p]["wall"] for p in PEERS) / ours["wall"]
        found["Speed against the best with huge pages"] = min(warm[p + HUGE]["wall"] for p in PEERS) / ours["wall"]
        found["CPU time of TorchAoConfig against ours"] = warm["diffusers TorchAoConfig"]["cpu"] / ours["cpu"]
    return [f"{label}: {ratio:.2f}x" for label, ratio in found.items()]


def against_one_peer(dit: Path, format: str, repeats: int) -> str:
    ours, peer = ONE_PEER[format]
    runs: dict[str, list[Figures]] = {case: [] for case in (ours, "floor", peer)}
    for _ in range(repeats):
        for case, found in runs.items():
            found.append(run_case(case, dit, format))
    best = {case: fastest(found) for case, found in runs.items()}
    rows = [[format, "wall s", "CPU s", "peak anonymous"]]
    rows += [[case, f"{f['wall']:.2f}", f"{f['cpu']:.2f}", mib(int(f["anonymous"]))] for case, f in best.items()]
    lines = [table(rows), f"Speed against {peer}: {best[peer]['wall'] / best[ours]['wall']:.2f}x"]
    lines.append(f"Wall time against the floor: {best[ours]['wall'] / best['floor']['wall']:.2f}x")
    return "\n".join([*lines, f"The result: {mib(int(best[ours]['result']))}"])


def scaling(repeats: int) -> str:
    folders = {blocks: rig.pipeline("wide", "--blocks", str(blocks)) / "transformer" for blocks in (2, 20)}
    found = {n: fastest([run_case("lowvram", f, "int8") for _ in range(repeats)]) for n, f in folders.items()}
    rows = [["int8, blocks", "wall s", "result", "peak anonymous above it"]]
    for blocks, figures in found.items():
        result, peak = int(figures["result"]), int(figures["anonymous"])
        rows.append([str(blocks), f"{figures['wall']:.2f}", mib(result), mib(peak - result)])
    return f"{table(rows)}\nTime for ten times the blocks: {found[20]['wall'] / found[2]['wall']:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--repeats", type=int, default=3, help="warm runs of each case; the fastest counts")
    parser.add_argument("--skip", nargs="+", choices=("cold", "peers", "scaling"), default=[])
    parser.add_argument(
        "--prefault", type=int, default=0, metavar="GIB",
        help="touch and free this much just before each case, for a virtual machine whose host takes free memory back",
    )  # fmt: skip
    args = parser.parse_args()
    os.environ["BENCHMARK_PREFAULT_GIB"] = str(args.prefault)
    dit = rig.pipeline("wide") / "transformer"
    size = sum(path.stat().st_size for path in dit.glob("*.safetensors"))
    print(f"The wide DiT, {mib(size)} in bf16, on {len(os.sched_getaffinity(0))} cores. Memory is above the imports'.")
    for format in args.formats:
        if format in ONE_PEER:
            print(f"\n{against_one_peer(dit, format, args.repeats)}", flush=True)
            continue
        print(f"\n{compare(dit, format, args.repeats, 'cold' not in args.skip, 'peers' not in args.skip)}", flush=True)
    if "scaling" not in args.skip:
        print(f"\n{scaling(args.repeats)}")


if __name__ == "__main__":
    main()
