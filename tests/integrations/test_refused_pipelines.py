"""Pipelines that would load with no error and be wrong."""

import json
import shutil

import pytest

from lowvram_init import CheckpointError, load_pipeline


def test_a_pipeline_with_no_model_is_an_error(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    with pytest.raises(CheckpointError, match=r"model_index\.json lists no model"):
        load_pipeline(folder)
