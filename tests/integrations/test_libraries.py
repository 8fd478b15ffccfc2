"""A library that is missing, too old or broken is one UnsupportedError, with the line that installs it."""

import importlib.util
import json
import re
import shutil
import string
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import sentencepiece
from checkpoints import edit_json
from packaging.requirements import Requirement

from lowvram_init import CheckpointError, UnsupportedError, load, load_pipeline
from lowvram_init.integrations import libraries, patch_points
from lowvram_init.integrations.libraries import Explained

ROOT = Path(__file__).parents[2]
EXTRA_LINE = "in a clone of lowvram-init:\n  pip install '.[diffusers]'"
REINSTALL = r"--no-deps torch==[\d.]+ torchvision==[\d.]+$"
HIDDEN = ("torchvision", "peft", "sentencepiece", "google", "protobuf", "ftfy", "torchsde", "tiktoken", "vllm")
# Run in one process, since the imports take most of the time. Each case gives its error's class and message.
CHILD = """
import json, sys
import lowvram_init
found = {}
for name, code in json.loads(sys.argv[1]).items():
    try:
        exec(code)
    except Exception as error:
        found[name] = [type(error).__name__, str(error)]
print(json.dumps(found))
"""


def run_without(hidden, folder, *arguments):
    """Python, where these libraries were never installed, and with the diffusers that has Qwen-Image-2.1."""
    venv.create(folder / "venv", symlinks=True)
    full = Path(sysconfig.get_path("purelib"))
    site = folder / "venv" / full.relative_to(sys.prefix)
    for entry in full.iterdir():
        if not entry.name.startswith(hidden):
            (site / entry.name).symlink_to(entry)
    paths = ":".join(map(str, [ROOT, Path(sys.prefix, "diffusers-next"), ROOT / "tests/rig/startup"]))
    env = {"PYTHONPATH": paths, "HOME": str(folder), "OMP_NUM_THREADS": "1"}
    return subprocess.run([folder / "venv/bin/python", *map(str, arguments)], env=env, capture_output=True, text=True)


def with_only_a_sentencepiece_vocabulary(flux, folder):
    shutil.copytree(flux, folder)
    (folder / "tokenizer_2/tokenizer.json").unlink()
    with (folder / "tokenizer_2/spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([string.ascii_letters]), model_writer=file, vocab_size=56, minloglevel=2
        )
    return folder


@pytest.fixture(scope="module")
def refusals(tiny, flux, families, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    spiece = with_only_a_sentencepiece_vocabulary(flux, folder / "spiece")
    load_pipeline(spiece, device="cpu")  # it is sound where the libraries are
    sde = shutil.copytree(flux, folder / "sde")
    edit_json(sde / "model_index.json", scheduler=["diffusers", "DPMSolverSDEScheduler"])
    video = f"lowvram_init.load_pipeline('{families['wan']}', pipeline_class=diffusers.WanImageToVideoPipeline)"
    cases = {
        "torchvision": f"lowvram_init.load_pipeline('{tiny}')",
        "peft": f"lowvram_init.load_pipeline('{flux}').load_lora_weights({{}})",
        "sentencepiece protobuf": f"lowvram_init.load_pipeline('{spiece}')",
        "ftfy": f"import diffusers, torch; {video}(torch.zeros(1, 3, 32, 32), 'a fox', height=32, width=32)",
        "torchsde": f"lowvram_init.load_pipeline('{sde}')",
    }
    done = run_without(HIDDEN, folder, "-c", CHILD, json.dumps(cases))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("packages", ["torchvision", "peft", "sentencepiece protobuf", "ftfy", "torchsde"])
def test_a_missing_library_is_named_with_its_line(packages, refusals):
    kind, message = refusals[packages]
    assert kind == "UnsupportedError", message
    assert f"  pip install {packages}" in message.splitlines()
    assert message.endswith(EXTRA_LINE) == (packages != "torchsde")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["plan", "measure"])
def test_a_command_gives_one_message_and_status_2(command, tiny, tmp_path):
    done = run_without(HIDDEN, tmp_path, "-m", "lowvram_init", command, tiny)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    assert "Loading" not in done.stderr
    assert len(re.findall(r"lowvram: .* needs torchvision, which is not installed\.", done.stderr)) == 1


@pytest.mark.slow
def test_a_library_that_the_package_itself_imports(tmp_path):
    done = run_without(("xxhash",), tmp_path, "-c", CHILD, json.dumps({"load": "lowvram_init.load('model')"}))
    message = "This needs xxhash, which is not installed. Run:\n  pip install xxhash"
    assert json.loads(done.stdout) == {"load": ["UnsupportedError", message]}


