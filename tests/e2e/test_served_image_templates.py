"""The files of ComfyUI's image templates, through vLLM-Omni. The oracle is the stock loader on the folder."""

import inspect
import re
import shutil

import pytest
import torch
from checkpoints import edit_json
from engines import engine, stream_everything
from safetensors.torch import load_file, save_file
from templates.comfy_folder import Templates

from lowvram_init.cli.probes.images import psnr

pytestmark = pytest.mark.slow
REQUESTS = {
    "krea_2": {"max_sequence_length": 16},
    "qwen_image_edit": {"references": 1},
    "flux_2": {"references": 1, "max_sequence_length": 16},
    "sdxl": {"guidance_scale": 7.0},
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    return Templates(tmp_path_factory.mktemp("templates"))


@pytest.fixture(autouse=True)
def tiny_sizes(monkeypatch):
    """vLLM-Omni scales Qwen's references up to a megapixel, and has SDXL's sizes in its code."""
    from vllm_omni.diffusion.models.qwen_image import pipeline_qwen_image_edit_plus as qwen
    from vllm_omni.diffusion.models.sdxl import pipeline_sdxl, sdxl_unet

    for name in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):
        monkeypatch.setattr(qwen, name, 64 * 64)
    sizes = {"320": "32", "640": "64", "1280": "128", "2048": "96", "[1, 2, 10]": "[1, 1, 1]"}
    code = inspect.getsource(sdxl_unet.SDXLUNet2DConditionModel)
    names = dict(vars(sdxl_unet))
    exec(re.sub("|".join(map(re.escape, sizes)), lambda found: sizes[found[0]], code), names)
    monkeypatch.setattr(pipeline_sdxl, "SDXLUNet2DConditionModel", names["SDXLUNet2DConditionModel"])


def paint(running, family):
    return running.paint(size=64, **REQUESTS[family])


def options(files):
    return {"components": {name: str(file) for name, file in files.items()}}


@pytest.mark.parametrize("family", REQUESTS)
def test_the_files_paint_the_folders_bytes_and_quantized_ones_nearly(family, templates, tmp_path):
    template = templates[family]
    bare = template.bare_base(tmp_path)
    with engine(template.base, stock=True) as stock:
        expected = paint(stock, family)
    with engine(bare, lowvram=options(template.files)) as running:
        assert paint(running, family).tobytes() == expected.tobytes()
        assert not [note for note in running.runner.loaded.report.notes if "ordinary way" in note]
    with engine(bare, quantization="int8", lowvram=options(template.files | template.quantized)) as running:
        image = paint(running, family)
        assert 30 < psnr(expected, image) < 100
        stream_everything(running.residency)
        assert paint(running, family).tobytes() == image.tobytes()


def test_a_checkpoint_that_predicts_v_is_served_with_such_a_scheduler(templates, tmp_path):
    template, file = templates["sdxl"], tmp_path / "noob.safetensors"
    save_file(load_file(template.files["unet"]) | {"v_pred": torch.zeros(0)}, file)
    folder = shutil.copytree(template.base, tmp_path / "folder")
    edit_json(folder / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    with engine(folder, stock=True) as stock:
        expected = paint(stock, "sdxl")
    with engine(template.bare_base(tmp_path), lowvram=options(dict.fromkeys(template.files, file))) as running:
        assert running.runner.pipeline.scheduler.config.prediction_type == "v_prediction"
        assert paint(running, "sdxl").tobytes() == expected.tobytes()
