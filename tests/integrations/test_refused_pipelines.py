"""Pipelines that would load with no error and be wrong."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from lowvram_init import CheckpointError, UnsupportedError, load_pipeline
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import open_checkpoint
from lowvram_init.model.checkpoints import CheckpointSet


def test_a_pipeline_with_no_model_is_an_error(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    with pytest.raises(CheckpointError, match=r"model_index\.json lists no model"):
        load_pipeline(folder)


class MiniMaxH3DiTModel(torch.nn.Module):
    """Only its name, since the real one needs its pipeline's remote code and a 51-layer encoder."""


@pytest.mark.slow
def test_h3_rows_in_an_unknown_order_never_reach_the_servers_model(tmp_path):
    from lowvram_init.integrations.omni.build import _Router

    (tmp_path / "transformer").mkdir()
    save_file({"blocks.0.attn.qkv_proj.weight": torch.ones(6, 2)}, path := tmp_path / "transformer/model.safetensors")
    pipeline = torch.nn.ModuleDict({"transformer": MiniMaxH3DiTModel()})
    source = {"model_or_path": str(tmp_path), "subfolder": "transformer", "prefix": "transformer.", "revision": None}
    pipeline.weights_sources = [SimpleNamespace(**source, allow_patterns_overrides=None, weight_name_patterns=None)]

    def check(**replaced):
        context = SimpleNamespace(checkpoints=CheckpointSet(Repository(tmp_path), replaced=replaced))
        _Router(context, pipeline, None)._refuse_unknown_row_orders()

    check()
    with pytest.raises(UnsupportedError, match="nothing shows the order of the rows"):
        check(transformer=open_checkpoint(locate(str(path))))
