"""A model with more kinds of block than Dynamo's limit of graphs stays compiled."""

import gc
import itertools
import shutil

import makers
import pytest
import torch
from checkpoints import edit_json
from engines import engine, paint_pipeline
from torch._dynamo.testing import CompileCounter

from lowvram_init import load_pipeline

pytestmark = pytest.mark.long
KINDS = 9


@pytest.fixture(scope="module")
def mixed(flux, tmp_path_factory):
    """FLUX with no two single blocks alike, and the option that names its GGUF."""
    import diffusers

    folder = shutil.copytree(flux, tmp_path_factory.mktemp("mixed") / "flux")
    edit_json(folder / "transformer/config.json", num_layers=1, num_single_layers=KINDS)
    config = diffusers.FluxTransformer2DModel.load_config(folder / "transformer")
    state = diffusers.FluxTransformer2DModel.from_config(config).state_dict()
    kinds = {}
    for block, pair in zip(range(KINDS), itertools.product(makers.GGUF_TYPES[:4], repeat=2), strict=False):
        kinds[f"single_transformer_blocks.{block}.proj_mlp.weight"] = pair[0]
        kinds[f"single_transformer_blocks.{block}.proj_out.weight"] = pair[1]
    makers.write_gguf(folder.parent / "dit.gguf", state, kinds)
    yield folder, {"components": {"transformer": str(folder.parent / "dit.gguf")}}
    gc.collect()


@pytest.fixture
def counter():
    torch.compiler.reset()
    yield CompileCounter()
    torch.compiler.reset()


def test_a_pipelines_blocks_all_compile_and_the_users_limits_stay(mixed, counter):
    folder, options = mixed
    pipeline, config = load_pipeline(folder, **options), torch._dynamo.config
    for block in pipeline.transformer.single_transformer_blocks:
        block.compile(backend=counter, fullgraph=True)  # past the limit, this raises
    with config.patch(accumulated_recompile_limit=8):
        paint_pipeline(pipeline)
        assert (config.recompile_limit, config.accumulated_recompile_limit) == (8, 8)
    assert counter.frame_count == KINDS

    seen = []
    pipeline.transformer.register_forward_pre_hook(lambda *args: seen.append(config.recompile_limit))
    with config.patch(recompile_limit=5000):
        paint_pipeline(pipeline)
    assert set(seen) == {5000}


@pytest.mark.slow
def test_the_servers_blocks_all_compile(mixed, counter):
    folder, options = mixed
    with engine(folder, lowvram=options) as running:
        for block in running.runner.pipeline.transformer.single_transformer_blocks:
            block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)  # as vLLM-Omni does
        running.paint(64, steps=1)
    assert counter.frame_count >= KINDS
