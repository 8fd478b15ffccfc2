"""The files of ComfyUI's templates for the newer families, with only the DiT's or the checkpoint's name given."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import huggingface_hub
import models_folder
import pytest
import server
import torch
from accelerate import init_empty_weights
from original_names import to_original
from templates import ltx, wan, writing

from lowvram_init import CheckpointError, load_pipeline
from lowvram_init.integrations.single_files import open_configs

pytestmark = pytest.mark.long
FAMILIES = {
    "krea_2": "Krea 2", "qwen_image_edit": "Qwen-Image", "flux_2": "FLUX.2", "flux_3": "FLUX.3",
    "minimax_h3": "MiniMax H3", "wan": "Wan", "ltx-2.3": "LTX-2", "ltx-2.5": "LTX-2",
}  # fmt: skip


def ltx_files(family, out, is_quantized):
    """LTX-2.3 is one checkpoint and an encoder. LTX-2.5's connectors lie in two files."""
    file = {kind: ltx.file(out, family, kind, is_quantized) for kind in ltx.FILES[family]}
    dit, audio = file["dit"], file.get("audio", file["dit"])
    return {
        "transformer": dit,
        "text_encoder": file["encoder"],
        "connectors": (dit, file["encoder"]) if family == "ltx-2.5" else dit,
        "vae": file.get("vae", dit),
        "audio_vae": audio,
        "vocoder": audio,
    }


def written(family, out):
    """The base, the unquantized files by component, and those that the template has quantized."""
    if family == "wan":
        base, vae = wan.write(out), wan.file(out, "vae/wan_2.1_vae")
        return base, *(
            {
                "transformer": wan.dit_file(out, "high", dit),
                "transformer_2": wan.dit_file(out, "low", dit),
                "text_encoder": wan.file(out, f"text_encoders/umt5_xxl_{encoder}"),
                "vae": vae,
            }
            for dit, encoder in (("bf16", "bf16"), ("fp8_scaled", "fp8_e4m3fn_scaled"))
        )
    if family in ltx.FILES:
        return ltx.write(out, family), ltx_files(family, out, False), ltx_files(family, out, True)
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
            if isinstance(unquantized, Path):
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


# By published shapes: the naming of their files, changes to the DiT's config, and the base for each file's name.
BASES = {
    "flux.1-dev": (
        "flux",
        {},
        {
            "flux1-dev-fp8": "FLUX.1-dev",
            "mine": "FLUX.1-dev",
            "flux1-krea-dev_fp8_scaled": "FLUX.1-Krea-dev",
            "flux1-dev-kontext_fp8_scaled": "FLUX.1-Kontext-dev",
        },
    ),
    "flux.1-dev schnell": ("flux", {"guidance_embeds": False}, {"mine": "FLUX.1-schnell"}),
    "flux.1-dev fill": ("flux", {"in_channels": 384, "out_channels": 64}, {"flux1-fill-dev": "FLUX.1-Fill-dev"}),
    "flux.2-klein-4b": (
        "klein",
        {},
        {"flux-2-klein-4b-fp8": "FLUX.2-klein-4B", "flux-2-klein-base-4b": "FLUX.2-klein-base-4B"},
    ),
    "flux.2-dev": ("klein", {}, {"flux2_dev_fp8mixed": "FLUX.2-dev"}),
    "z-image-turbo": ("z-image", {}, {"z_image_turbo_bf16": "Z-Image-Turbo", "z_image_int8_convrot": "Z-Image"}),
    "sd3.5-large": (
        "sd3",
        {},
        {
            "sd3.5_large_fp8_scaled": "stable-diffusion-3.5-large",
            "sd3.5_large_turbo": "stable-diffusion-3.5-large-turbo",
        },
    ),
    "qwen-image-20b": (
        "qwen-image",
        {},
        {
            "qwen_image_fp8_e4m3fn": "Qwen-Image",
            "qwen_image_2512_fp8_e4m3fn": "Qwen-Image-2512",
            "qwen_image_edit_2509_int8_convrot": "Qwen-Image-Edit-2509",
            "qwen_image_edit_fp8_e4m3fn": "Qwen-Image-Edit",
        },
    ),
    "krea-2": ("krea2", {}, {"krea2_turbo_fp8_scaled": "Krea-2-Turbo"}),
    "wan2.2-t2v-a14b": ("wan", {}, {"wan2.2_t2v_low_noise_14B_fp8_scaled": "Wan2.2-T2V-A14B-Diffusers"}),
    "wan2.2-i2v-a14b": ("wan", {}, {"wan2.2_i2v_high_noise_14B_fp8_scaled": "Wan2.2-I2V-A14B-Diffusers"}),
    "sdxl-base-1.0": (
        "sdxl",
        {},
        {"juggernautXL": "stable-diffusion-xl-base-1.0", "sd_xl_turbo_1.0_fp16": "sdxl-turbo"},
    ),
}


@pytest.mark.parametrize("family", BASES)
def test_a_full_size_file_asks_for_its_own_base(family, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    naming, changes, bases = BASES[family]
    configs = writing.configs(family.split()[0])
    config = (configs.get("transformer") or configs["unet"]) | changes
    with init_empty_weights(include_buffers=True):
        state = getattr(diffusers, config["_class_name"]).from_config(config).state_dict()
    writing.save(file := tmp_path / "file", to_original(naming, {name: t.to("meta") for name, t in state.items()}))
    for name, base in bases.items():
        file = file.rename(tmp_path / f"{name}.safetensors")
        with pytest.raises(CheckpointError, match=rf"from the Hub: '[\w-]+/{re.escape(base)}' .*give base"):
            load_pipeline(file, local_files_only=True)
