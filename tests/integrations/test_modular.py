"""diffusers' modular pipelines, and models that bring their own code. The oracle is diffusers' own loading."""

import dataclasses
import gc
import json
import shutil

import diffusers
import pytest
import torch
from checkpoints import edit_json
from engines import stream_everything

from lowvram_init import CheckpointError, OptionError, load, load_pipeline
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.integrations.huggingface import modular, pipelines
from lowvram_init.integrations.request_sizes import read_request
from lowvram_init.planning.options import Options
from lowvram_init.planning.request import Request

INDEX = "modular_model_index.json"


def write_index(folder, standard, origin):
    """As a published one, which names its repository for each component."""
    index = {"_class_name": "FluxModularPipeline", "_blocks_class_name": "FluxAutoBlocks"}
    for name, entry in json.loads((standard / "model_index.json").read_text()).items():
        if isinstance(entry, list) and entry[0]:
            index[name] = [*entry, {"pretrained_model_name_or_path": origin, "subfolder": name, "type_hint": entry}]
    folder.mkdir(exist_ok=True)
    (folder / INDEX).write_text(json.dumps(index))
    return folder


@pytest.fixture(scope="module")
def download(flux, tmp_path_factory):
    folder = shutil.copytree(flux, tmp_path_factory.mktemp("modular") / "flux")
    (folder / "model_index.json").unlink()
    return write_index(folder, flux, "/where/it/was/saved")


def paint(pipeline):
    request = {"prompt": "a fox", "height": 64, "width": 64, "num_inference_steps": 2, "max_sequence_length": 16}
    return pipeline(**request, generator=torch.Generator().manual_seed(0), output="images")[0].tobytes()


@pytest.fixture(scope="module")
def stock_image(flux):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(flux))
    pipeline.load_components(dtype=torch.bfloat16)
    image = paint(pipeline.to("softcard"))
    del pipeline
    gc.collect()
    return image


def test_a_download_paints_as_diffusers_does_resident_and_streamed(download, stock_image):
    pipeline = load_pipeline(download)
    assert isinstance(pipeline, diffusers.FluxModularPipeline)
    assert paint(pipeline) == stock_image
    stream_everything(pipeline._lowvram.requests.residency)
    assert paint(pipeline) == stock_image


def test_components_come_from_the_repositories_that_the_index_names(flux, tmp_path, stock_image):
    folder = write_index(tmp_path / "index", flux, str(flux))
    file = flux / "transformer/diffusion_pytorch_model.safetensors"
    assert paint(load_pipeline(folder, transformer=file)) == stock_image
    write_index(folder, flux, str(tmp_path / "gone"))
    with pytest.raises(CheckpointError, match=r"modular_model_index\.json takes '\w+' from .*gone"):
        load_pipeline(folder)


def test_a_standard_folder_loads_into_a_modular_class(flux, stock_image):
    assert paint(load_pipeline(flux, pipeline_class=diffusers.FluxModularPipeline)) == stock_image


def test_the_commands_plan_and_export_one(download, tmp_path, cli):
    status, out, _ = cli("plan", download, "--backend", "diffusers", "-q", "int8", "--json")
    assert status == 0
    assert "transformer" in json.dumps(json.loads(out)["components"])
    assert cli("export", download, tmp_path / "out", "--backend", "diffusers", "-q", "int8")[0] == 0
    pipeline = load_pipeline(download, quantization="int8")
    assert paint(load_pipeline(tmp_path / "out")) == paint(pipeline)
    assert pipelines.generate(pipeline, "a fox", Request(64, 32), 1, 0)[0].size == (64, 32)


def test_one_with_no_model_is_never_said_to_fit(tmp_path, cli):
    (tmp_path / INDEX).write_text(json.dumps({"_class_name": "FluxModularPipeline"}))
    with pytest.raises(CheckpointError, match=r"modular_model_index\.json lists no model"):
        load_pipeline(tmp_path)
    status, out, error = cli("plan", tmp_path, "--backend", "diffusers", "--card", "4GB")
    assert (status, "fits" in out, "lists no model" in error) == (2, False, True)


def test_faults_that_diffusers_only_logs_are_errors(download, tmp_path):
    with pytest.raises(OptionError, match="FluxModularPipeline has no component 'unet'"):
        load_pipeline(download, unet=None)
    folder = shutil.copytree(download, tmp_path / "flux")
    (folder / "scheduler/scheduler_config.json").write_text("{")
    with pytest.raises(CheckpointError, match="The scheduler or a tokenizer"):
        load_pipeline(folder)
    edit_json(folder / INDEX, _blocks_class_name="FluxLaterBlocks")
    with pytest.raises(CheckpointError, match="FluxLaterBlocks"):
        load_pipeline(folder)


def test_a_calls_size_is_read_from_its_inputs_and_its_guider():
    pipeline = diffusers.QwenImageEditPlusModularPipeline()

    def request(**inputs):
        arguments = modular.call_arguments(pipeline, {"state": None, "kwargs": inputs})
        return read_request(arguments, Request(1024, 1024), pipeline)

    assert request(prompt="a", width=64, image=["one", "two"]) == Request(64, 1024, references=2, guided=True)
    pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=1))
    assert request(prompt=["a", "b"], negative_prompt="c") == Request(1024, 1024, images=2, guided=False)


OWN_CODE = """import pathlib
import diffusers

pathlib.Path({mark!r}).touch()


class Mine(diffusers.FluxTransformer2DModel):
    pass


class MyPipeline(diffusers.FluxPipeline):
    pass
"""


def test_a_models_own_code_runs_only_where_it_is_trusted(flux, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, mark = shutil.copytree(flux, tmp_path / "flux"), tmp_path / "it ran"
    for path in (folder / "mine.py", folder / "transformer/mine.py"):
        path.write_text(OWN_CODE.format(mark=str(mark)))
    edit_json(folder / "model_index.json", _class_name=["mine", "MyPipeline"], transformer=["mine", "Mine"])
    edit_json(folder / "transformer/config.json", _class_name="Mine", auto_map={"AutoModel": "mine.Mine"})
    files = sorted(folder.rglob("*"))
    for attempt in (lambda: load_pipeline(folder), lambda: load(folder, subfolder="transformer")):
        with pytest.raises(CheckpointError, match=r"own code, 'mine\.\w+'.*--trust-remote-code"):
            attempt()
    assert not mark.exists()

    options = dataclasses.replace(Options(), trust_remote_code=True)
    pipeline, _ = pipelines.build(Repository(folder), options, torch.bfloat16, None)
    assert (type(pipeline).__name__, type(pipeline.transformer).__name__) == ("MyPipeline", "Mine")
    assert sorted(folder.rglob("*")) == files
