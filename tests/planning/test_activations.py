"""The formula, against the full-size peaks that `benchmarks/check_estimates.py --write` kept."""

import dataclasses
import json
from pathlib import Path

import pytest

from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.request import Phase, Request

CASES = json.loads(Path(__file__).with_name("measured_peaks.json").read_text())


def estimator(case):
    return ActivationEstimator(**CASES[case]["estimator"])


def ratios(case, phase, memory):
    runs = CASES[case]["runs"]
    return [estimator(case).activations(Request(**run["request"])).phases[phase] / run[memory][phase] for run in runs]


@pytest.mark.parametrize("case", CASES)
def test_the_kept_estimators_have_every_field(case):
    assert set(CASES[case]["estimator"]) == {field.name for field in dataclasses.fields(ActivationEstimator)}


@pytest.mark.parametrize("phase", Phase, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_estimates_cover_the_allocated_peak_and_grow_as_it_does(case, phase):
    first, second = ratios(case, phase, "allocated")
    assert min(first, second) >= 0.97
    assert max(first, second) <= 1.25
    assert second / first == pytest.approx(1, abs=0.1)


def test_guidance_doubles_the_batch_or_the_cache_by_family():
    plain, guided = Request(1024, 1024), Request(1024, 1024, guided=True)
    batched, caching = estimator("sdxl"), estimator("qwen-image-2.1")
    assert (batched.activations(plain).batch, batched.activations(guided).batch) == (1, 2)
    assert batched.activations(guided).attention == pytest.approx(2 * batched.activations(plain).attention)
    one = caching.activations(plain)
    assert caching.activations(guided) == dataclasses.replace(one, cache=2 * one.cache)
