"""What eager decoding costs, with diffusers' GGUF layer as the peer and the `gguf` library as the oracle."""

import gguf
import makers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checkpoints import write_lm
from launches import counted
from safetensors.torch import load_file
from stored_formats import STORED_FORMATS

from lowvram_init import load, load_pipeline
from lowvram_init.quant.check import Sample
from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.kernels import LayerShape
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.system.sizes import GIB, MIB

ROWS, COLUMNS = 1024, 16384


def beside_the_matmul(layer, x):
    """Launches and bytes."""
    with torch.no_grad(), counted() as whole:
        output = layer(x)
    with counted() as matmul:
        F.linear(x, x.new_empty(output.shape[-1], x.shape[-1]))
    return whole.launches - matmul.launches, whole.bytes - matmul.bytes


@pytest.mark.long
@pytest.mark.parametrize("format", ["Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_a_gguf_layer_on_a_roomy_card_costs_no_more_than_diffusers(format, tmp_path, card):
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    name, qtype = "model.layers.0.mlp.down_proj.weight", gguf.GGMLQuantizationType[format]
    lm = write_lm(tmp_path / "lm", hidden_size=ROWS, intermediate_size=COLUMNS, num_hidden_layers=1)
    state = {key: value for file in lm.glob("*.safetensors") for key, value in load_file(file).items()}
    values = makers.write_gguf(tmp_path / "lm.gguf", state, {name: format})[name]
    ours = load(lm, weights=tmp_path / "lm.gguf", dtype=torch.bfloat16).model.layers[0].mlp.down_proj
    theirs = GGUFLinear(COLUMNS, ROWS, compute_dtype=torch.bfloat16, device="meta")
    theirs.weight = GGUFParameter(ours.stored()[0].data.view(torch.uint8), quant_type=qtype)
    x = torch.eye(4, COLUMNS, dtype=torch.bfloat16, device=card)
    (launches, moved), (their_launches, their_bytes) = (beside_the_matmul(layer, x) for layer in (ours, theirs))
    print(f"{format}: {launches} launches for {their_launches}, {moved / their_bytes:.2f} of the bytes")
    assert launches <= their_launches + 2
    assert moved <= 1.1 * their_bytes
    assert torch.equal(ours(x).cpu(), values[:, :4].t().bfloat16())


@pytest.mark.parametrize("kind", [name for name, format in STORED_FORMATS.items() if format.kind == "ggml"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_gguf_values_are_the_librarys_rounded_once(kind, dtype):
    blocks = makers.gguf_blocks(torch.randn(8, 1024), kind, np.random.default_rng(0))
    expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
    assert torch.equal(
        STORED_FORMATS[kind].decode([torch.from_numpy(blocks).view(torch.int8)], dtype), expected.to(dtype)
    )


def test_nf4_values_are_rounded_once():
    format = STORED_FORMATS["nf4"]
    tensors = format.random_tensors(8, 1024, torch.Generator().manual_seed(0))
    assert torch.equal(format.decode(tensors, torch.bfloat16), format.decode(tensors, torch.float32).bfloat16())


@pytest.mark.parametrize("name", STORED_FORMATS)
def test_a_format_tells_the_plan_what_its_decoding_takes(name, card, clean_card):
    format, shape = STORED_FORMATS[name], LayerShape(1024, 2048, False, torch.bfloat16)
    tensors, weights = Sample(Reference(format), shape, card).tensors, 1024 * 2048
    held = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    with counted() as count:
        format.decode_rotated(tensors, torch.bfloat16)
    scratch = (torch.accelerator.max_memory_allocated() - held) / weights - 2
    assert count.bytes / weights == pytest.approx(format.decode_traffic, rel=0.15)
    assert scratch <= format.decode_scratch + 0.05


@pytest.mark.parametrize("name", ["Q4_K", "nf4", "int4"])
def test_runs_of_rows_give_the_whole_layers_product_within_their_scratch(name, card, clean_card):
    format, shape = STORED_FORMATS[name], LayerShape(2048, 2048, True, torch.bfloat16)
    sample = Sample(Reference(format), shape, card)
    x = sample.input(2)
    whole = Reference(format, scratch=GIB).run(x, sample.tensors, sample.bias)
    held = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    assert torch.equal(Reference(format, scratch=2 * MIB).run(x, sample.tensors, sample.bias).cpu(), whole.cpu())
    assert torch.accelerator.max_memory_allocated() - held <= (8 + 2.5) * MIB


def test_only_a_full_card_limits_the_scratch(deep, clean_card):
    def scratch(**options):
        pipeline = load_pipeline(deep, quantization="int4", size="64x64", **options)
        return pipeline.transformer.single_transformer_blocks[0].proj_mlp.kernel.scratch

    assert scratch(vram=clean_card + 80 * MIB) < 40 * MIB < GIB < scratch()


@pytest.mark.parametrize(("format", "most"), [(FP8, 9.1), (INT8, 17.1)])
def test_activations_are_quantized_with_no_float32_copy(format, most):
    x = (torch.randn(64, 4096) * torch.randn(4096).exp()).bfloat16()
    with counted() as count:
        codes, scales = format.quantize_tokens(x)
    exact = format.decode(format.quantize(x), torch.float32)
    assert count.bytes / x.numel() <= most
    assert (codes.float() * scales - x).norm() <= 1.01 * (exact - x).norm()
