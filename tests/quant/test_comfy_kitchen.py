"""comfy-kitchen's kernels, through its CPU code and against the rules of its CUDA backend."""

import dataclasses

import makers
import pytest
import torch
from checkpoints import logits, relative_error, write_lm
from comfy_kitchen.backends import cuda, eager
from comfy_kitchen.registry import registry
from launches import counted
from safetensors.torch import load_file
from stored_formats import STORED_FORMATS

from lowvram_init import load
from lowvram_init.quant.check import Sample, find_fault
from lowvram_init.quant.choice import candidates
from lowvram_init.quant.kernels import LayerShape
from lowvram_init.quant.kernels.kitchen import KitchenKernel
from lowvram_init.system import device as devices

CPU = torch.device("cpu")
OPERATORS = {
    "int8-convrot": ["comfy_kitchen.int8_linear"],
    "int4": ["lowvram.comfy_kitchen_w4a8"],
    "int6": ["lowvram.comfy_kitchen_w4a8"],
    "fp8": ["comfy_kitchen.dequantize_fp8", "aten.addmm"],
    "fp8-e5m2": ["comfy_kitchen.dequantize_fp8", "aten.addmm"],
    "nvfp4": ["aten.clone", "comfy_kitchen.dequantize_nvfp4", "aten.addmm"],
}
SHAPE = LayerShape(256, 512, True, torch.bfloat16, one_scale=True)


def kitchen(name):
    return next(kernel for kernel in candidates(STORED_FORMATS[name]) if isinstance(kernel, KitchenKernel))


@pytest.fixture
def cuda_rules(monkeypatch):
    """A backend with CUDA's rules and the CPU's code, on a card of capability 7.5, where no compiler is tried."""
    monkeypatch.setattr(cuda, "_CUBLASLT_AVAILABLE", True)
    anywhere = frozenset({"cpu", "softcard"})
    rules = {
        name: dataclasses.replace(rule, default_devices=anywhere) for name, rule in cuda._build_constraints().items()
    }
    for attribute in ("_backends", "_capabilities", "_constraints", "_unavailable"):
        monkeypatch.setattr(registry, attribute, dict(getattr(registry, attribute)))
    registry.register("cuda", eager, rules)
    monkeypatch.setitem(vars(registry), "_compute_capability", (7, 5))
    monkeypatch.setattr(devices, "capability", lambda device: (7, 5))


@pytest.mark.parametrize("name", OPERATORS)
def test_a_layer_is_its_operator_on_the_stored_tensors(name):
    kernel = kitchen(name)
    assert find_fault(kernel, SHAPE, CPU) is None
    sample = Sample(kernel, SHAPE, CPU)
    x = sample.input(33)
    with counted() as count:
        expected = kernel.run(x, sample.tensors, sample.bias)
    assert count.operators == OPERATORS[name]
    torch.compiler.reset()
    compiled = torch.compile(kernel.run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x, sample.tensors, sample.bias), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_its_fallback_to_other_backends_is_not_taken(name):
    assert "would use its" in kitchen(name).why_not(SHAPE, CPU)


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        *[(kind, "comfy-kitchen") for kind in ("int8-convrot", "int8-convrot-64", "w4a8", "w6a8", "fp8", "nvfp4")],
        ("w4a8-uniform", "reference"),  # its CUDA code rotates only groups of 256
        ("int8-rows", "reference"),
    ],
)
def test_a_denoiser_from_a_comfyui_file_takes_it_by_default(kind, kernel, cuda_rules, flux, tmp_path):
    import diffusers

    config = diffusers.FluxTransformer2DModel.load_config(flux / "transformer")
    sizes = {"num_layers": 0, "num_single_layers": 1, "num_attention_heads": 256 // config["attention_head_dim"]}
    diffusers.FluxTransformer2DModel.from_config(config, **sizes).save_pretrained(tmp_path / "dit")
    state, name = load_file(next(tmp_path.glob("dit/*.safetensors"))), "single_transformer_blocks.0.proj_mlp"
    values = makers.write_comfy(tmp_path / "dit.safetensors", state, {f"{name}.weight": kind})
    layer = load(tmp_path / "dit", weights=tmp_path / "dit.safetensors", dtype=torch.bfloat16).get_submodule(name)
    assert layer.kernel.name == kernel
    x = torch.randn(40, 256).bfloat16()
    expected = x.float() @ values[f"{name}.weight"].t() + values[f"{name}.bias"]
    assert relative_error(layer(x.to(layer.bias.device)).cpu(), expected) < 0.015


def test_an_encoder_takes_its_decoders_only_where_all_rows_share_a_scale(cuda_rules, tmp_path):
    lm = write_lm(tmp_path / "lm", hidden_size=256, intermediate_size=256)
    state = {key: value for file in lm.glob("*.safetensors") for key, value in load_file(file).items()}
    up, down = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
    makers.write_comfy(tmp_path / "a.safetensors", state, {up: "fp8", down: "int8-convrot"})
    makers.write_fp8(tmp_path / "b.safetensors", state, [up], "rows")
    one, rows = (load(lm, weights=tmp_path / f"{name}.safetensors") for name in "ab")
    mlp = one.model.layers[0].mlp
    assert (mlp.up_proj.kernel.name, mlp.down_proj.kernel.name) == ("comfy-kitchen", "reference")
    assert rows.model.layers[0].mlp.up_proj.kernel.name == "reference"
    assert relative_error(logits(one), logits(load(lm, weights=tmp_path / "a.safetensors", kernel="reference"))) < 0.02
