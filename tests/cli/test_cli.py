"""The plan, measure, verify and doctor commands."""

import importlib.metadata
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import adapters
import pytest
import server
import torch
from checkpoints import edit_tensors
from PIL import Image
from planted import kernel_class

from lowvram_init.cli.probes import images
from lowvram_init.quant import choice
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.system.sizes import MIB

SCRIPT = Path(__file__).parents[2] / "scripts/measure_load_peak.py"
QUICK = ("--size", "128x128", "--steps", "2", "--json")


def test_plan_prints_a_command_that_quotes_the_users_text(flux, tmp_path, cli, reads):
    folder = shutil.copytree(flux, tmp_path / "it's $(mine)")
    status, out, _ = cli(
        "plan", folder, "-q", "int8", "--vram", "8 GiB", "--ignore", "*proj_mlp*", "--backend", "diffusers"
    )
    words = shlex.split(out.splitlines()[-1])
    assert (status, reads) == (0, [])
    assert words[:-1] == [
        "vllm",
        "serve",
        str(folder),
        "--omni",
        "--load-format",
        "lowvram",
        "--quantization",
        "int8",
        "--additional-config",
    ]
    assert json.loads(words[-1]) == {"lowvram": {"vram": "8 GiB", "ignore": ["*proj_mlp*"]}}
    assert "(estimate)" in out


def test_the_line_of_python_keeps_the_budget_of_a_utilization(flux, cli):
    flags = ("--card", "8GB", "--gpu-memory-utilization", "0.5", "--backend", "diffusers", "--json")
    assert json.loads(cli("plan", flux, *flags)[1])["python"].endswith("vram='4096MiB')")


@pytest.mark.parametrize("command", ["plan", "measure", "verify"])
def test_bad_input_gives_one_message_and_status_2(command, tmp_path, cli):
    assert cli(command, tmp_path / "gone") == (
        2,
        "",
        f"lowvram: There is no folder '{tmp_path}/gone'. Check the path.\n",
    )


@pytest.mark.slow
def test_plan_refuses_500_mib_without_reading_a_weight(full, cli, reads):
    status, out, _ = cli("plan", full, "-q", "int8", "--vram", "500MiB", "--json")
    assert (status, json.loads(out)["fits"], reads) == (1, False, [])
    assert "there are 500 MiB" in json.loads(out)["refusal"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["omni", "diffusers"])
def test_plan_keeps_room_for_a_clip_where_the_model_makes_video(backend, families, cli):
    out = cli("plan", families["wan"], "--vram", "8GiB", "--backend", backend, "--json")[1]
    assert json.loads(out)["size"] == "832x480x81"


@pytest.mark.slow
def test_measure_finds_what_plan_said_and_the_stock_loader_running_out(small, tmp_path, cli):
    arguments = [small, "-q", "fp8", "--vram", "100MiB", "--size", "256x256", "--json"]
    plan = json.loads(cli("plan", *arguments)[1])
    status, out, _ = cli("measure", *arguments, "--baseline", "--plot", tmp_path / "plot.png")
    found = json.loads(out)
    assert (status, found["outcome"], found["baseline"]["outcome"]) == (0, "loaded", "out of card memory")
    for key in ("device_bytes", "host_bytes"):
        assert found[key] == pytest.approx(sum(part[key] for part in plan["components"].values()), rel=0.02)
    assert found["device_bytes"] <= found["device_peak_bytes"] <= 100 * MIB
    assert found["host_peak_bytes"] > found["host_start_bytes"] + found["host_bytes"]
    assert 0 < sum(component["seconds"] for component in found["components"].values()) < found["seconds"]
    assert Image.open(tmp_path / "plot.png").width > 500


@pytest.mark.slow
def test_the_script_measures_one_model_on_the_cpu(lm):
    command = [sys.executable, SCRIPT, lm, "-q", "int8", "--baseline"]
    out = subprocess.run(command, env=server.environment(), check=True, capture_output=True, text=True).stdout
    assert [line.split()[:2] for line in out.splitlines()[1:4:2]] == [["lowvram", "loaded"], ["stock", "loaded"]]


@pytest.mark.slow
def test_verify_passes_a_sound_model_and_its_ignore_list_works(tiny, tmp_path, cli):
    status, out, _ = cli("verify", tiny, "-q", "int8", "--out", tmp_path / "both.png", *QUICK)
    found = json.loads(out)
    assert (status, found["faults"], found["non_finite"]) == (0, [], 0)
    assert 35 < found["psnr_db"] < 100
    assert Image.open(tmp_path / "both.png").size == (256, 128)
    assert len(found["ignore"]) == 10
    assert cli("plan", tiny, "-q", "int8", *(f"--ignore={name}" for name in found["ignore"]))[0] == 0


