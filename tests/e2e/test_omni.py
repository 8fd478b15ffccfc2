"""Qwen-Image-2.1 through vLLM-Omni: quality, placement, offload, strictness."""

import gc
import json
import random
import shutil
import threading

import pytest
import torch
from checkpoints import edit_json, edit_tensors, with_marks
from engines import engine, stream_everything
from planted import FAULTS, planted
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig

from lowvram_init import LowVramError, OptionError
from lowvram_init.cli.probes.images import psnr
from lowvram_init.planning.activations import ActivationEstimator, Activations
from lowvram_init.planning.plan import Place
from lowvram_init.quant import choice
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.system.sizes import MIB

pytestmark = pytest.mark.slow
DIT = "transformer/diffusion_pytorch_model.safetensors"
OFFLOAD_FLAGS = ["enable_cpu_offload", "enable_layerwise_offload"]


def refusal(model, **config):
    with pytest.raises(LowVramError) as raised, engine(model, **config):
        pass
    return str(raised.value)


def image_of(model, **config):
    with engine(model, **config) as running:
        return running.paint()


@pytest.fixture(scope="module")
def stock_image(small):
    return image_of(small, stock=True)


@pytest.fixture(scope="module")
def tiny_int8(tiny):
    return image_of(tiny, quantization="int8").tobytes()


@pytest.mark.parametrize("config", [{}, {"quantization": "auto"}])
def test_no_quantization_gives_the_stock_loaders_bytes(config, small, stock_image):
    assert image_of(small, **config).tobytes() == stock_image.tobytes()


def test_auto_quantizes_on_a_small_card_and_says_why(small, clean_card, caplog):
    with engine(small, quantization="auto", lowvram={"vram": clean_card + 80 * MIB, "size": "128x128"}) as running:
        assert {kernel.format.name for kernel in running.quantized["transformer"].values()} == {"int8"}
    assert "auto chose int8 for transformer: it would stream unquantized" in caplog.text


@pytest.mark.parametrize(
    ("quantization", "decibels"), [("int8", 43), pytest.param("fp8", 38, marks=pytest.mark.exhaustive)]
)
def test_quantized_images_are_close(quantization, decibels, small, stock_image):
    found = psnr(stock_image, image_of(small, quantization=quantization))
    print(f"{quantization}: {found:.1f} dB")
    assert decibels <= found < 100


def test_every_placement_gives_the_same_bytes(small, clean_card, monkeypatch, caplog):
    config = {"quantization": "int8", "vae_use_tiling": True}
    with engine(small, **config) as roomy:
        assert not any(
            module._forward_pre_hooks or module._compiled_call_impl for module in roomy.runner.pipeline.modules()
        )
        expected, larger = roomy.paint().tobytes(), roomy.paint(512, steps=1).tobytes()
        stream_everything(roomy.residency)
        assert roomy.paint().tobytes() == expected
    gc.collect()
    held = torch.accelerator.memory_allocated()
    assert held == clean_card
    with engine(small, lowvram={"vram": held + 64 * MIB, "size": "128x128"}, **config) as tight:
        assert 0 < tight.runner.loaded.plan.step_bytes < 50 * MIB
        assert tight.paint().tobytes() == expected
    with engine(small, lowvram={"vram": held + 150 * MIB, "size": "128x128"}, **config) as surprised:
        monkeypatch.setattr(ActivationEstimator, "activations", lambda self, request: Activations())
        assert surprised.paint(512, steps=1).tobytes() == larger
        assert "Trying again" in caplog.text


@pytest.mark.parametrize("flag", OFFLOAD_FLAGS)
def test_an_offload_flag_gives_the_same_bytes_and_keeps_the_card_empty(flag, tiny, tiny_int8, caplog):
    with engine(tiny, quantization="int8", enforce_eager=False, **{flag: True}) as running:
        assert running.runner.offload_backend is None
        assert running.runner.pipeline.transformer._decode_graph_manager is None  # a graph would replay moved weights
        sizes = {c.name: (c.device_bytes, c.host_bytes) for c in running.runner.loaded.report.components}
        assert [name for name, (card, host) in sizes.items() if card < host] == ["text_encoder", "transformer"]
        assert [running.paint().tobytes() for _ in range(2)] == [tiny_int8] * 2
        assert all(group.offloaded for group in running.residency.groups if group.kind.streams)
    assert ("each denoising step: 0 MiB" in caplog.text) == (flag == "enable_cpu_offload")


@pytest.mark.parametrize("dit", [None, "int8"])
@pytest.mark.parametrize("encoder", [None, "fp8"])
def test_each_component_has_its_own_quantization_inside_the_budget(dit, encoder, small, clean_card):
    options = {"vram": clean_card + 60 * MIB, "size": "128x128"}
    with engine(small, quantization={"transformer": dit, "text_encoder": encoder}, lowvram=options) as running:
        counts = {name: len(layers) for name, layers in running.quantized.items()}
        assert counts == {"transformer": 80 if dit else 0, "text_encoder": 126 if encoder else 0, "vae": 0}
        assert running.runner.loaded.report.device_peak_bytes <= clean_card + 60 * MIB


