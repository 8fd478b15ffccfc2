"""Language models through vLLM's own `get_model_loader`."""

import re
import shutil
import threading

import pytest
import torch
from checkpoints import K_PROJ, edit_tensors, write_lm

from lowvram_init import CheckpointError

pytestmark = pytest.mark.slow
GPT2 = "distilbert/distilgpt2"


@pytest.fixture(scope="module", autouse=True)
def imported_architectures():
    """vLLM starts a process to inspect each class that it knows only by name."""
    from vllm import ModelRegistry

    for name in ("GPT2LMHeadModel", "Qwen2ForCausalLM", "Qwen3VLForConditionalGeneration"):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@pytest.fixture
def load_lm(tmp_path):
    import softcard.stock_fp8  # noqa: F401
    from vllm.config import DeviceConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    def load(model, load_format="lowvram", **model_config):
        load_general_plugins()
        config = VllmConfig(
            model_config=ModelConfig(str(model), skip_tokenizer_init=True, enforce_eager=True, **model_config),
            load_config=LoadConfig(load_format=load_format),
            device_config=DeviceConfig(torch.device("softcard")),
        )
        with set_current_vllm_config(config):
            if not parallel_state.model_parallel_is_initialized():
                parallel_state.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
                parallel_state.initialize_model_parallel()
            return get_model_loader(config.load_config).load_model(config, config.model_config)

    yield load
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def assert_same_parameters(ours, stock):
    ours, stock = dict(ours.named_parameters()), dict(stock.named_parameters())
    assert {name: p.dtype for name, p in ours.items()} == {name: p.dtype for name, p in stock.items()}
    assert [name for name in stock if not torch.equal(ours[name].float().cpu(), stock[name].float().cpu())] == []


@pytest.mark.parametrize(("quantization", "row"), [(None, r"0\s+24"), ("fp8", r"24\s+0")])
def test_a_hub_model_loads_to_the_default_loaders_parameters(quantization, row, load_lm, caplog):
    assert_same_parameters(load_lm(GPT2, quantization=quantization), load_lm(GPT2, "auto", quantization=quantization))
    assert re.search(rf"Loaded in(?s:.*)model .*{row}", caplog.text)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_fused_layers_load_to_the_default_loaders_parameters(quantization, load_lm, lm):
    assert_same_parameters(load_lm(lm, quantization=quantization), load_lm(lm, "auto", quantization=quantization))


def test_a_vision_language_model_loads_to_the_same_parameters(load_lm, tiny, tmp_path):
    folder = shutil.copytree(tiny / "text_encoder", tmp_path / "vlm")
    shutil.copytree(tiny / "processor", folder, dirs_exist_ok=True)
    assert_same_parameters(load_lm(folder), load_lm(folder, "auto"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop(K_PROJ), f"lacks the tensor '{K_PROJ}'"),
        (lambda tensors: tensors[K_PROJ].fill_(float("inf")), f"'{K_PROJ}' holds NaN or infinity"),
        (lambda tensors: tensors.update({K_PROJ: torch.zeros(4, 4)}), rf"'{K_PROJ}', of shape \[4, 4\], does not fit"),
        (lambda tensors: tensors.update({K_PROJ + "_scale": torch.ones(1)}), "already quantized"),
    ],
)
def test_a_bad_tensor_is_named(spoil, message, load_lm, tmp_path):
    folder = write_lm(tmp_path / "lm")
    edit_tensors(folder / "model.safetensors", spoil)
    with pytest.raises(CheckpointError, match=message):
        load_lm(folder)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lowvram")]


def test_a_kernels_error_is_not_blamed_on_the_files(load_lm, tmp_path, monkeypatch):
    from vllm import _custom_ops

    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", fail)
    with pytest.raises(RuntimeError, match="no kernel image"):
        load_lm(write_lm(tmp_path / "lm"), quantization="fp8")
