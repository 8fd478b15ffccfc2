"""Start the real server twice under one memory cap: with the stock loader, and with lowvram."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

import rig
import torch
from rig import server

from lowvram_init.system.sizes import MIB, table

CAP_MIB = 224  # less than the demo pipeline's text encoder, as 16 GB is less than the real one's


def serve(model: Path, flags: list[str], out: Path) -> tuple[str, str]:
    """What happened, and the peak on the card where that can be read from outside."""
    card_mib, env = CAP_MIB, {}
    if torch.cuda.is_available():
        fraction = CAP_MIB * MIB / torch.cuda.get_device_properties(0).total_memory
        card_mib, env = None, {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{fraction:.6f}"}
    flags = ["--enforce-eager", "--quantization", "fp8", *flags]
    with server.Server(model, flags, card_mib, out, env=env) as running:
        if not running.wait_until_ready():
            result = "out of memory" if "out of memory" in running.log.lower() else f"failed: {running.first_error()}"
        elif (response := running.send("256x256")).is_success:
            server.image_of(response).save(out / "image.png")
            result = "an image"
        else:
            result = f"failed with status {response.status_code}"
    return result, f"{running.peaks['card_mib']} MiB" if card_mib else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=rig.ROOT / "build/demo", help="folder for the logs and the image")
    out = parser.parse_args().out
    card = torch.cuda.get_device_name(0) if torch.cuda.is_available() else "a software card"
    print(f"Making a small pipeline with random weights, to serve on {card}, capped at {CAP_MIB} MiB.", flush=True)
    model, rows = rig.pipeline("demo"), [["loader", "flags", "result", "card peak"]]
    for loader, flags in (("stock", ["--enable-cpu-offload"]), ("lowvram", ["--load-format", "lowvram"])):
        print(f"Starting the server with the {loader} loader ...", flush=True)
        rows.append([loader, " ".join(["--quantization", "fp8", *flags]), *serve(model, flags, out / loader)])
    print(f"\n{table(rows, left=3)}\n\nThe logs and the image (a texture, since the weights are random) are in {out}")
    return int([row[2] for row in rows[1:]] != ["out of memory", "an image"])


if __name__ == "__main__":
    sys.exit(main())
