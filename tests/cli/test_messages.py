"""Limits, and messages that name their cause."""

import json
import logging
import shutil
import warnings

import pytest
import torch
from checkpoints import edit_json
from engines import paint_pipeline

from lowvram_init import BudgetError, CheckpointError, load, load_pipeline
from lowvram_init.cli.commands import plan


@pytest.mark.parametrize(
    ("component", "key", "value", "cause"),
    [
        ("transformer", "num_layers", 1_000_000, "the limit is 4,096 layers"),
        ("text_encoder", "num_hidden_layers", 10**9, "the limit is 4,096 layers"),
        ("transformer", "num_single_layers", "2", "a whole number"),
        ("text_encoder_2", "d_model", 64.5, "a whole number"),
    ],
)
def test_a_bad_config_value_is_named_with_its_file(component, key, value, cause, flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    edit_json(folder / component / "config.json", **{key: value})
    for attempt in (lambda: load_pipeline(folder), lambda: load(folder, subfolder=component)):
        with pytest.raises(CheckpointError, match=f"{component}/config.json has '{key}'.*{cause}"):
            attempt()


def test_odd_paths_and_deep_json_give_one_message(lm, tmp_path, cli):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for arguments in (
        ("export", lm, tmp_path / "loop", "-q", "int8"),
        ("export", lm, tmp_path / ("x" * 300), "-q", "int8"),
        ("plan", tmp_path / "loop"),
        ("plan", lm, "-q", '{"a":' * 100_000),
    ):
        status, out, error = cli(*arguments)
        assert (status, out, error.count("\n"), error.startswith("lowvram: ")) == (2, "", 1, True)


def test_a_pipeline_that_the_server_lacks_gets_a_python_line(flux, tmp_path, cli):
    folder = shutil.copytree(flux, tmp_path / "it's")
    edit_json(folder / "model_index.json", _class_name="FluxImg2ImgPipeline")
    status, out, _ = cli("plan", folder, "-q", "int8", "--vram", "3GiB")
    assert (status, "vLLM-Omni has no FluxImg2ImgPipeline" in out, "vllm serve" in out) == (0, True, False)
    assert out.splitlines()[-1] == f"lowvram_init.load_pipeline({str(folder)!r}, quantization='int8', vram='3GiB')"
    assert json.loads(cli("plan", folder, "--json")[1])["command"] is None


@pytest.mark.parametrize("verbose", [False, True])
def test_other_libraries_warnings_need_verbose(verbose, cli, monkeypatch, caplog, recwarn):
    def run(args):
        logging.getLogger("library").warning("theirs")
        logging.getLogger("library").error("theirs", exc_info=BudgetError("which the command prints"))
        logging.getLogger("lowvram_init").warning("ours")
        warnings.warn("theirs", stacklevel=1)
        return "", 0

    monkeypatch.setattr(plan, "run", run)
    cli("plan", "model", *["--verbose"] * verbose)
    assert (caplog.messages, len(recwarn)) == (["theirs"] * 2 * verbose + ["ours"], verbose)


def test_a_refused_request_names_its_real_cause(flux, other_program):
    pipeline = load_pipeline(flux, size="64x64")
    with pytest.raises(BudgetError, match=r"more\)\. Ask for a smaller size"):
        paint_pipeline(pipeline, size=32768)
    with (
        pipeline.text_encoder_2.register_forward_pre_hook(lambda *_: torch.empty(1 << 40, device="softcard")),
        pytest.raises(BudgetError, match="a long prompt"),
    ):
        paint_pipeline(pipeline)
    other_program(leaving_mib=0)
    with pytest.raises(BudgetError, match="Another program has taken"):
        paint_pipeline(pipeline, size=1024)


def test_trust_in_remote_code_is_repeated_in_printed_commands_and_has_its_own_stored_plan(flux, cli):
    words = ("plan", flux, "--backend", "diffusers", "--card", "8GB", "--json")
    assert "trust" not in cli(*words)[1].replace(str(flux), "")
    _, out, error = cli(*words, "--trust-remote-code")
    assert "building the model" in error
    assert json.loads(out)["command"].endswith(" --trust-remote-code")
    assert json.loads(out)["python"].endswith("trust_remote_code=True)")
