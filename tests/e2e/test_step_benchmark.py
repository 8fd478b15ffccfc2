"""The benchmark of a step, which must work when it first meets a GPU."""

import dataclasses
import importlib
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long


@pytest.fixture
def step(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    return importlib.import_module("step")


def test_every_row_is_counted_and_timed_on_the_software_card(step, clean_card, monkeypatch, capsys):
    monkeypatch.setattr(step, "SMALL", dataclasses.replace(step.SMALL, vram=clean_card + step.SMALL.vram))
    assert step.main(["--small"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith(("| int8", "| GGUF"))]
    assert len(rows) == 7
    for _, launches, size, _, seconds in rows:
        assert min(float(figure.replace(",", "")) for figure in (launches, size, seconds)) > 0
    assert sum(line.startswith("Not judged") for line in lines) == 4


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"int8, comfy-kitchen": 0.95}, [0]),
        ({"GGUF, diffusers": 2.9}, [1]),
        ({"int8, streamed": 1.7}, [2]),
        ({"GGUF, streamed": 2.3}, [3]),
    ],
)
def test_each_target_can_be_missed(change, missed, step):
    """A transfer takes 1.5 s: longer than int8's arithmetic, and shorter than GGUF's."""
    seconds = {"int8, resident": 1, "int8, comfy-kitchen": 0.96, "int8, streamed": 1.6}
    seconds |= {"GGUF, resident": 2, "GGUF, diffusers": 3, "GGUF, streamed": 2.1}
    steps = {name: step.Step(time, None, 150, None) for name, time in (seconds | change).items()}
    assert [index for index, (is_met, _) in enumerate(step.judge(steps, 100)) if not is_met] == missed
