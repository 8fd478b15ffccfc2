"""vLLM-Omni's own routes, on the real HTTP server in the test's process."""

import io
import json
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from adapters import DIT, in_peft_names, random_lora, written
from engines import engine
from PIL import Image
from server import image_of
from threaded_server import threaded_server

pytestmark = pytest.mark.slow
IMAGES = "/v1/images/generations"
SMALL = {"width": 32, "height": 32, "max_sequence_length": 16}


def ours(defaults, **options):
    flags = ["--load-format", "lowvram", "--default-sampling-params", json.dumps(defaults)]
    return [*flags, "--additional-config", json.dumps({"lowvram": options})]


def with_a_lora(model, folder, layers=("to_q", "to_v")):
    """A PEFT folder, which is called `ink` in the folder that this gives."""
    (folder / "ink").mkdir()
    written(folder / "ink/adapter_model.safetensors", in_peft_names(random_lora(model / DIT, layers, strength=2)))
    (folder / "ink/adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4, "target_modules": layers}))
    return str(folder)


def png(image):
    image.save(data := io.BytesIO(), "PNG")
    return "image.png", data.getvalue(), "image/png"


PICTURE = png(Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 50).convert("RGB"))


def test_a_server_with_the_stock_loader_is_untouched(flux):
    flags = ["--served-model-name", "painter", "*", "--default-sampling-params", '{"0": {"num_inference_steps": 1}}']
    with threaded_server(flux, *flags) as client:
        fields = {"prompt": "<lora:ink:1>", "size": "16x16", "num_inference_steps": 1}
        assert [client.get(route).status_code for route in ("/v1/loras", "/v1/status")] == [404, 404]
        assert client.post(IMAGES, json=fields | {"model": "dall-e-2"}).status_code == 400
        response = client.post(IMAGES, json=fields)
        assert (response.status_code, "seed" in response.json()["data"][0]) == (200, False)
        assert client.post("/v1/images/edits", data=fields, files={"image": PICTURE}).status_code == 200


def test_step_execution_takes_the_default_steps_and_keeps_loras_apart_in_a_batch(families, tmp_path):
    model = families["qwen-image"]
    flags = ours({"0": SMALL}, lora_dir=with_a_lora(model, tmp_path), size="32x32")
    with threaded_server(model, *flags, "--step-execution", "--max-num-seqs", "4") as client:

        def paint(lora=None, steps=2):
            fields = {"prompt": "a fox", "seed": 1, "lora": lora, "num_inference_steps": steps}
            return image_of(client.post(IMAGES, json=fields)).tobytes()

        assert paint(steps=None) != paint()
        loras = [None, {"name": "ink"}, {"name": "ink", "scale": 0.5}, {"name": "peft", "path": str(tmp_path / "ink")}]
        alone = list(map(paint, loras))
        assert len(set(alone[:3])) == 3
        assert alone[3] != alone[0]
        with ThreadPoolExecutor(4) as clients:
            assert list(clients.map(paint, loras)) == alone
        assert client.get("/v1/status").json()["running"] == 0


def test_an_edit_takes_the_defaults_a_lora_and_openais_mask(families, tmp_path):
    model = families["klein"]
    flags = ours({"num_inference_steps": 2, "max_sequence_length": 16}, lora_dir=with_a_lora(model, tmp_path))
    with threaded_server(model, *flags) as client:

        def edit(files={}, **fields):  # noqa: B006
            fields = {"prompt": "a fox", "seed": 1} | fields
            return image_of(client.post("/v1/images/edits", data=fields, files={"image": PICTURE} | files)).tobytes()

        plain = edit()
        assert plain == edit(num_inference_steps=2) != edit(num_inference_steps=1)
        assert plain != edit(lora='[{"name": "ink"}]') == edit(lora="ink") == edit(prompt="a fox <lora:ink>")
        white, clear = Image.new("L", (64, 64)), Image.new("RGBA", (64, 64), "black")
        white.paste(255, (0, 0, 32, 64))
        clear.paste((0, 0, 0, 0), (0, 0, 32, 64))
        assert plain != edit({"mask": png(clear)}) == edit({"mask_image": png(white)})


def test_a_video_takes_the_defaults_and_a_lora_and_stops_when_its_job_is_deleted(families, tmp_path):
    model = families["wan"]
    defaults = {"0": SMALL | {"num_inference_steps": 2, "num_frames": 5}}
    with threaded_server(model, *ours(defaults, lora_dir=with_a_lora(model, tmp_path), size="32x32x5")) as client:

        def film(**fields):
            response = client.post("/v1/videos/sync", data={"prompt": "a fox", "seed": 1} | fields)
            assert (response.status_code, response.headers.get("X-Seed")) == (200, "1"), response.text
            return response.content

        def step():
            time.sleep(0.02)
            return client.get("/v1/status").json()["step"]

        plain = film()
        assert plain == film(num_inference_steps=2, size="32x32", num_frames=5) != film(num_inference_steps=3)
        assert plain != film(lora="ink") == film(prompt="a fox <lora:ink>")
        assert client.post("/v1/videos", data={"prompt": "<lora:nothing>"}).status_code == 400
        refused = client.post("/v1/videos/sync", data={"prompt": "a fox"}, files={"input_reference": PICTURE})
        assert (refused.status_code, "does not take an input image" in refused.text) == (400, True), refused.text
        job = client.post("/v1/videos", data={"prompt": "a fox", "num_inference_steps": 200}).json()
        while (step() or 0) < 2:
            pass
        client.delete(f"/v1/videos/{job['id']}").raise_for_status()
        assert max(iter(step, None), default=0) < 100
        assert film() == plain


@pytest.mark.parametrize("cure", [None, "cache_dir", pytest.param("export", marks=pytest.mark.exhaustive)])
def test_keep_alive_says_where_the_host_lacks_room_and_its_cures_work(cure, deep, tmp_path, cli, clean_card, caplog):
    model, options = deep, {"keep_alive": 0.1, "ram": "8MiB", "size": "32x32"}
    if cure == "cache_dir":
        options["cache_dir"] = str(tmp_path)
    if cure == "export":
        model = tmp_path / "out"
        assert cli("export", deep, model, "-q", "int8")[0] == 0
    with caplog.at_level(logging.INFO, "lowvram"), engine(model, quantization="int8", lowvram=options) as running:
        expected = running.paint(32, 1, max_sequence_length=16).tobytes()
        lacks_room = re.search(r"host lacks [\d.]+ MiB.*export.*cache_dir", caplog.text)
        caplog.clear()
        while "Idle" not in caplog.text:
            time.sleep(0.05)
        held = (torch.accelerator.memory_allocated() - clean_card) >> 20
        assert (bool(lacks_room), held > 0) == (cure is None, cure is None)
        assert running.paint(32, 1, max_sequence_length=16).tobytes() == expected
