"""What vLLM-Omni does only on CUDA, as far as it can be seen without it."""

import os
import re
from pathlib import Path

import pytest
import torch
from engines import engine

pytestmark = pytest.mark.slow
CAPTURES = re.compile(r"""CUDAGraph\(|make_graphed_callables|["'](reduce-overhead|max-autotune)["']""")


def test_every_model_that_captures_graphs_has_a_switch():
    from vllm_omni.diffusion import models

    from lowvram_init.integrations.omni.graphs import SWITCHES

    root = Path(models.__file__).parent
    found = {path.relative_to(root).parts[0] for path in root.rglob("*.py") if CAPTURES.search(path.read_text())}
    assert found == set(SWITCHES)


def eager(config):
    return config.enforce_eager


GRAPHS_ARE_OFF = {
    "auk": ("enabled=not od_config.enforce_eager", eager),
    "dreamzero": ("def setup_compile", eager),
    "ming_image": ("def setup_compile", eager),
    "internvla_a1": ('custom_args.get("compile_model")', lambda c: not c.custom_pipeline_args["compile_model"]),
    "qwen_image_21": ("enable_cuda_graph_decode", lambda c: not c.enable_cuda_graph_decode and not eager(c)),
    "sensenova_u1": ('"VLLM_OMNI_SENSENOVA_PAGED_DECODE", "1"', lambda c: os.environ[SENSENOVA] == "0"),
    "taomate_h3": (
        'get("taomate_h3_teacher_cuda_graph"',
        lambda c: not c.model_config["taomate_h3_teacher_cuda_graph"],
    ),
}
SENSENOVA = "VLLM_OMNI_SENSENOVA_PAGED_DECODE"


@pytest.mark.parametrize("package", GRAPHS_ARE_OFF)
def test_the_switch_that_a_model_reads_is_turned_off(package, monkeypatch):
    from vllm_omni.diffusion import models, registry
    from vllm_omni.diffusion.data import OmniDiffusionConfig

    from lowvram_init.integrations.omni import graphs

    read_as, is_off = GRAPHS_ARE_OFF[package]
    assert any(read_as in path.read_text() for path in Path(models.__file__).with_name(package).glob("*.py"))
    monkeypatch.setenv(SENSENOVA, "1")
    name = next(name for name, entry in registry._DIFFUSION_MODELS.items() if entry[0] == package)
    config = OmniDiffusionConfig(model_class_name=name, model_config={"taomate_h3_teacher_cuda_graph": True})
    graphs.turn_off(config)
    assert is_off(config)


def test_wans_fast_path_is_installed_once_its_vae_is_on_the_card(families, monkeypatch, card):
    from vllm_omni.diffusion import registry
    from vllm_omni.diffusion.distributed.autoencoders.wan_vae_fastpath import install

    seen, stock = [], install._install_bindings

    def watched(vae, *args, **kwargs):
        seen.append(vae.device)
        return stock(vae, *args, **kwargs)

    monkeypatch.setattr(install, "_install_bindings", watched)
    monkeypatch.setattr(registry, "current_omni_platform", CudaByName(registry.current_omni_platform))
    with engine(families["wan"]) as running:
        assert install.is_installed(running.runner.pipeline.vae)
    assert set(seen) == {card}


class CudaByName:
    def __init__(self, platform):
        self.platform = platform

    def __getattr__(self, name):
        return (lambda: True) if name == "is_cuda" else getattr(self.platform, name)


@pytest.mark.parametrize("flags", [[], ["--enforce-eager"]])
def test_verify_compiles_as_the_server_does(flags, tiny, tmp_path, cli, monkeypatch):
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine
    from vllm_omni.diffusion.worker import diffusion_model_runner as upstream

    graphs, stock = [], torch.compile
    monkeypatch.setattr(DiffusionEngine, "_dummy_run", lambda self: None)
    monkeypatch.setattr(type(upstream.current_omni_platform), "supports_torch_inductor", lambda *args: True)
    monkeypatch.setattr(torch, "compile", lambda f, **k: stock(f, backend=lambda g, _: graphs.append(g) or g.forward))
    request = ("--size", "64x64", "--steps", "1", "--out", tmp_path / "a.png")
    status, _, _ = cli("verify", tiny, "-q", "int8", *request, *flags)
    torch.compiler.reset()
    assert (status, bool(graphs)) == (0, not flags)
