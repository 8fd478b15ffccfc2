"""The files of ComfyUI's templates for the newer families, with only the DiT's or the checkpoint's name given."""

import importlib
import subprocess
import sys
from pathlib import Path

import diffusers
import models_folder
import pytest
import server
import torch

from lowvram_init import load_pipeline
from lowvram_init.integrations.single_files import open_configs

pytestmark = pytest.mark.long
FAMILIES = {
    "krea_2": "Krea 2", "qwen_image_edit": "Qwen-Image", "flux_2": "FLUX.2", "flux_3": "FLUX.3",
    "minimax_h3": "MiniMax H3",
}  # fmt: skip


def written(family, out):
    """The base, the unquantized files by component, and those that the template has quantized."""
    template = importlib.import_module(f"templates.{family}").write(out)
    return template.base, template.files, template.quantized


def weights(pipeline):
    models = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {f"{name}.{key}": t for name, model in models.items() for key, t in model.state_dict().items()}


def check(family, out):
    original, files, quantized = written(family, out / "a b")
    base = models_folder.configs_of(original, out / "base")
    folder = models_folder.Folder(out / "a b/ComfyUI", {"transformer": None} | files, base, original)
    models_folder.add_other_files(folder)
    assert open_configs(folder.model, None, str(base))[1].family.name == FAMILIES[family]
    for own in [files, files | quantized] if quantized else [files]:
        for unquantized in set(files.values()) - set(own.values()):
            unquantized.unlink()
        with models_folder.read_only(folder.root):
            found = weights(load_pipeline(own["transformer"], base=base, device="cpu"))
        named = weights(load_pipeline(base, components=own, device="cpu"))
        assert {name.partition(".")[0] for name in found} == own.keys()
        assert found.keys() == named.keys()
        assert [name for name, tensor in named.items() if not torch.equal(found[name], tensor)] == []


def test_an_all_in_one_sdxl_checkpoint_has_the_weights_that_diffusers_takes_from_it(tmp_path):
    original, files, _ = written("sdxl", tmp_path / "a b")
    for name, place in {"vae": "vae/sdxl_vae", "text_encoder": "clip/clip_l", "text_encoder_2": "clip/clip_g"}.items():
        models_folder.negated(next((original / name).glob("*.safetensors")), files["unet"].parents[1] / f"{place}.sft")
    with models_folder.read_only(tmp_path / "a b/ComfyUI"):
        ours = load_pipeline(files["unet"], base=models_folder.configs_of(original, tmp_path / "base"), device="cpu")
    theirs = diffusers.StableDiffusionXLPipeline.from_single_file(
        str(files["unet"]), config=str(original), dtype=torch.bfloat16
    )
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "flux_3"])
def test_the_dits_name_alone_loads_what_naming_each_file_does(family, tmp_path):
    check(family, tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_so_does_flux_3s_on_the_newer_diffusers(tmp_path):
    code = "import pathlib, sys, test_single_file_templates as own; own.check('flux_3', pathlib.Path(sys.argv[1]))"
    environment = server.environment(card_mib=4000, next_diffusers=True)
    environment["PYTHONPATH"] += f":{server.RIG.parent}:{Path(__file__).parent}"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
