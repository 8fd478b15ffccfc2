"""`quantization="auto"` in a real load. `tests/cli/test_full_size_plans.py` pins its rule."""

import ast
import gc
import json
import shlex

import pytest
import torch
from engines import paint_pipeline as paint

from lowvram_init import load, load_pipeline
from lowvram_init.integrations.huggingface import pipelines
from lowvram_init.integrations.single_files import open_model
from lowvram_init.loading.planner import plan_load
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.planning.options import Options
from lowvram_init.quant.linear import QuantizedLayer
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

pytestmark = pytest.mark.long


def formats(module):
    return {m.quantized["weight"].kernel.format.name for m in module.modules() if isinstance(m, QuantizedLayer)}


def test_a_model_that_fits_loses_nothing(flux, lm):
    assert paint(load_pipeline(flux, quantization=" Auto ")) == paint(load_pipeline(flux))
    assert formats(load(lm, quantization="auto")) == set()


@pytest.mark.parametrize(
    ("card", "ram", "format"), [(80, "1GiB", "int8"), pytest.param(56, "4MiB", "int4", marks=pytest.mark.exhaustive)]
)
def test_a_small_card_gets_8_bits_and_a_small_host_4(card, ram, format, deep, clean_card, caplog):
    options = {"vram": clean_card + card * MIB, "ram": ram, "size": "64x64"}
    pipeline = load_pipeline(deep, quantization={"transformer": "auto"}, **options)
    assert (formats(pipeline.transformer), formats(pipeline.text_encoder_2)) == ({format}, set())
    assert f"auto chose {format} for transformer" in caplog.text
    image = paint(pipeline)
    del pipeline
    gc.collect()
    include = ["transformer.*"] if "with the layers that are usually kept" in caplog.text else None
    assert image == paint(load_pipeline(deep, quantization={"transformer": format}, include=include))


def test_an_export_stays_as_it_is_and_a_named_format_stands(flux, tmp_path, cli):
    assert "auto quantizes nothing" in cli("export", flux, tmp_path / "out", "-q", "auto", "--backend", "diffusers")[2]
    assert cli("export", flux, tmp_path / "out", "-q", "fp8", "--backend", "diffusers")[0] == 0
    assert formats(load_pipeline(tmp_path / "out", quantization="auto").transformer) == {"fp8"}
    mixed = load_pipeline(flux, quantization={"default": "auto", "text_encoder_2": "int4"})
    assert (formats(mixed.transformer), formats(mixed.text_encoder_2)) == (set(), {"int4"})


def test_the_printed_line_names_the_chosen_format_and_keeps_ignored_layers(flux, cli):
    asked = {"transformer": {"method": "auto", "ignored_layers": ["proj_mlp"]}}
    line = json.loads(cli("plan", flux, "-q", json.dumps(asked), "--backend", "diffusers", "--json")[1])["python"]
    keywords = {word.arg: ast.literal_eval(word.value) for word in ast.parse(line, mode="eval").body.keywords}
    assert keywords["quantization"]["transformer"] == "int8"
    repeated = load_pipeline(flux, **keywords)
    assert formats(repeated.transformer.single_transformer_blocks[0].proj_mlp) == set()
    assert paint(repeated) == paint(load_pipeline(flux, quantization=asked))


def quantized_layers(module):
    return {name for name, layer in module.named_modules() if isinstance(layer, QuantizedLayer)}


@pytest.fixture
def short_host(deep, cli):
    """Options under which int8 just misses the host, and their plan. In float32, no layer can stay in its file."""

    def plan(quantization, ram):
        flags = ("--vram", f"{vram}B", "--ram", f"{ram}B", "--size", "64x64", "--dtype", "float32", "--json")
        asked = json.dumps({"transformer": quantization})
        return json.loads(cli("plan", deep, "--backend", "diffusers", "-q", asked, *flags)[1])

    vram = 80 * MIB
    ram = plan("int8", MIB)["host_bytes"] - 2 * MIB
    return {"vram": vram, "ram": ram, "size": "64x64"}, plan("auto", ram)


def test_kept_layers_get_8_bits_before_any_gets_4_and_the_printed_lines_repeat_that(short_host, deep, caplog):
    options, found = short_host
    assert (found["fits"], found["formats"]["transformer"], found["include"]) == (True, "int8", ["transformer.*"])
    assert json.loads(shlex.split(found["command"])[-1])["lowvram"]["include"] == ["transformer.*"]
    chosen = load_pipeline(deep, quantization={"transformer": "auto"}, dtype="float32", **options)
    assert "auto chose int8 for transformer, with the layers that are usually kept" in caplog.text
    layers, image = quantized_layers(chosen.transformer), paint(chosen)
    assert "single_transformer_blocks.0.norm.linear" in layers
    del chosen
    gc.collect()
    call = ast.parse(found["python"], mode="eval").body
    repeated = load_pipeline(deep, **{word.arg: ast.literal_eval(word.value) for word in call.keywords})
    assert (quantized_layers(repeated.transformer), paint(repeated)) == (layers, image)


def test_a_rank_with_more_memory_quantizes_the_first_ranks_layers(short_host, deep):
    def layers(given, agree):
        options = Options.parse(given, {"transformer": "auto"})
        _, model = pipelines.build(open_model(str(deep), None), options, torch.float32, None)
        planned = plan_load(model, options, RuntimeConfig(devices.resolve(None), plan_only=True, agree=agree))
        return {weight.name: weight.format.name for weight in planned.model.weights() if weight.format}

    sent = []
    first = layers(short_host[0], lambda value: sent.append(value) or value)
    assert layers({}, lambda value: sent.pop(0)) == first != layers({}, dict)
    assert "single_transformer_blocks.0.norm.linear.weight" in first
