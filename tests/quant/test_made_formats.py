"""The rotated formats that lowvram makes, with comfy-kitchen as the oracle."""

import json

import pytest
import torch
from checkpoints import logits, relative_error, stock_lm, write_lm
from comfy_kitchen.backends.eager import quantization, w4a8_int8

from lowvram_init import load
from lowvram_init.quant.formats import FORMATS, INT8
from lowvram_init.quant.rotation import rotate

CONVROT, INT4 = FORMATS["int8-convrot"], FORMATS["int4"]


@pytest.fixture
def weight():
    torch.manual_seed(0)
    weight = torch.randn(64, 1024) * (torch.randn(1024) / 2).exp() * (torch.randn(64, 1) * 2).exp()
    weight[3] = 0
    return weight


@pytest.mark.parametrize("size", [4, 16, 64, 256, 1024])
@pytest.mark.parametrize("step", [16, 256])
def test_the_rotation_is_comfy_kitchens(size, step, weight):
    expected = quantization.rotate_int8_convrot_weight(weight, size)
    assert relative_error(rotate(weight, size, step), expected) < 1e-6


def test_comfy_kitchen_decodes_our_rotated_int8_and_makes_none_better(weight):
    ours = CONVROT.decode(CONVROT.quantize(weight), torch.float32)
    assert relative_error(quantization.dequantize_int8_convrot_weight(*CONVROT.quantize(weight), 256), ours) < 1e-6
    theirs = quantization.dequantize_int8_convrot_weight(*quantization.quantize_int8_convrot_weight(weight, 256), 256)
    assert relative_error(ours, weight) <= 1.01 * relative_error(theirs, weight)


def test_comfy_kitchen_decodes_our_int4_and_makes_none_better(weight):
    packed, group_scales, row_scales = tensors = INT4.quantize(weight)
    ours = INT4.decode(tensors, torch.float32)
    arguments = packed, group_scales.view(torch.float8_e4m3fn), row_scales.flatten(), torch.tensor(INT4.codebook)
    assert relative_error(w4a8_int8.dequantize_w4a8_int8_weight(*arguments, output_dtype=torch.float32), ours) < 1e-6
    packed, group_scales, row_scales, _, codebook = w4a8_int8.quantize_w4a8_int8_weight(weight)
    theirs = w4a8_int8.dequantize_w4a8_int8_weight(
        packed, group_scales, row_scales, codebook, output_dtype=torch.float32
    )
    assert relative_error(ours, weight) <= relative_error(theirs, weight)
    assert not ours[3].any() or ours[3].abs().max() < 1e-15


def test_no_other_stored_scale_would_serve_an_int4_group_better(weight):
    tensors = INT4.quantize(weight)
    steps = (rotate(weight, 256) / tensors[2]).view(-1, 16)
    ours = ((rotate(INT4.decode(tensors, torch.float32), 256) / tensors[2]).view(-1, 16) - steps).square().sum(1)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # every positive one
    choices = torch.outer(scales, torch.tensor(INT4.codebook)).round().clamp(-127, 127)
    least = torch.stack([(steps[..., None] - values).square().amin(-1).sum(1) for values in choices]).amin(0)
    assert ours.sum() <= 1.005 * least.sum()


def test_int4_is_encoded_on_a_card_within_its_scratch(weight, card, clean_card):
    weight = weight.repeat(16, 1)
    tensors = INT4.encode(weight.to(card))
    assert torch.accelerator.max_memory_allocated() - clean_card <= INT4.scratch_per_weight * weight.numel()
    assert all(map(torch.equal, (tensor.cpu() for tensor in tensors), INT4.quantize(weight)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_its_int4_row_scale(value, weight):
    weight[5, 7] = value
    assert INT4.quantize(weight)[2].isfinite().flatten().tolist() == [row != 5 for row in range(len(weight))]


@pytest.mark.parametrize(("name", "limit"), [("int8-convrot", 0.03), ("int4", 0.2)])
def test_a_model_loads_is_planned_cached_and_exported(name, limit, tmp_path, cli):
    lm = write_lm(tmp_path / "lm", hidden_size=128, intermediate_size=168)  # no rotation divides 168
    model = load(lm, quantization=name)
    expected, mlp = logits(model), model.model.layers[0].mlp
    assert (mlp.up_proj.kernel.format.rotation, mlp.down_proj.kernel.format) == (64, INT8)
    assert 0 < relative_error(expected, logits(stock_lm(lm))) < limit
    assert relative_error(logits(load(lm, quantization=name, kernel="w8a8")), expected) < 0.05
    planned = json.loads(cli("plan", lm, "-q", name, "--json")[1])["device_bytes"]
    assert planned == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert cli("export", lm, tmp_path / "out", "-q", name)[0] == 0
    assert torch.equal(logits(load(tmp_path / "out", quantization=name)), expected)
    assert torch.equal(logits(load(lm, quantization=name, cache_dir=tmp_path / "cache")), expected)
