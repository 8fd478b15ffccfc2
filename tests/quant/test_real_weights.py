"""Trained weights from the Hub, against `from_pretrained` and torchao."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
QUALITY = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/format_quality.py"))
REPEATS = ("google/ddpm-cifar10-32", "google/flan-t5-small")


@pytest.mark.parametrize(
    "model", [*(pytest.param(name, marks=pytest.mark.exhaustive) for name in REPEATS), "google-t5/t5-small"]
)
def test_unquantized_is_exact_and_quantized_is_no_worse_than_its_peer(model):
    errors = QUALITY["errors"](model)
    assert errors["unquantized"] == 0
    assert errors["layers"] > 20
    for format in ("int8", "fp8"):
        assert 0 < errors[format] <= 1.001 * errors[f"torchao {format}"]
    # Rotation helps where there are outliers. The denoiser's weights have few, so there it can lose by a few percent.
    assert errors["int8-convrot"] <= (1.05 if "ddpm" in model else 1) * errors["int8"]
    assert errors["int8-convrot w8a8"] < errors["int8 w8a8"]
    assert errors["int4"] <= errors["nf4"]
