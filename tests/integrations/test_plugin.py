import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import server

from lowvram_init import OptionError, UnsupportedError, load, load_pipeline
from lowvram_init.integrations import patch_points, plugin

CHEAP = """
import sys
from importlib.metadata import entry_points

for group in ("vllm.general_plugins", "vllm.platform_plugins", "vllm_omni.platform_plugins") * 2:
    assert entry_points(group=group)["lowvram"].load()() is None
assert not {"torch", "vllm", "vllm_omni", "diffusers", "transformers", "numpy"} & set(sys.modules)
"""


def test_loading_the_plugin_imports_nothing_heavy():
    subprocess.run([sys.executable, "-c", CHEAP], env=server.environment(), check=True)


@pytest.mark.slow
def test_it_changes_nothing_for_other_load_formats(tiny):
    from vllm_omni.config.resolver import resolve_omni_config

    plugin.register.__wrapped__()  # a second time
    nothing = {
        "trust_remote_code": False,
        "deploy_config_path": None,
        "stage_overrides": None,
        "strategy_config_path": None,
    }
    assert not hasattr(resolve_omni_config.__wrapped__, "__wrapped__")
    ours, stock = (
        resolve(str(tiny), cli_overrides={"load_format": "auto"}, **nothing).stage_configs[0].diffusion_config
        for resolve in (resolve_omni_config, resolve_omni_config.__wrapped__)
    )
    assert (ours.diffusion_model_runner_cls, ours.additional_config) == (None, stock.additional_config)


@pytest.mark.slow
def test_every_patch_point_holds():
    assert patch_points.moved() == []


@pytest.mark.slow
@pytest.mark.parametrize(("module", "path"), [point[:2] for point in patch_points.PATCH_POINTS])
def test_a_moved_patch_point_stops_the_start_and_names_the_versions(module, path, tiny, monkeypatch):
    from vllm_omni import Omni

    owner, _, name = path.rpartition(".")
    module = importlib.import_module(module)
    holder = getattr(module, owner) if owner else module
    monkeypatch.delattr(holder if name in vars(holder) else type(holder), name)  # An instance's method is its class's.
    with pytest.raises(UnsupportedError, match=rf"(?s)vllm 0\.32\.0 and vllm-omni 0\.32\.0rc1.*{path} is gone"):
        Omni(str(tiny), load_format="lowvram")


@pytest.mark.slow
def test_an_engine_that_bypasses_our_resolver_never_falls_back_in_silence(tiny, tmp_path, monkeypatch):
    from vllm_omni import AsyncOmni
    from vllm_omni.engine import omni_engine_base

    monkeypatch.setattr(omni_engine_base, "resolve_omni_config", omni_engine_base.resolve_omni_config.__wrapped__)
    (tmp_path / "deploy.yaml").write_text("stages:\n  - stage_id: 0\n    load_format: lowvram\n")
    with pytest.raises(UnsupportedError, match="no longer resolves"):
        AsyncOmni(model=str(tiny), deploy_config=str(tmp_path / "deploy.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "load_format"), [('"0"', "lowvram"), ("0", "lowvram-init"), ("0", "lowvram.")])
def test_a_deploy_file_that_just_misses_never_falls_back_in_silence(stage, load_format, tiny, tmp_path):
    from vllm_omni import Omni

    (tmp_path / "deploy.yaml").write_text(f"stages:\n  - stage_id: {stage}\n    load_format: {load_format}\n")
    with pytest.raises(OptionError, match=r"deploy\.yaml seems to ask for lowvram"):
        Omni(str(tiny), deploy_config=str(tmp_path / "deploy.yaml"))


@pytest.mark.slow
def test_a_name_that_upstream_has_dropped_stops_the_start(tiny, monkeypatch):
    from vllm_omni import Omni

    monkeypatch.setitem(patch_points.MENTIONS, "vllm_omni/diffusion/offloader/offload_plan.py", ("_offload_scheme",))
    with pytest.raises(UnsupportedError, match=r"offload_plan\.py no longer has _offload_scheme"):
        Omni(str(tiny), load_format="lowvram")


@pytest.mark.parametrize("file", ["diffusers/models/modeling_utils.py", "transformers/modeling_utils.py"])
def test_so_does_a_private_name_of_diffusers_or_transformers_in_python(file, lm, flux, monkeypatch):
    monkeypatch.setitem(patch_points.HUGGINGFACE_MENTIONS, file, ("_a_dropped_name",))
    for start in (lambda: load(lm), lambda: load_pipeline(flux)):
        with pytest.raises(UnsupportedError, match=rf"(?s){file} no longer has _a_dropped_name.*install diffusers=="):
            start()


@pytest.mark.slow
def test_a_mistyped_model_is_one_line_before_the_server_is_imported(tmp_path):
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path / "modle", "--omni", "--load-format=lowvram"]
    command += ["--host", "127.0.0.1"]
    environment = server.environment() | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    lines = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert lines[-1] == f"lowvram: There is no folder '{tmp_path / 'modle'}'. Check the path."
    assert "Traceback" not in done.stderr
    assert "vllm_omni.entrypoints.openai" not in done.stderr
