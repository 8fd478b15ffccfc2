"""One real `vllm serve`, used as by somebody with a chat front end and another program on the same card."""

import base64
import contextlib
import io
import json
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from adapters import DIT, in_peft_names, random_lora, with_alphas, written
from PIL import Image
from server import Server

pytestmark = pytest.mark.slow
CARD_MIB = 128
KEY = "open-sesame"
DEFAULTS = {"num_inference_steps": 1, "width": 32, "height": 32, "max_sequence_length": 16}
IMAGES = "/v1/images/generations"


@pytest.fixture(scope="module")
def lora_dir(deep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "loras"
    (folder / "styles").mkdir(parents=True)
    ink = in_peft_names(random_lora(deep / DIT, ["to_q", "to_v", "proj_out"], strength=1))
    oil = random_lora(deep / DIT, ["to_v", "proj_mlp"], seed=1, strength=1)
    words = random_lora(deep / "text_encoder/model.safetensors", ["v_proj", "fc1"], strength=2)
    written(folder / "ink.safetensors", ink)
    written(folder / "styles/oil paint.safetensors", with_alphas(oil, "diffusion_model.{}".format))
    written(folder / "words.safetensors", in_peft_names(words, "text_encoder."))
    written(folder / "other.safetensors", in_peft_names({"blocks.0.self_attn.q": next(iter(oil.values()))}))
    written(folder.parent / "x.safetensors", ink)
    (folder / "notes.txt").write_text("no LoRA")
    return folder


@pytest.fixture(scope="module")
def server(deep, lora_dir, tmp_path_factory):
    """The model takes most of the card."""
    options = {"lora_dir": str(lora_dir), "keep_alive": 5, "size": "32x32", "reserve": "4MiB", "vram": "112MiB"}
    flags = [
        "--load-format", "lowvram", "--enforce-eager", "--quantization", "int8", "--api-key", KEY,
        "--served-model-name", "painter", "*",
        "--additional-config", json.dumps({"lowvram": options}),
        "--default-sampling-params", json.dumps({"0": DEFAULTS}),
    ]  # fmt: skip
    # By default, up to 64 MiB of freed memory stays on top of a thread's heap, which would pass for a leak or hide one.
    heap = {"MALLOC_TRIM_THRESHOLD_": str(1 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    with Server(deep, flags, CARD_MIB, tmp_path_factory.mktemp("server"), env=heap) as running:
        assert running.wait_until_ready(), running.first_error()
        running.client.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture
def crowded(server):
    """Another program holds half of the card, so the encoders wait on the host."""
    server.run_other_program(CARD_MIB // 2)
    paint(server)
    yield
    server.run_other_program(0)
    paint(server)


def post(server, prompt="a fox", **fields):
    return server.client.post(IMAGES, json={"prompt": prompt, "seed": 7} | fields)


def paint(server, prompt="a fox", **fields):
    response = post(server, prompt, **fields)
    assert response.status_code == 200, response.text
    return response.json()["data"][0]["b64_json"]


def decoded(image):
    return Image.open(io.BytesIO(base64.b64decode(image))).tobytes()


def status(server):
    return server.client.get("/v1/status").json()


def wait_for(server, is_reached):
    deadline = time.monotonic() + 60
    while not is_reached(now := status(server)):
        assert time.monotonic() < deadline, now
        time.sleep(0.02)
    return now


@contextlib.contextmanager
def dropped(server, **fields):
    """Sends a request of 200 steps, and hangs up at the end of the block."""
    body = json.dumps({"prompt": "a fox", "num_inference_steps": 200} | fields)
    head = f"POST {IMAGES} HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(server, lambda now: now["steps"] == 200 and now["step"] >= 2)
        yield


def test_the_default_sampling_params_apply_and_a_request_overrides_them(server):
    image = paint(server)
    assert image == paint(server, num_inference_steps=1, size="32x32")
    assert image != paint(server, num_inference_steps=2)
    assert image == paint(server, model="dall-e-2", n=1, size="32x32", response_format="b64_json")  # as Open WebUI does
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": "a fox"}], "seed": 7}
    (part,) = server.client.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    assert (decoded(part["image_url"]["url"].partition(",")[2]), part["seed"]) == (decoded(image), 7)


def test_each_choice_of_loras_gives_another_image_and_leaves_no_trace(server):
    plain = paint(server)
    choices = [{"name": "ink"}, [{"name": "ink"}, {"name": "oil paint"}], {"name": "ink", "scale": 0.5}, None]
    images = [paint(server, lora=lora) for lora in choices]
    assert len(set(images)) == 4
    assert images[-1] == plain
    assert paint(server, lora={"name": "ink", "scale": 0}) == paint(server, lora="") == plain


def test_a_tag_equals_the_field(server):
    expected = paint(server, lora=[{"name": "ink", "scale": 0.8}, {"name": "oil paint"}])
    assert paint(server, "a fox <lora:ink:0.8> <lora:styles/oil paint.safetensors>") == expected
    assert paint(server, "<lora:oil paint:1>a fox", lora={"name": "ink.safetensors", "scale": 0.8}) == expected


def test_a_name_that_is_no_file_under_the_folder_is_refused(server, lora_dir):
    outside = ["../x", "../x.safetensors", str(lora_dir.parent / "x.safetensors"), str(lora_dir / "ink.safetensors")]
    for name in (*outside, "inks", "notes.txt", "styles"):
        for response in (post(server, lora={"name": name}), post(server, f"a fox <lora:{name}:1>")):
            assert (response.status_code, "has no safetensors file" in response.text) == (400, True), name
    assert "Did you mean 'ink'?" in post(server, lora={"name": "inks"}).text
    for lora in ({"name": "ink", "scale": "much"}, {"scale": 1}, {"name": ""}, {"name": "ink", "strength": 1}, [3]):
        assert post(server, lora=lora).status_code == 400, lora
    assert post(server, "a fox <lora:ink:nan>").status_code == 400
    assert post(server, negative_prompt="<lora:ink:1>").status_code == 400
    response = post(server, lora={"name": "other"})
    assert (response.status_code, "made for another model" in response.text) == (400, True), response.text


def test_our_routes_list_the_names_and_honour_the_api_key(server):
    names = [entry["name"] for entry in server.client.get("/v1/loras").json()["data"]]
    assert names == ["ink", "other", "styles/oil paint", "words"]
    assert [model["id"] for model in server.client.get("/v1/models").json()["data"]] == ["painter"]
    for route in ("/v1/loras", "/v1/status"):
        assert server.client.get(route, headers={"Authorization": "Bearer guess"}).status_code == 401


def test_twelve_concurrent_requests_each_get_the_image_that_they_get_alone(server):
    loras = [{"name": name, "scale": scale} for scale in (0.4, 0.7, 1, 1.3) for name in ("ink", "oil paint", "words")]
    alone = [paint(server, lora=lora) for lora in loras]
    assert len(set(alone)) == 12
    with ThreadPoolExecutor(12) as clients:
        together = clients.map(lambda lora: paint(server, lora=lora), loras)
        assert wait_for(server, lambda now: now["waiting"] >= 3)["unfinished"] >= 3
        assert list(together) == alone


def test_the_openai_package_gets_each_images_seed_under_any_model_name(server):
    client = openai.OpenAI(base_url=str(server.client.base_url.join("v1")), api_key=KEY)
    lora = {"lora": [{"name": "ink", "scale": 0.8}]}
    first, second = client.images.generate(model="dall-e-2", prompt="a fox", n=2, size="auto", extra_body=lora).data
    assert first.b64_json != second.b64_json
    assert [paint(server, seed=image.seed, **lora) for image in (first, second)] == [first.b64_json, second.b64_json]
    with pytest.raises(openai.BadRequestError, match="does not take an input image"):
        client.images.edit(image=("fox.png", base64.b64decode(first.b64_json)), prompt="a fox")


def test_a_refused_sleep_leaves_the_server_serving(server):
    expected = paint(server)
    response = server.client.post("/v1/omni/sleep", json={"stage_ids": [0], "level": 2})
    assert (response.status_code, "Use level 1" in response.text) == (400, True)
    assert paint(server) == expected


def test_an_idle_server_gives_the_card_back_and_then_paints_the_same_beside_another_program(server):
    expected = paint(server), paint(server, lora={"name": "ink"})
    busy = server.card()
    assert busy.reserved > CARD_MIB / 2
    deadline = time.monotonic() + 15
    while server.card().reserved > 24:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    wait_for(server, lambda now: now["card"]["released"])
    print(f"{busy.reserved} MiB reserved, and {server.card().reserved} when idle")
    assert server.card().reserved <= 24
    assert paint(server) == expected[0]
    assert server.card().allocated == busy.allocated
    wait_for(server, lambda now: now["card"]["released"])
    try:
        server.run_other_program(CARD_MIB)
        assert "Another program has" in post(server).text
        server.run_other_program(CARD_MIB // 2)
        assert (paint(server), paint(server, lora={"name": "ink"})) == expected
    finally:
        server.run_other_program(0)
    assert paint(server) == expected[0]
    assert server.card().allocated == busy.allocated


def test_a_repeated_prompt_moves_no_encoder_weights_unless_a_lora_changes_the_encoder(server, crowded):
    def encoders_moved(**fields):
        logged = len(server.log)
        paint(server, "a new one", **fields)
        return set(re.findall(r"text_encoder\w*", "".join(re.findall("Streamed for .*", server.log[logged:]))))

    both = {"text_encoder", "text_encoder_2"}
    assert encoders_moved() == both
    assert encoders_moved(seed=8) == encoders_moved(lora={"name": "ink"}) == set()
    assert encoders_moved(lora={"name": "words"}) == both
    assert encoders_moved(lora={"name": "words"}) == encoders_moved() == set()


def test_after_a_request_is_dropped_the_next_starts_within_two_steps(server):
    expected = paint(server)
    with ThreadPoolExecutor(1) as client:
        with dropped(server, lora={"name": "ink"}):
            following = client.submit(paint, server)
            at_the_drop = wait_for(server, lambda now: now["waiting"] == 1)
            assert (at_the_drop["running"], at_the_drop["card"]["total_mib"]) == (1, CARD_MIB)
        assert following.result() == expected
    last = int(re.findall(r"Stopped after step (\d+) of 200", server.log)[-1])
    print(f"dropped in step {at_the_drop['step']}, and stopped after step {last}")
    assert last <= at_the_drop["step"] + 1


@pytest.mark.parametrize("rounds", [1, pytest.param(15, marks=pytest.mark.exhaustive)])
def test_mixed_requests_leave_card_and_host_memory_level(rounds, server):
    """A round has twenty requests and an idle spell."""
    loras = [None, {"name": "ink"}, {"name": "words", "scale": 0.5}, [{"name": "oil paint"}, {"name": "words"}]]
    expected = [paint(server, lora=lora) for lora in loras]
    choices = random.Random(0)

    def usual():
        index = choices.randrange(len(loras))
        assert paint(server, lora=loras[index]) == expected[index]

    def new():
        paint(server, f"fox {choices.random()}", lora={"name": "ink", "scale": choices.random()}, size="64x32")

    def bad_name():
        assert post(server, lora={"name": choices.choice(["../x", "nothing", "other"])}).status_code == 400

    def drop():
        with dropped(server, lora=choices.choice(loras)):
            pass
        wait_for(server, lambda now: not now["running"])

    def idle():
        wait_for(server, lambda now: now["card"]["released"])

    def levels():
        assert paint(server) == expected[0]
        return server.card().allocated, server.card().reserved, server.host_mib()

    for kind in (new, drop, idle):
        kind()
    before = levels()
    kinds = [usual] * 10 + [new] * 5 + [bad_name] * 3 + [drop] * 2
    for _ in range(rounds):
        for kind in choices.sample([*kinds, idle], len(kinds) + 1):
            kind()
    after = levels()
    print(f"MiB allocated, reserved and on the host: {before} -> {after}")
    assert after[:2] == before[:2]
    assert after[2] <= 1.02 * before[2]