@pytest.mark.slow
def test_the_servers_diffusers_is_too_old_and_is_not_to_be_replaced(tiny, cli):
    expected = r"(?s)needs diffusers 0\.43\. vLLM-Omni pins.*second environment.*pip install '\.\[diffusers\]'"
    with pytest.raises(UnsupportedError, match=expected):
        load_pipeline(tiny)
    with pytest.raises(UnsupportedError, match=expected):
        load(tiny, subfolder="transformer")
    status, _, message = cli("plan", tiny, "--backend", "diffusers")
    assert status == 2
    assert re.search(expected, message)


def test_a_class_from_a_later_release_names_that_release(lm, monkeypatch):
    stock = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "vllm_omni" else stock(name, *a))
    edit_json(lm / "config.json", architectures=["Later"], transformers_version="99.1.0.dev0")
    with pytest.raises(UnsupportedError, match=r"pip install --upgrade 'transformers>=99\.1\.0'$"):
        load(lm)
    edit_json(lm / "config.json", transformers_version="unknown")
    with pytest.raises(CheckpointError, match="Upgrade transformers, if a later release has the class"):
        load(lm)


def test_a_missing_library_is_not_blamed_on_the_files():
    with pytest.raises(UnsupportedError, match=r"Run:\n  pip install not-there$"), Explained():
        try:
            importlib.import_module("not_there.part")
        except ImportError as error:
            raise CheckpointError("Download it again.") from error


@pytest.mark.parametrize("wrapper", [ModuleNotFoundError, RuntimeError], ids=["as transformers", "as diffusers"])
def test_a_library_that_fails_as_it_is_imported_is_named(wrapper, tmp_path, monkeypatch):
    (tmp_path / "mismatched.py").write_text("raise RuntimeError('operator nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    message = r"(?s)mismatched cannot be imported \(RuntimeError: operator nms.*pip install --upgrade mismatched$"
    with pytest.raises(UnsupportedError, match=message), Explained():
        try:
            importlib.import_module("mismatched")
        except RuntimeError as error:
            raise wrapper("Could not import module 'Processor'.") from error


@pytest.fixture
def broken_torchvision(tmp_path, monkeypatch):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchvision", raising=False)


def test_a_torchvision_for_another_torch_gets_the_same_cure_outside_the_server(broken_torchvision):
    with pytest.raises(UnsupportedError, match=REINSTALL), Explained():
        try:
            importlib.import_module("torchvision")
        except RuntimeError as error:
            raise ModuleNotFoundError("Could not import module 'Processor'.") from error


def test_a_broken_library_beneath_the_server_is_blamed_once_and_not_the_servers_release(
    broken_torchvision, tmp_path, monkeypatch
):
    (tmp_path / "served.py").write_text("import torchvision")
    monkeypatch.setattr(patch_points, "PATCH_POINTS", [("served", "one", ()), ("served", "other", ())])
    with pytest.raises(UnsupportedError, match=REINSTALL) as raised:
        patch_points.check()
    assert str(raised.value).count("torchvision cannot be imported (RuntimeError: operator") == 1
    (tmp_path / "served.py").unlink()
    importlib.invalidate_caches()
    with pytest.raises(UnsupportedError, match="install vllm==") as raised:
        patch_points.check()
    assert str(raised.value).count("served cannot be imported") == 1


def test_a_part_of_python_is_not_asked_of_pip():
    with pytest.raises(UnsupportedError, match="built without _lzma"), Explained():
        raise ModuleNotFoundError("No module named '_lzma'", name="_lzma")


@pytest.mark.parametrize(
    "error",
    [
        ValueError("It has a word of torchsde in it"),
        NameError("name 'typo' is not defined", name="typo"),
        ModuleNotFoundError("No module named 'lowvram_init.gone'", name="lowvram_init.gone"),
        CheckpointError("The file is damaged."),
        KeyboardInterrupt(),
    ],
)
def test_other_errors_pass_unchanged(error):
    with pytest.raises(type(error)) as raised, Explained():
        raise error
    assert raised.value is error


def test_the_advice_knows_what_the_extra_installs():
    extra = re.search(r"(?ms)^diffusers = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text())[1]
    assert tuple(Requirement(line).name for line in re.findall(r'"(.*?)"', extra)) == libraries.EXTRA
