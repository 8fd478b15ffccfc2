"""Each family through vLLM-Omni, against the stock loader."""

import json
import re
from pathlib import Path

import pytest
import torch
from engines import engine, stream_everything, tiny_z_image

from lowvram_init.cli.backend import prepared
from lowvram_init.cli.commands.target import Target
from lowvram_init.cli.main import make_parser
from lowvram_init.cli.probes.images import psnr
from lowvram_init.model.kinds import Kind

pytestmark = pytest.mark.slow
PINNED = json.loads((Path(__file__).parents[1] / "quantized_layers.json").read_text())
FAMILIES = [name for name in PINNED if name != "qwen-image-2.1"]  # which has test_omni.py to itself
REQUESTS = {"qwen-image-edit": {"references": 1}, "wan": {"num_frames": 5, "steps": 4}}


def quantized_checkpoint_names(model, backend):
    """Block numbers become `*`, with a count, so that the pinned list stays readable."""
    target = Target(make_parser().parse_args(["plan", str(model), "-q", "int8", "--backend", backend]))
    with prepared(target, plan_only=True) as (_, _, planned):
        names = [
            f"{c.name}.{n}" for c in planned.model.components for w in c.weights if w.format for n in w.checkpoint_names
        ]
    patterns = [re.sub(r"\.\d+\.", ".*.", name, count=1).removesuffix(".weight") for name in names]
    return {pattern: patterns.count(pattern) for pattern in sorted(set(patterns))}


@pytest.fixture(scope="module")
def baselines(families):
    """Images by family and quantization. The first test leaves here the two that the others compare with."""

    class Images(dict):
        def __missing__(self, key):
            family, quantization = key
            with engine(families[family], quantization=quantization) as running:
                self[key] = running.paint(**REQUESTS.get(family, {}))
            return self[key]

    return Images()


@pytest.mark.parametrize("family", [*FAMILIES, "krea2", "ernie"])  # two that the loader was not written for
def test_a_family_matches_the_stock_loader(family, families, baselines):
    model, request = families[family], REQUESTS.get(family, {})
    with engine(model, stock=True) as stock:
        expected = stock.paint(**request)
    with engine(model) as plain:
        assert plain.paint(**request).tobytes() == expected.tobytes()
        assert not [note for note in plain.runner.loaded.report.notes if "ordinary way" in note]
    with engine(model, quantization="int8") as int8:
        image = int8.paint(**request)
        baselines.update({(family, None): expected, (family, "int8"): image})
        assert 35 <= psnr(expected, image) < 100
        assert not any(tensor.is_meta for tensor in int8.runner.pipeline.state_dict().values())
        parameters = int8.runner.pipeline.named_parameters()
        scales = [p.data for name, p in parameters if name.startswith("transformer") and "weight_scale" in name]
        torch._foreach_neg_(scales)
        control = psnr(expected, int8.paint(**request))
        print(f"{family}: {psnr(expected, image):.1f} dB, and {control:.1f} dB with the DiT's scales negated")
        assert control < 30, "the quantized layers must matter to the image"
        torch._foreach_neg_(scales)
        stream_everything(int8.residency)
        assert int8.paint(**request).tobytes() == image.tobytes()


@pytest.mark.parametrize("family", PINNED)
def test_both_backends_quantize_the_pinned_layers(family, families, tiny):
    model = tiny if family == "qwen-image-2.1" else families[family]
    with tiny_z_image():
        assert quantized_checkpoint_names(model, "omni") == PINNED[family]
    if family != "qwen-image-2.1":  # the installed diffusers lacks it
        assert quantized_checkpoint_names(model, "diffusers") == PINNED[family]


@pytest.mark.parametrize("flag", ["enable_cpu_offload", "enable_layerwise_offload"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen-image-edit"])
def test_a_family_works_under_an_offload_flag(family, flag, families, baselines):
    model, request = families[family], REQUESTS.get(family, {})
    expected = baselines[family, "int8"].tobytes()
    with engine(model, quantization="int8", **{flag: True}) as offloaded:
        assert [offloaded.paint(**request).tobytes() for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen-image-edit"])
def test_a_family_streams_the_same_fp8_image_from_its_export(family, families, baselines, tmp_path, cli):
    model, request = families[family], REQUESTS.get(family, {})
    with tiny_z_image():
        assert cli("export", model, tmp_path / "out", "-q", "fp8")[0] == 0
    unquantized, expected = baselines[family, None], baselines[family, "fp8"]
    assert 25 <= psnr(unquantized, expected) < 100
    with engine(tmp_path / "out") as exported:
        stream_everything(exported.residency)
        assert exported.paint(**request).tobytes() == expected.tobytes()
        groups = [group for group in exported.residency.groups if group.kind is not Kind.NON_BLOCK]
        assert sum(group.host_cost for group in groups) < 0.02 * sum(group.nbytes for group in groups)
