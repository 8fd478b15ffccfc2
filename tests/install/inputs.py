"""For check.sh: write a tiny Qwen-Image-2.1, its DiT as a GGUF, and a LoRA, into the given folder."""

import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "rig")]

import adapters  # noqa: E402
import make_pipeline  # noqa: E402
import makers  # noqa: E402
from safetensors.torch import load_file  # noqa: E402


def main(folder: Path) -> None:
    make_pipeline.write(folder / "tiny", "tiny")
    dit = folder / "tiny" / adapters.DIT
    state = load_file(dit)
    makers.write_gguf(folder / "dit.gguf", state, makers.in_turn(state, ["Q8_0", "Q4_0"], multiple=32))
    halves = adapters.random_lora(dit, ["to_q", "to_v", "img_mlp.proj"])
    adapters.written(folder / "lora.safetensors", adapters.in_peft_names(halves))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
