"""A later `plan` answers from the sizes that the first one kept."""

import json
import shutil
import subprocess
import sys

import pytest
from checkpoints import edit_json, edit_tensors

from lowvram_init.integrations import patch_points

pytestmark = pytest.mark.long
BUILDING = "building the model"


@pytest.fixture
def model(flux, tmp_path):
    return shutil.copytree(flux, tmp_path / "flux")


@pytest.fixture
def plan(model, cli):
    def run(*flags):
        status, out, err = cli("plan", model, "--backend", "diffusers", "--ram", "1GiB", "--json", *flags)
        return json.loads(out) if status != 2 else err, BUILDING in err

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ("--card", "RTX 4090"),
        ("--vram", "100MiB", "-q", "int4"),
        ("--card", "8GB", "-q", "auto", "--size", "512x768"),
        ("--vram", "1GiB", "-q", '{"transformer": "fp8", "text_encoder_2": "none", "default": "int8"}'),
        ("--compare",),
    ],
)
def test_another_card_or_format_needs_no_build_and_gives_the_same_json(flags, plan, user_cache):
    first, built = plan(*flags)
    assert built
    shutil.rmtree(user_cache)
    plan("--vram", "2GiB", "-q", "int8")
    assert plan(*flags) == (first, False)


@pytest.mark.parametrize("flags", [("--card", "RTX 4090", "-q", "int4"), ("--compare",)])
@pytest.mark.parametrize("has_files", [False, True])
def test_a_later_plan_for_a_named_card_imports_no_torch(flags, has_files, model, plan):
    if has_files:
        flags += ("--component", f"vae={model}/vae/diffusion_pytorch_model.safetensors")
    first, _ = plan(*flags)
    code = "import sys; sys.modules['torch'] = None; from lowvram_init.cli.main import main; sys.exit(main())"
    words = ["plan", model, "--backend", "diffusers", "--ram", "1GiB", "--json", *flags]
    later = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=False)
    assert later.returncode == 0, later.stderr
    assert json.loads(later.stdout) == first


def test_a_changed_config_header_version_or_option_is_noticed(plan, model, monkeypatch):
    flags = ("--vram", "1GiB", "-q", "int8")
    before, _ = plan(*flags)
    assert plan(*flags, "--include", "*")[0]["components"] != before["components"]
    stock = patch_points.installed
    monkeypatch.setattr(patch_points, "installed", lambda name: "99" if name == "diffusers" else stock(name))
    assert [plan(*flags), plan(*flags)] == [(before, True), (before, False)]
    edit_json(model / "transformer/config.json", num_layers=3)
    assert "transformer_blocks.2" in plan(*flags)[0]
    edit_json(model / "transformer/config.json", num_layers=2)
    assert plan(*flags)[0] == before
    edit_tensors(
        model / "text_encoder_2/model.safetensors", lambda tensors: tensors.pop("encoder.final_layer_norm.weight")
    )
    assert "final_layer_norm" in plan(*flags)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ignore", "*proj_mlp*"), "no quantization was given"),
        (("--kernel", "reference"), "there are none"),
        (("-q", '{"unet": "int8"}'), "'unet' matches no layer"),
        (("--ignore", "*proj_mlp*", "-q", '{"text_encoder": "int8"}'), "matches no layer"),
    ],
)
def test_what_the_loader_would_refuse_is_refused_from_stored_sizes_too(flags, message, plan):
    options = flags[: flags.index("-q")] if "-q" in flags else flags
    assert message in plan(*flags)[0]
    assert plan(*options, "-q", "int8")[0]["fits"]
    assert message in plan(*flags)[0]


@pytest.mark.parametrize(
    "damage", [lambda text: "", lambda text: "[]", lambda text: text.replace('"nbytes": ', '"nbytes": 1')]
)
def test_a_damaged_entry_is_made_again(damage, plan, user_cache):
    before, _ = plan("--vram", "1GiB")
    (entry,) = (user_cache / "plans").iterdir()
    entry.write_text(damage(entry.read_text()))
    assert [plan("--vram", "1GiB") for _ in range(2)] == [(before, True), (before, False)]


def test_a_cache_folder_that_cannot_be_written_costs_only_time(plan, user_cache):
    user_cache.write_text("a file is in the way")
    assert [plan("--vram", "1GiB")[1] for _ in range(2)] == [True, True]
