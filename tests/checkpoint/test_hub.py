"""Hub ids, against a Hub that lives in the HTTP client's transport."""

import hashlib
import json
import re
import shutil
import time

import httpx
import huggingface_hub
import makers
import pytest
import torch
from checkpoints import logits, stock_lm
from engines import engine
from huggingface_hub.utils import _http
from safetensors.torch import load_file

from lowvram_init import BudgetError, CheckpointError, load

COMMITS = {"main": "c" * 40, "v2": "d" * 40}


class CutOff(httpx.SyncByteStream):
    def __iter__(self):
        raise httpx.RemoteProtocolError("peer closed connection without sending complete message body")


class Hub:
    def __init__(self, folder):
        self.folder, self.fault, self.weight_bytes = folder, None, 0
        self.downloads = set()  # whole files, as (revision, name)

    def __call__(self, request):
        path = request.url.path
        if self.fault == "down":
            raise httpx.ConnectError("connection refused")
        if "org/model" not in path:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if "nope" in path:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        revision = "v2" if re.search(f"/(v2|{COMMITS['v2']})(/|$)", path) else "main"
        files = {str(p.relative_to(self.folder)): p for p in self.folder.rglob("*") if p.is_file()}
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": p.stat().st_size, "oid": "0"} for name, p in files.items()
            ]
            return httpx.Response(200, json=entries)
        if path.startswith("/api/"):
            return httpx.Response(200, json={"id": "org/model", "sha": COMMITS[revision], "siblings": []})
        if self.fault == "gated":
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if (name := path.split("/", 5)[5]) not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send(request, revision, name)

    def send(self, request, revision, name):
        path, commit = self.folder / name, COMMITS[revision]
        data, status = path.read_bytes(), 200
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest(), "Content-Length": str(len(data))}
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        elif self.fault == "cut" and path.suffix == ".safetensors":
            return httpx.Response(200, headers=headers, stream=CutOff())
        else:
            self.downloads.add((revision, name))
        self.weight_bytes += len(data) * (path.suffix == ".safetensors")
        return httpx.Response(status, headers=headers | {"Content-Length": str(len(data))}, content=data)


@pytest.fixture
def hub(lm, tmp_path, monkeypatch):
    hub = Hub(lm)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's waits between retries
    hooks = {"request": [_http.hf_request_event_hook]}
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub), event_hooks=hooks))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_a_hub_id_loads_and_then_loads_offline(hub, monkeypatch):
    expected = logits(stock_lm(hub.folder))
    assert torch.equal(logits(load("org/model", device="cpu")), expected)
    hub.fault = "down"
    assert torch.equal(logits(load("org/model", device="cpu")), expected)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits(load("org/model", device="cpu")), expected)


@pytest.mark.parametrize("backend", ["diffusers", pytest.param("omni", marks=pytest.mark.slow)])
def test_plan_downloads_headers_only(backend, hub, families, cli):
    hub.folder = families["klein"]  # its VAE stores buffers, which a real load reads early
    remote, local = (cli("plan", m, "-q", "int8", "--json", "--backend", backend) for m in ("org/model", hub.folder))
    assert json.loads(remote[1])["components"] == json.loads(local[1])["components"]
    assert 0 < hub.weight_bytes < sum(path.stat().st_size for path in hub.folder.rglob("*.safetensors")) / 50


@pytest.mark.slow
@pytest.mark.parametrize("family", ["klein", "qwen-image-2.1"])
def test_the_server_refuses_from_headers_and_then_fetches_what_it_needs_of_one_revision(
    family, hub, families, tiny, tmp_path, capfd
):
    hub.folder = shutil.copytree(tiny if family == "qwen-image-2.1" else families[family], tmp_path / "published")
    needed = {str(path.relative_to(hub.folder)) for path in hub.folder.rglob("*.safetensors")}
    for spare in ("all-in-one.safetensors", "transformer/diffusion_pytorch_model.fp16.safetensors", "demo.png"):
        (hub.folder / spare).write_bytes(b"must not be fetched")
    with pytest.raises(BudgetError, match="does not fit"), engine("org/model", revision="v2", lowvram={"vram": "1MB"}):
        pass
    assert not [name for _, name in hub.downloads if name.endswith((".safetensors", ".png"))]
    with engine(hub.folder, quantization="int8") as local:
        expected = local.paint().tobytes()
    with engine("org/model", revision="v2", quantization="int8") as remote:
        assert remote.paint().tobytes() == expected
    assert {name for _, name in hub.downloads if name.endswith((".safetensors", ".png"))} == needed
    assert {revision for revision, _ in hub.downloads} == {"v2"}
    assert re.search(r"safetensors: 100%", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("model", "revision", "fault", "message"),
    [
        ("org/other", None, None, "'org/other' is neither a folder nor a model on the Hub"),
        ("a/b/c", None, None, "neither a folder nor a Hub id"),
        ("org/model", "nope", None, "has no revision 'nope'"),
        ("org/model", None, "gated", "is gated.*hf auth login"),
        ("org/model", None, "down", "Could not fetch its configs.*Check the connection"),
        ("org/model", None, "cut", r"Could not fetch model\.safetensors.*run again"),
    ],
)
def test_a_hub_failure_is_explained_and_the_next_load_works(model, revision, fault, message, hub):
    hub.fault = fault
    with pytest.raises(CheckpointError, match=message):
        load(model, revision=revision)
    hub.fault = None
    assert torch.equal(logits(load("org/model", device="cpu")), logits(stock_lm(hub.folder)))


def test_offline_with_an_empty_cache_says_so(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE is set"):
        load("org/model")


@pytest.mark.parametrize("source", ["org/model/quants/lm-Q8_0.gguf", "org/model:q8_0"])
def test_a_hub_file_replaces_weights_that_are_never_downloaded(source, hub, cli):
    state, file = load_file(hub.folder / "model.safetensors"), hub.folder / "quants/lm-Q8_0.gguf"
    file.parent.mkdir()
    makers.write_gguf(file, state, makers.in_turn(state, ["Q8_0"], 32), makers.llama_cpp_name)
    for other in ("lm-Q4_0.gguf", "mmproj-Q8_0.gguf"):
        file.with_name(other).write_bytes(b"must not be fetched")
    assert cli("plan", "org/model", "--component", f"model={source}")[0] == 0
    assert {name for _, name in hub.downloads if not name.endswith(".json")} == set()
    assert torch.equal(logits(load("org/model", weights=source)), logits(load(hub.folder, weights=file)))
    assert {name for _, name in hub.downloads if not name.endswith(".json")} == {"quants/lm-Q8_0.gguf"}
    with pytest.raises(CheckpointError, match=r"no GGUF files in Q5_K.*quants/lm-Q4_0\.gguf"):
        load("org/model", weights="org/model:Q5_K")
