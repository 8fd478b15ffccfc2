import argparse
import dataclasses
import importlib
import math
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import server
import torch

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "scripts/gpu_checks.py"
BARE = """
import os, runpy, sys
sys.modules.update(dict.fromkeys(["vllm", "diffusers", "transformers", "accelerate", "torchao", "llvmlite", "wrapt"]))
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def output_of(command, env):
    done = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def verdicts(output):
    return [line.split()[0] for line in output.splitlines() if line.startswith(("ok", "FAIL", "skip"))]


def table(output):
    header, _, *rows = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def gpu_pipeline(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module("gpu_pipeline")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA card")
def test_the_gpu_checks_pass():
    assert verdicts(output_of([SCRIPT], server.environment(next_diffusers=True))) == ["ok"] * 7


def test_the_gpu_checks_run_with_torch_alone_on_the_software_card():
    output = output_of(["-c", BARE, SCRIPT, "--width", "128"], server.environment(card_mib=1000))
    assert verdicts(output) == ["ok"] * 5 + ["skip"] * 2


@pytest.mark.exhaustive  # The next test makes one row of it, for another family.
def test_the_pipeline_table_is_made_on_the_software_card():
    flags = ["--only", "pipeline", "--small", "--formats", "int8", "--caps", "140MiB", "--seconds", "3600"]
    output = output_of([SCRIPT, *flags], server.environment(card_mib=2000, next_diffusers=True))
    assert verdicts(output) == ["ok"]
    assert "Qwen-Image-2.1" in output
    rows = table(output)
    assert [(row["Cap"], row["Blocks"]) for row in rows] == list(product(["none", "140MiB"], ["eager", "compiled"]))
    for uncapped, capped in zip(rows[:2], rows[2:], strict=True):
        assert uncapped["Streamed blocks"] == "0 of 8" != capped["Streamed blocks"]
        assert int(capped["Reserved, MiB"]) <= 140 < int(uncapped["Reserved, MiB"])
        assert capped["Latents"] == capped["Pixels"] == "equal"
    assert "(disk)" in rows[2]["Files alone, s"]


def test_an_older_diffusers_gets_z_image_and_late_rows_are_named(gpu_pipeline, card, monkeypatch, capsys):
    def first_load_only(bench, cases, deadline):
        """In this process, which has done the imports. The time runs out after one row."""
        if cases[0].cap is None:
            gpu_pipeline.measure(bench, cases[:1], None)

    monkeypatch.setattr(gpu_pipeline, "measure_in_child", first_load_only)
    args = argparse.Namespace(formats=["int8"], caps=["140MiB"], small=True)
    assert gpu_pipeline.run(card, args, math.inf) == "1 of 4 rows"
    output = capsys.readouterr().out
    assert "Z-Image-Turbo" in output
    assert "lack of time: int8 uncapped compiled, int8 140MiB eager from disk, int8 140MiB compiled." in output


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"latents": torch.tensor([1.0, 2.001])}, "other latents"),
        ({"pixels": torch.tensor([0.5, 0.5])}, "blank"),
        ({"pixels": torch.tensor([0.5, math.nan])}, "non-finite"),
        ({"reserved": 2**30 + 1}, "more than its cap"),
    ],
)
def test_a_wrong_row_is_a_fault(change, fault, gpu_pipeline):
    case = gpu_pipeline.Case("int8", "1GiB")
    sound = gpu_pipeline.Result(1, None, 0, 8, 1, 2**30, None, torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0]))
    assert not gpu_pipeline.find_faults(case, sound, sound)
    [found] = gpu_pipeline.find_faults(case, dataclasses.replace(sound, **change), sound)
    assert fault in found
