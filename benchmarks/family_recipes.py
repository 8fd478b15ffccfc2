"""Print the tables of recipes/families.md: `plan --quantization auto` for each family, at its published size."""

import json
import subprocess
from typing import Any

import rig
from rig import server

FAMILIES = {
    "z-image": "Tongyi-MAI/Z-Image-Turbo",
    "klein": "black-forest-labs/FLUX.2-klein-4B",
    "flux": "black-forest-labs/FLUX.1-dev",
    "sd3": "stabilityai/stable-diffusion-3.5-large",
    "qwen-image": "Qwen/Qwen-Image",
    "wan": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
}
CARDS = ("RTX 3050 Laptop", "RTX 4060", "RTX 3060", "RTX 5080", "RTX 3090")
HOST = "26GiB"  # of 32 GB
GIB = 1 << 30


def plan(family: str, card: str) -> dict[str, Any]:
    flags = ["--quantization", "auto", "--card", card, "--ram", HOST, "--json"]
    command = ["lowvram", "plan", str(rig.full_size(family)), *flags]
    return json.loads(subprocess.run(command, env=server.environment(), stdout=subprocess.PIPE, check=False).stdout)


def row(found: dict[str, Any]) -> list[str]:
    if not found["fits"]:
        return [found["card"], "Does not fit", "", "", "", "", ""]

    def formats(prefix: str) -> str:
        return ", ".join(part["format"] for name, part in found["components"].items() if name.startswith(prefix))

    size = found["size"] + (", in tiles" if found["vae_tiling"] else "")
    sizes = (f"{found[key] / GIB:.1f}" for key in ("host_bytes", "step_bytes"))
    seconds = " to ".join(
        f"{value:.2g}" if value < 100 else f"{value:.0f}" for value in found["estimated_step_seconds"]
    )
    return [found["card"], size, formats("transformer"), formats("text_encoder"), *sizes, seconds]


def main() -> None:
    for family, name in FAMILIES.items():
        print(f"## {name}\n")
        print("| Card | Size | DiT | Encoders | Host, GiB | Moved in a step, GiB | Seconds a step |")
        print("|---|---|---|---|---:|---:|---:|")
        for card in CARDS:
            print(f"| {' | '.join(row(plan(family, card)))} |", flush=True)
        print()


if __name__ == "__main__":
    main()
