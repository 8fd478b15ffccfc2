"""GPT-2 keeps its weights as [in, out]. Each output must still get a scale of its own."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import logits, relative_error, stock_lm
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from lowvram_init import load

LAYER = "transformer.h.0.mlp.c_fc"


@pytest.fixture
def gpt2(tmp_path):
    """One output of each layer is a thousand times the others, which would round them away under a shared scale."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=2, vocab_size=256, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.get_submodule(LAYER).weight.data[:, 0] *= 1000
    model.save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


def weight_of(model):
    return model.get_submodule(LAYER).weight.clone().cpu()


@pytest.mark.parametrize(("format", "most"), [("int8", 0.01), ("fp8", 0.04), ("int8-convrot", 0.01), ("int4", 0.1)])
def test_a_large_output_costs_the_others_nothing(format, most, gpt2):
    found, exact = weight_of(load(gpt2, quantization=format)), weight_of(stock_lm(gpt2))
    assert 0 < relative_error(found[:, 1:], exact[:, 1:]) < most


def test_an_export_and_a_cache_entry_hold_the_same(gpt2, tmp_path, cli, caplog):
    expected = load(gpt2, quantization="int8", ignore=["*h.1.attn*"])
    assert cli("export", gpt2, tmp_path / "out", "-q", "int8", "--ignore", "*h.1.attn*")[0] == 0
    cached = {"quantization": "int8", "ignore": ["*h.1.attn*"], "cache_dir": tmp_path / "cache"}
    with caplog.at_level("INFO", "lowvram_init"):
        models = [load(tmp_path / "out"), load(gpt2, **cached), load(gpt2, **cached)]
    assert caplog.text.count("Writing the cache entry") == 1
    for model in models:
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits(model), logits(expected))


def test_an_export_with_a_scale_for_each_input_still_opens():
    """Release 0.2.0 wrote these files, and they are never written again."""
    folder = Path(__file__).parents[1] / "data/export-v2-gpt2"
    model = load(folder, device="cpu")
    assert model.state_dict()[f"{LAYER}.weight"].dtype == torch.int8
    expected = torch.tensor(json.loads(folder.with_suffix(".logits.json").read_text()))
    torch.testing.assert_close(model(torch.arange(4)[None]).logits[0, -1], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@torch.no_grad()
def test_trained_weights_lose_no_more_than_under_torchao():
    name = "openai-community/gpt2"
    found, peer = logits(load(name, quantization="int8", device="cpu")), stock_lm(name)
    exact = logits(peer)
    for layer in peer.modules():
        if isinstance(layer, transformers.Conv1D):
            linear = torch.nn.Linear(layer.nx, layer.nf)
            linear.weight.copy_(layer.weight.T)
            quantize_(linear, Int8WeightOnlyConfig())
            layer.weight.copy_(linear.weight.dequantize().T)
    ours, theirs = relative_error(found, exact), relative_error(logits(peer), exact)
    print(f"{ours:.2%}, against torchao's {theirs:.2%}")
    assert 0 < ours <= 1.001 * theirs