@pytest.mark.slow
def test_verify_fails_a_collapse_that_the_kernel_check_misses(tiny, tmp_path, cli, monkeypatch):
    def run(format, x, tensors, bias):  # wrong only at a size that the checks do not try
        out = Reference(format).run(x, tensors, bias)
        return out * float("nan") if x.shape[-2] == 64 and len(tensors[0]) == 128 else out

    monkeypatch.setattr(choice, "KERNELS", [kernel_class(run), Reference])
    status, out, _ = cli("verify", tiny, "-q", "fp8", "--out", tmp_path / "both.png", *QUICK)
    found = json.loads(out)
    assert (status, found["opaque_fraction"], len(found["faults"])) == (1, 0, 4)


def test_grey_transparent_noise_is_a_fault_even_when_it_is_finite():
    sound = Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 50).convert("RGBA")
    noise = Image.effect_noise((64, 64), 3).convert("RGBA")
    noise.putalpha(8)
    assert images.compare(sound, sound, 0).faults == []
    assert images.compare(sound, noise, 0).faults == [
        "the PSNR is under 15 dB", "the image has turned transparent", "the image is flat"
    ]  # fmt: skip


def test_verify_takes_an_export_and_names_the_layer_that_loses_most(flux, tmp_path, cli):
    def outlier_on_a_dead_input(tensors):  # the weight's own error looks small, and only activations show the loss
        tensors["encoder.block.1.layer.1.layer_norm.weight"][0] = 0
        tensors["encoder.block.1.layer.1.DenseReluDense.wi_0.weight"][:, 0] = 30

    folder = shutil.copytree(flux, tmp_path / "flux")
    edit_tensors(folder / "text_encoder_2/model.safetensors", outlier_on_a_dead_input)
    backend = ("--backend", "diffusers")
    assert cli("export", folder, tmp_path / "out", "-q", "int8", *backend)[0] == 0
    found = json.loads(cli("verify", tmp_path / "out", "--out", tmp_path / "both.png", *QUICK, *backend)[1])
    assert found["ignore"][0] == "text_encoder_2.encoder.block.1.layer.1.DenseReluDense.wi_0"


def test_verify_gives_the_original_the_files_that_went_into_the_export(flux, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vae = Path(shutil.copy(flux / "vae/diffusion_pytorch_model.safetensors", "vae.safetensors"))
    edit_tensors(vae, lambda tensors: tensors["decoder.conv_out.weight"].neg_())
    halves = adapters.random_lora(flux / "transformer/diffusion_pytorch_model.safetensors", ("proj_out",), strength=2)
    adapters.written(Path("style.safetensors"), adapters.in_peft_names(halves))
    given = ("-q", "int8", "--component", f"vae={vae}", "--lora", "style.safetensors:0.8", "--backend", "diffusers")
    assert cli("export", flux, tmp_path / "out", *given)[0] == 0
    flags = ("--out", tmp_path / "both.png", *QUICK, "--backend", "diffusers")
    expected = json.loads(cli("verify", flux, *given, *flags)[1])
    monkeypatch.chdir(tmp_path.parent)
    assert expected["ok"]
    assert json.loads(cli("verify", tmp_path / "out", *flags)[1]) == expected
    (tmp_path / "style.safetensors").unlink()
    assert "It went into the export" in cli("verify", tmp_path / "out", *flags)[2]


def test_the_version_is_the_installed_one(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"lowvram-init {importlib.metadata.version('lowvram-init')}\n"


@pytest.mark.slow
def test_doctor_reports_the_machine_and_a_plugin_that_is_shut_out(cli, monkeypatch):
    status, out, _ = cli("doctor")
    words = " ".join(out.split())
    assert status == 0
    for part in (
        torch.__version__.partition("+")[0],
        "plugin registered",
        "patch points hold",
        "int8 torch passes",
        "fp8 cutlass does not exist",
    ):
        assert part in words
    monkeypatch.setenv("VLLM_PLUGINS", "softcard")
    monkeypatch.setattr("lowvram_init.cli.commands.doctor.KERNELS", [Reference])  # Timing them all again is slow.
    status, out, _ = cli("doctor")
    assert (status, "VLLM_PLUGINS leaves it out" in out) == (1, True)


def test_plan_names_include_only_where_it_saves_over_a_tenth(flux, families, cli):
    def advises(model, *flags):
        return '"include": ["*"] would save' in cli("plan", model, "-q", "int8", "--backend", "diffusers", *flags)[1]

    assert [advises(flux), advises(flux, "--include", "*"), advises(families["wan"])] == [True, False, False]
