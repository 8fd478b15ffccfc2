"""A start with `cache_dir` equals one without, whatever the start before it was given."""

import functools
import itertools
import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import makers
import pytest
import torch
import trainers
from adapters import DIT
from checkpoints import logits
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from lowvram_init import load, load_pipeline
from lowvram_init.loading import cache_keys

pytestmark = pytest.mark.long
FIRST_KEY = runpy.run_path(str(Path(__file__).parents[1] / "data/first_cache_key.py"))["source_key"]
LOW = DIT.replace("transformer", "transformer_2")


def adapter_file(path, state, adapter, ending, seed):
    torch.manual_seed(seed)
    layers = [name.removesuffix(".weight") for name in state if name.endswith(f"{ending}.weight")]
    return trainers.write(path, trainers.adapt(dict(state), layers, adapter, ""))


@pytest.fixture(scope="module")
def wan(families, tmp_path_factory):
    """Sets of options for Wan, and a function that gives the weights of a start."""
    base, folder = families["wan"], tmp_path_factory.mktemp("wan-files")
    state = load_file(base / DIT)
    high, low = (shutil.copy(base / file, folder / f"{n}.safetensors") for n, file in enumerate([DIT, LOW]))
    makers.write_gguf(folder / "high.gguf", state, makers.in_turn(state, ["Q8_0"]))
    lora = adapter_file(folder / "lora.safetensors", state, trainers.lora, "to_q", 0)
    dora = adapter_file(folder / "dora.safetensors", state, trainers.dora, "to_q", 1)
    choices = {
        "components": [
            {},
            {"transformer": base / LOW, "transformer_2": base / DIT},
            {"transformer": high, "transformer_2": low},
            {"transformer": low, "transformer_2": high},
            {"transformer": folder / "high.gguf"},
        ],
        "loras": [
            [], [lora], [lora, lora], [{"path": lora, "scale": 0.5}], [{"path": lora, "component": "transformer_2"}],
            [lora, dora], [dora, lora],
        ],
        "quantization": ["int8", "fp8"],
        "ignore": [[], ["*to_q"]],
        "dtype": ["bfloat16", "float32"],
    }  # fmt: skip

    def weights(picks, cache_dir=None):
        options = {name: values[pick] for (name, values), pick in zip(choices.items(), picks, strict=True)}
        pipeline = load_pipeline(base, device="cpu", cache_dir=cache_dir, **options)
        return [getattr(pipeline, name).state_dict() for name in ("transformer", "transformer_2")]

    expected = functools.cache(weights)

    def check(picks, cache_dir):
        for got, wanted in zip(weights(picks, cache_dir), expected(picks), strict=True):
            assert got.keys() == wanted.keys()
            assert [name for name in got if not torch.equal(got[name], wanted[name])] == [], picks

    return [len(values) for values in choices.values()], check


def test_each_start_equals_one_with_no_cache_after_a_start_with_the_same_files(wan, tmp_path):
    """Neighbours differ only in which DiT gets a file, or in the strength, number or order of the LoRAs."""
    for components, loras in [(0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (0, 3), (0, 2), (0, 4), (0, 5), (0, 6)]:
        wan[1]((components, loras, 0, 0, 0), tmp_path)


@pytest.mark.exhaustive
@settings(max_examples=25)
@given(data=st.data())
def test_for_any_two_sets_of_options_the_second_start_equals_one_with_no_cache(wan, tmp_path_factory, data):
    counts, check = wan
    first = data.draw(st.sampled_from(list(itertools.product(*map(range, counts)))))
    second = tuple(
        data.draw(st.just(pick) | st.integers(0, count - 1)) for pick, count in zip(first, counts, strict=True)
    )
    cache = tmp_path_factory.mktemp("cache")
    check(first, cache)
    check(second, cache)


def test_a_link_under_a_folder_called_snapshots_is_followed(lm, tmp_path):
    (folder := tmp_path / "snapshots").mkdir()
    link, state = folder / "latest.safetensors", load_file(lm / "model.safetensors")
    for step in (1, 2):
        link.unlink(missing_ok=True)
        link.symlink_to(adapter_file(folder / f"{step}.safetensors", state, trainers.lora, "v_proj", step))
        options = {"quantization": "int8", "device": "cpu", "loras": [link]}
        got, expected = (load(lm, cache_dir=cache, **options) for cache in (tmp_path / "cache", None))
        assert torch.equal(logits(got), logits(expected))


def keys_in(cache):
    return [json.loads(path.read_text())["source_key"] for path in sorted(cache.glob("*/lowvram.json"))]


def is_kept(base, cache, first, second):
    """Whether an entry with the first kind of key, written for the `first` options, serves the `second`."""
    with mock.patch.object(cache_keys, "source_key", FIRST_KEY):
        load_pipeline(base, quantization="int8", device="cpu", cache_dir=cache, **first)
    (before,) = keys_in(cache)
    load_pipeline(base, quantization="int8", device="cpu", cache_dir=cache, **second)
    (after,) = keys_in(cache)
    return after == before


def test_an_entry_with_the_first_kind_of_key_opens_only_where_that_key_has_one_meaning(flux, families, tmp_path):
    tune = {"components": {"transformer": shutil.copy(flux / DIT, tmp_path / "tune.safetensors")}}
    assert is_kept(flux, tmp_path / "plain", {}, {})
    assert is_kept(flux, tmp_path / "tune", tune, tune)
    base = families["wan"]
    swapped = {"components": {"transformer": base / LOW, "transformer_2": base / DIT}}
    assert not is_kept(base, tmp_path / "swapped", swapped, {})
