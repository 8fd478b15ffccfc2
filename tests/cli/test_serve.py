"""`lowvram serve`: the line that it stands for, its refusals, and a real server from one file."""

import base64
import io
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import models_folder
import openai
import pytest
import server
from adapters import DIT, in_peft_names, random_lora, written
from mock_hub import Hub
from original_names import to_original
from PIL import Image

LOWVRAM = [sys.executable, "-m", "lowvram_init"]


@pytest.fixture
def comfy(flux, tmp_path):
    return models_folder.write("flux", flux, tmp_path)


@pytest.fixture
def line(cli):
    """The flags of the `vllm serve` line, with their JSON parsed."""

    def run(*words):
        status, out, error = cli("serve", *words, "--dry-run")
        assert status == 0, error
        flags, values = {}, []
        flags["vllm"] = values
        for word in shlex.split(out)[1:]:
            if word.startswith("--"):
                flags[word] = values = []
            else:
                values.append(json.loads(word) if word.startswith("{") else word)
        return flags

    return run


def test_the_defaults_are_auto_loopback_any_name_and_the_folders_own_loras(comfy, line):
    assert line(comfy.model, "--base", comfy.base, "--vram", "6GiB", "--max_num_seqs", "2", "--enforce-eager") == {
        "vllm": ["serve", str(comfy.model)],
        "--omni": [],
        "--load-format": ["lowvram"],
        "--quantization": ["auto"],
        "--additional-config": [
            {
                "lowvram": {
                    "vram": "6GiB",
                    "base": str(comfy.base),
                    "keep_alive": 300,
                    "lora_dir": str(comfy.models / "loras"),
                }
            }
        ],
        "--served-model-name": ["my tune", "*"],
        "--host": ["127.0.0.1"],
        "--port": ["8000"],
        "--max_num_seqs": ["2"],
        "--enforce-eager": [],
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "name", "flags", "expected"),
    [
        ("z-image", "z_image_turbo_Q4", (), {"num_inference_steps": 8, "guidance_scale": 0}),
        ("z-image", "z_image_bf16", (), {"num_inference_steps": 25, "guidance_scale": 3}),
        ("z-image", "z_image_bf16", ("--steps", 9, "--guidance", 1), {"num_inference_steps": 9, "guidance_scale": 0}),
        ("z-image", "mine", ("--steps", 9), {"num_inference_steps": 9}),
        ("flux", "mine", ("--guidance", 2.5), {"guidance_scale": 2.5}),
        ("qwen-image", "mine", ("--guidance", 4), {"true_cfg_scale": 4}),
    ],
)
def test_steps_and_guidance_become_the_pipelines_own_defaults(kind, name, flags, expected, families, tmp_path, line):
    state = to_original(kind, models_folder.weights_in(families[kind] / "transformer"))
    file = models_folder.save(tmp_path / f"{name}.safetensors", state)
    base = models_folder.configs_of(families[kind], tmp_path / "configs")
    assert line(file, "--base", base, *flags)["--default-sampling-params"] == [{"0": expected}]


def test_what_cannot_be_served_is_one_line(flux, lm, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, cause in {
            (flux, "--port", taken.getsockname()[1]): "Address already in use",
            (flux, "--additional_config.lowvram.vram=1GB"): "writes --additional-config itself",
            (flux, "--steps", 4, "--default-sampling-params", "{}"): "replaces --steps",
            (flux, "--steps", 0): "must be 1 or more",
            (flux, "--base", flux): "base is for a model that is one file",
            (lm,): "For a language model, run vllm serve",
        }.items():
            status, _, error = cli("serve", *words)
            assert (status, error.count("\n"), cause in error) == (2, 1, True), error


def test_a_passed_on_flags_value_is_never_taken_for_the_model(flux, cli, capsys):
    with pytest.raises(SystemExit):
        cli("serve", "--api-key", "secret", flux)
    assert "Give MODEL first" in capsys.readouterr().err


@pytest.mark.long
def test_a_mistyped_model_is_one_line_within_five_seconds(tmp_path):
    (tmp_path / "files").mkdir()
    with Hub({"org/files": tmp_path / "files"}).on_loopback() as address:
        environment = server.environment() | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        for model, cause in {
            "modle.safetensors": "There is no file or folder",
            "org/modle": "neither a folder nor a model on the Hub",
            "org/files/modle.gguf": "has no file 'modle.gguf'",
        }.items():
            before = os.times()
            done = subprocess.run([*LOWVRAM, "serve", model], env=environment, capture_output=True, text=True)
            seconds = sum(os.times()[2:4]) - sum(before[2:4])
            print(f"{model}: {seconds:.1f} s of the CPU, and {os.times().elapsed - before.elapsed:.1f} s in all")
            assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (2, 1, True), done.stderr
            assert seconds < 5


@pytest.mark.slow
def test_a_file_is_served_to_the_printed_curl_line_and_to_the_openai_client(comfy, tmp_path):
    written(comfy.models / "loras/ink.safetensors", in_peft_names(random_lora(comfy.original / DIT, ["to_v"])))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*LOWVRAM, "serve", comfy.model, "--base", comfy.base, "--steps", "2", "--size", "64x64"]
    command += ["--port", str(port), "--enforce-eager", "--api-key", "sesame"]
    environment, log = server.environment(card_mib=2000) | {"HF_HUB_OFFLINE": "1"}, tmp_path / "log"
    with models_folder.read_only(comfy.root), log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            while not (curl := re.search(r"^curl .*\n", log.read_text(), re.MULTILINE)):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            shell = os.environ | {"VLLM_API_KEY": "sesame", "no_proxy": "127.0.0.1"}
            subprocess.run(curl[0], shell=True, cwd=tmp_path, env=shell, check=True)
            assert Image.open(tmp_path / "fox.png").size == (64, 64)
            plain = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sesame", http_client=plain)

            def paint(prompt="a fox", model=openai.omit, **fields):
                answer = client.images.generate(
                    prompt=prompt, model=model, size="64x64", extra_body={"seed": 1} | fields
                )
                return Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json))).tobytes()

            assert paint() == paint(model="dall-e-2") == paint(num_inference_steps=2) != paint(num_inference_steps=1)
            assert paint("a fox <lora:ink:1>") != paint()
            assert [model.id for model in client.models.list()] == ["my tune"]
            process.send_signal(signal.SIGINT)
            assert process.wait(60) in (0, 130)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text()
    assert f"\nvllm serve {shlex.quote(str(comfy.model))} --omni --load-format lowvram" in text
    assert (f"\nvae: {comfy.files['vae']}\n" in text, "sesame" in text, "Traceback" in text) == (True, False, False)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("vram", "cause"), [("1MB", "It does not fit the card"), ("1GB", "has a usual name")])
def test_a_refusal_by_the_server_is_one_message_with_no_traceback(vram, cause, comfy):
    if "name" in cause:
        comfy.files["vae"].unlink()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*LOWVRAM, "serve", comfy.model, "--base", comfy.base, "--vram", vram, "--port", str(port)]
    done = subprocess.run(command, env=server.environment(card_mib=2000), capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr.count(cause), "Traceback" in done.stderr) == (2, 1, False), done.stderr
