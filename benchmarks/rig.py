"""What the benchmarks, trials and sweeps share: the tests' helpers, and models that are made on first use."""

import functools
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "build/models"
TEMPLATES = MODELS / "templates"
sys.path[:0] = [str(ROOT / folder) for folder in ("tests/rig", "tests", "scripts", "")]

import recipe_page  # noqa: E402, F401
import server  # noqa: E402


def pipeline(size: str, *flags: str) -> Path:
    """A Qwen-Image-2.1 with random weights, made on first use."""
    folder = MODELS / "".join((size, *flags))
    if not (folder / "model_index.json").exists():  # written last
        server.make_pipeline(folder, size, *flags)
    return folder


def full_size(family: str) -> Path:
    """A family at its published size, in sparse files of zeros."""
    if family == "qwen-image-2.1":
        return pipeline("full", "--hollow")
    done = MODELS / f"{family}.done"
    if not done.exists():
        server.make_family(MODELS, family, "--full")
        done.touch()
    return MODELS / family


def hollow_files() -> Path:
    """Full-size Qwen-Image-2.1 as ComfyUI files and GGUFs, and in `base` the rest of it."""
    folder = MODELS / "hollow-files"
    if not (folder / "base").exists():  # written last
        script = ROOT / "tests/rig/hollow_files.py"
        subprocess.run([sys.executable, script, full_size("qwen-image-2.1"), folder], check=True)
    return folder


def templates(name: str) -> Path:
    """ComfyUI's `models` folder, with one template's files at their published sizes. Its base is in `TEMPLATES`."""
    done = TEMPLATES / f"{name}.done"
    if not done.exists():
        from templates import ltx, minimax_h3, wan

        writers = {"wan-i2v": wan.write, "minimax-h3": minimax_h3.write}
        writers.get(name, functools.partial(ltx.write, family=name))(TEMPLATES, full=True)
        done.touch()
    return TEMPLATES / "ComfyUI/models"