def test_ignoring_one_part_of_a_fused_layer_keeps_all_of_it(tiny):
    quantization = {"transformer": {"method": "int8", "ignored_layers": ["img_mlp"]}}
    with engine(tiny, quantization=quantization, lowvram={"ignore": ["transformer.*.attn.to_k.weight"]}) as running:
        assert list(running.quantized["transformer"]) == [f"transformer_blocks.{i}.attn.to_out" for i in range(6)]


def test_streamed_blocks_compile_once_for_all_also_under_an_offload_flag(tiny, tiny_int8):
    from torch._dynamo.testing import CompileCounterWithBackend
    from vllm_omni.diffusion.compile import regionally_compile

    torch.compiler.reset()
    counter, graphs = CompileCounterWithBackend("aot_eager"), []
    for has_flag in (False, True):
        with engine(tiny, quantization="int8", enforce_eager=False, enable_layerwise_offload=has_flag) as running:
            dit = running.runner.pipeline.transformer
            assert dit._decode_graph_manager is None
            if not has_flag:
                stream_everything(running.residency)
            regionally_compile(dit, backend=counter, dynamic=True)
            for block in dit.transformer_blocks:
                block.register_forward_hook(lambda *args: graphs.append(counter.frame_count))
            with torch.compiler.set_stance("fail_on_recompile" if has_flag else "default"):
                assert running.paint().tobytes() == tiny_int8
    torch.compiler.reset()
    assert graphs[0] > 0
    assert [len(set(step)) for step in (graphs[:6], graphs[6:])] == [1, 1]


def test_whole_model_compilation_is_refused_where_blocks_move(small, tiny, clean_card, reads):
    config = {"quantization": "int8", "enforce_eager": False, "diffusion_compile_granularity": "full"}
    assert "Whole-model compilation" in refusal(
        small, lowvram={"vram": clean_card + 60 * MIB, "size": "64x64"}, **config
    )
    assert not reads
    with engine(tiny, **config) as running:
        assert running.residency.offloadable_bytes() == 0


def test_planted_kernels_never_reach_an_image(flux, monkeypatch, caplog):
    expected = image_of(flux, quantization="fp8", lowvram={"kernel": "reference"}).tobytes()
    monkeypatch.setattr(choice, "KERNELS", [*map(planted, FAULTS), Reference])
    assert image_of(flux, quantization="fp8").tobytes() == expected
    lines = [line for line in caplog.messages if "Passing over" in line]
    assert all(why in line for why, line in zip(FAULTS.values(), lines, strict=True))


def test_a_torchao_config_is_applied_in_the_server(tiny):
    with engine(tiny, quantization=Int8WeightOnlyConfig(set_inductor_config=False)) as running:
        assert (
            type(running.runner.pipeline.transformer.transformer_blocks[0].attn.to_qkv.weight).__name__ == "Int8Tensor"
        )
        image = running.paint()
    assert 35 < psnr(image_of(tiny), image) < 100


def test_every_fault_of_a_dit_checkpoint_is_named_at_once(tiny, tmp_path, reads):
    def spoil(tensors):
        del tensors["transformer_blocks.1.attn.to_k.weight"], tensors["transformer_blocks.2.attn.to_out.0.weight"]
        tensors["transformer_blocks.3.attn.to_v.weight"] = torch.zeros(64, 128)
        tensors["transformer_blocks.4.img_mlp.proj.weight"] = torch.zeros(768, 128)
        tensors["transformer_blocks.9.attn.to_q.weight"] = torch.zeros(128, 128)

    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_tensors(folder / DIT, spoil)
    edit_tensors(
        folder / "text_encoder/model.safetensors", lambda tensors: tensors.pop("model.visual.pos_embed.weight")
    )
    lines = {line for line in refusal(folder, quantization="int8").splitlines() if line.startswith("  - ")}
    expected = [
        "lacks the tensor 'transformer_blocks.1.attn.to_k.weight'",
        "lacks the tensor 'transformer_blocks.2.attn.to_out.0.weight'",
        "'transformer_blocks.3.attn.to_v.weight' has shape [64, 128]",
        "'transformer_blocks.4.img_mlp.proj.weight' has shape [768, 128]",
        "no place for 'transformer_blocks.9.attn.to_q.weight'",
        "lacks the tensor 'model.visual.pos_embed.weight'",
    ]
    assert [sum(part in line for line in lines) for part in expected] == [1] * len(lines)
    assert not reads


