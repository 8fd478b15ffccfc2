"""The commands of recipes/templates.md, on stand-ins for the templates' files."""

import base64
import importlib
import io
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from server import Server

from lowvram_init.system.sizes import GIB

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "recipes/templates.md").read_text().replace("\\\n", "")
# By its heading: the writer of its files, its base, and the template's guidance as its pipeline takes it.
RECIPES = {
    "Krea 2 Turbo": ("krea_2", "krea/Krea-2-Turbo", {"guidance_scale": 0}),
    "Qwen-Image-Edit-2511": ("qwen_image_edit", "Qwen/Qwen-Image-Edit-2511", {"true_cfg_scale": 4}),
    "FLUX.2-dev": ("flux_2", "black-forest-labs/FLUX.2-dev", {"guidance_scale": 4}),
    "SDXL": ("sdxl", "stabilityai/stable-diffusion-xl-base-1.0", {"guidance_scale": 7}),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands(family, full):
    """It writes the files, and gives the words after `lowvram serve` and those of the request."""
    writer, base, _ = RECIPES[family]
    importlib.import_module(f"templates.{writer}").write(Path.cwd(), full).as_downloaded(Path.cwd(), base)
    found = re.search(rf"(?s)## {family}\n.*?```sh\nlowvram serve (.*?)\n(.*?)\n```", PAGE)
    return shlex.split(found[1]), shlex.split(found[2])


@pytest.mark.parametrize("family", RECIPES)
def test_a_row_has_the_servers_defaults_and_the_plans_figures(family, cli):
    serve, _ = commands(family, full=True)
    steps, _, smallest, *figures = re.search(rf"\| {family} \| (.*) \|", PAGE)[1].split(" | ")
    line = shlex.split(cli("serve", *serve, "--dry-run")[1])
    defaults = json.loads(line[line.index("--default-sampling-params") + 1])["0"]
    assert defaults == {"num_inference_steps": int(steps)} | RECIPES[family][2]

    flags = ["--quantization", "auto", "--size", "1024x1024", "--ram", "12GiB", "--json", *serve]
    plans = {f"{size} GB": json.loads(cli("plan", "--card", f"{size}GB", *flags)[1]) for size in (4, 6, 8)}
    found = [f"{plans['8 GB'][key] / GIB:.1f}" for key in ("host_bytes", "file_bytes", "step_bytes")]
    assert [next(card for card, plan in plans.items() if plan["fits"]), *found] == [smallest, *figures]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", RECIPES)
def test_the_server_answers_the_request(family, cli, tmp_path):
    # Tiny shapes do not show the base, and vLLM-Omni builds SDXL's UNet in no other size than the published one.
    serve, curl = commands(family, full=family == "SDXL")
    flags = ["--steps", "2", "--base", RECIPES[family][1]]
    hollow = not family.startswith("Qwen")  # Its guidance divides by a norm, which is zero on a hollow card.
    line = shlex.split(cli("serve", *serve, *flags, "--dry-run")[1])
    Image.new("RGB", (1024, 1024)).save("input.png")
    with Server(line[2], line[4 : line.index("--host")], 7000, tmp_path / "server", hollow) as running:
        assert running.wait_until_ready(), running.first_error()
        address = str(running.client.base_url).rstrip("/")
        words = [word.replace("localhost:8000", address) for word in curl]
        assert subprocess.run([*words, "--fail", "--silent", "--noproxy", "*"]).returncode == 0, running.first_error()
    print(family, running.peaks)
    answer = Path(curl[-1]).read_bytes()
    picture = answer if curl[-1].endswith(".png") else base64.b64decode(json.loads(answer)["data"][0]["b64_json"])
    assert Image.open(io.BytesIO(picture)).size == (1024, 1024)