def test_a_non_finite_weight_stops_the_load_and_leaves_nothing(tiny, tiny_int8, tmp_path, clean_card):
    from diffusers import ModelMixin
    from vllm_omni.diffusion.worker import diffusion_model_runner

    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_tensors(
        folder / DIT, lambda tensors: tensors["transformer_blocks.5.attn.to_v.weight"][3, 3].fill_(float("nan"))
    )
    patchable = [diffusion_model_runner.DiffusersPipelineLoader, vars(ModelMixin)["from_pretrained"]]
    assert "'transformer_blocks.5.attn.to_v.weight' holds NaN" in refusal(folder, quantization="int8")
    assert [diffusion_model_runner.DiffusersPipelineLoader, vars(ModelMixin)["from_pretrained"]] == patchable
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lowvram")]
    assert torch.accelerator.memory_allocated() - clean_card < 100_000
    assert image_of(tiny, quantization="int8").tobytes() == tiny_int8


def test_fused_parts_and_biases_may_come_in_any_order_across_shards(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    tensors = list(load_file(flux / DIT).items())
    random.Random(0).shuffle(tensors)
    (folder / DIT).unlink()
    for number in range(5):
        save_file(dict(tensors[number::5]), folder / DIT.replace(".safe", f"-{number + 1:05d}-of-00005.safe"))
    assert image_of(folder, quantization="int8").tobytes() == image_of(flux, quantization="int8").tobytes()


def test_awkward_folders_reach_the_server(tiny, tiny_int8, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "my 模型")
    for part in (folder, *filter(lambda path: path.is_dir(), folder.iterdir())):
        with_marks(part)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert image_of("~/my 模型/", quantization="int8").tobytes() == tiny_int8


def test_an_already_quantized_pipeline_is_refused_by_file(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "transformer/config.json", quantization_config={"quant_method": "sdnq"})
    assert "transformer/config.json has a quantization_config (sdnq)" in refusal(folder)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_an_export_serves_the_same_bytes_from_its_files(quantization, small, tmp_path, cli, clean_card):
    assert cli("export", small, tmp_path / "out", "-q", quantization)[0] == 0
    expected = image_of(small, quantization=quantization).tobytes()
    gc.collect()
    with engine(tmp_path / "out", lowvram={"vram": clean_card + 60 * MIB, "size": "128x128"}) as running:
        plan = running.runner.loaded.plan
        assert (plan.host_bytes, plan.bytes_in(Place.FILE) > 60 * MIB) == (0, True)
        assert running.paint().tobytes() == expected


def test_the_server_uses_a_cache_under_the_offload_flags_too(tiny, tiny_int8, tmp_path):
    for config in ({}, {"enable_cpu_offload": True}, {"enable_layerwise_offload": True}):
        assert (
            image_of(tiny, quantization="int8", lowvram={"cache_dir": str(tmp_path)}, **config).tobytes() == tiny_int8
        )
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 1


def test_a_deploy_file_chooses_the_format_and_its_options(tiny, tiny_int8, tmp_path):
    stage = {"stage_id": 0, "load_format": "lowvram", "gpu_memory_utilization": 0.5}
    stage["additional_config"] = {"lowvram": {"ram": "3 GiB"}}
    (tmp_path / "deploy.yaml").write_text(json.dumps({"quantization": "int8", "stages": [stage]}))
    with engine(tiny, stock=True, deploy_config=str(tmp_path / "deploy.yaml")) as running:
        budget = running.runner.loaded.plan.budget
        assert (budget.host, budget.card_source) == (3072 * MIB, "--gpu-memory-utilization")
        assert running.paint().tobytes() == tiny_int8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"enable_distributed_layerwise_offload": True}, "Distributed layerwise offload"),
        ({"diffusion_load_format": "diffusers"}, "The diffusers adapter"),
        ({"quantization": "bitsandbytes"}, "does not make the quantization 'bitsandbytes'"),
        ({"quantization": {"text_encodr": "int8"}}, "'text_encodr' matches no layer"),
        ({"lowvram": {"vrma": "8g"}}, "Did you mean 'vram'"),
        ({"use_hsdp": True, "hsdp_shard_size": 1}, "HSDP"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, message, tiny, reads):
    assert message in refusal(tiny, **config)
    assert not reads


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        ("    additional_config:\n      low_vram:\n        vram: 1GiB\n", "low_vram"),
        ("    additional_config:\n      lowvram:\n      vram: 1GiB\n", "vram"),
    ],
)
def test_a_budget_that_a_deploy_file_would_drop_is_refused(lines, key, tiny, tmp_path):
    (deploy := tmp_path / "deploy.yaml").write_text(f"stages:\n  - stage_id: 0\n    load_format: lowvram\n{lines}")
    with (
        pytest.raises(OptionError, match=f"has '{key}'.*under it lowvram"),
        engine(tiny, stock=True, deploy_config=str(deploy)),
    ):
        pass
