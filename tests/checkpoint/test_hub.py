"""Hub ids, against a Hub that lives in the HTTP client's transport."""

import json
import re
import shutil
import time

import httpx
import huggingface_hub
import makers
import models_folder
import pytest
import torch
from checkpoints import logits, stock_lm
from engines import engine, paint_pipeline
from huggingface_hub.utils import _http
from mock_hub import COMMITS, Hub
from safetensors.torch import load_file
from templates import writing

from lowvram_init import BudgetError, CheckpointError, load, load_pipeline
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.remote import sampling_settings
from lowvram_init.checkpoint.sources import open_checkpoint


@pytest.fixture
def hub(lm, tmp_path, monkeypatch):
    hub = Hub({"org/model": lm})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(time, "sleep", hub.waits.append)  # the client's waits between retries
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


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_commit_loads_with_no_hub_from_a_cache_that_has_no_list_of_files(is_offline, hub, tmp_path, monkeypatch):
    """Older clients write no such list, and the server's workers always ask by commit."""
    expected = logits(load("org/model", device="cpu"))
    older = (tmp_path / "cache").rename(tmp_path / "older")  # The client remembers the lists by their paths.
    shutil.rmtree(older / "models--org--model/trees")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(older))
    hub.fault = "down"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    assert torch.equal(logits(load("org/model", revision=COMMITS["main"], device="cpu")), expected)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE is set" if is_offline else "connection refused"):
        load("org/model", revision=COMMITS["v2"], device="cpu")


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
        ("org/model", None, (503, "/api/"), r"its configs for 'org/model': the Hub kept answering 503"),
        ("org/model", None, (503, "/tree/"), r"the Hub kept answering 503 \(Service Unavailable\). Wait"),
        ("org/model", None, (429, ".safetensors"), r"model\.safetensors.*kept answering 429.*hf auth login"),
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


@pytest.mark.slow
def test_a_full_size_plan_makes_few_requests_for_each_file_and_outlasts_a_busy_hub(hub, full, cli):
    hub.folder, hub.first_answers = full, (429, 503)
    flags = ("-q", "int8", "--card", "16GB", "--ram", "20GiB", "--json")
    status, out, _ = cli("plan", "org/model", *flags)
    assert (status, json.loads(out)["components"].keys() >= {"transformer", "text_encoder", "vae"}) == (0, True)
    assert hub.requests.keys() >= {str(path.relative_to(full)) for path in full.rglob("*.safetensors")}
    assert max(hub.requests.values()) <= 4  # with the two that were refused
    assert hub.waits
    assert hub.weight_bytes <= len(list(full.rglob("*.safetensors"))) << 20


def write_layers(path, kind):
    """96 layers of two shapes, whose weights are holes. Gives those shapes, by name."""
    shapes = {f"blocks.{n}.mlp.{m}.weight": (4096, 1024)[:: 1 - m] for n in range(48) for m in (0, 2)}
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    if kind == "gguf":
        import hollow_files

        hollow_files.write_gguf(path, state, lambda name: "F32", vocabulary=151936)
    elif kind == "nf4":
        tensors = {}
        for number, (name, shape) in enumerate(shapes.items()):
            settings = {"blocksize": 64, "shape": shape, "nested_blocksize": 256, "nested_offset": 1 / (number + 1)}
            tensors[name] = torch.empty(2048 * 1024, 1, dtype=torch.uint8, device="meta")
            tensors[f"{name}.absmax"] = torch.empty(65536, dtype=torch.uint8, device="meta")
            tensors[f"{name}.quant_state.bitsandbytes__nf4"] = writing.as_bytes(settings)
            for ending, count in {"quant_map": 16, "nested_quant_map": 256, "nested_absmax": 256}.items():
                tensors[f"{name}.{ending}"] = torch.linspace(-1, 1, count)
        writing.save(path, tensors)
    else:
        writing.save(path, writing.quantized(state, "blocks", kind))
    return shapes


@pytest.mark.parametrize(("kind", "most"), [("convrot", 2), ("nvfp4", 2), ("gguf", 2), ("nf4", 5)])
def test_a_plan_does_not_ask_for_each_quantized_layers_settings(kind, most, hub):
    name = "dit.gguf" if kind == "gguf" else "dit.safetensors"
    shapes = write_layers(hub.folder / name, kind)
    with sampling_settings():
        for _ in range(2):
            tensors = open_checkpoint(locate(f"org/model/{name}"))
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
    local = open_checkpoint(locate(str(hub.folder / name)))
    assert [tensor.format for tensor in tensors.values()] == [tensor.format for tensor in local.values()]
    assert hub.requests[name] <= most


def test_a_load_reads_each_layers_own_settings_once_even_after_a_plan(hub):
    state = {f"blocks.{n}.proj.weight": torch.empty(1024, 1024, device="meta") for n in range(8)}
    tensors = writing.quantized(state, "blocks", "nvfp4")
    tensors["blocks.5.proj.comfy_quant"] = writing.as_bytes(writing.MARKERS["nvfp4"] | {"format": "nvfp9"})
    writing.save(hub.folder / "dit.safetensors", tensors)
    with sampling_settings():
        open_checkpoint(locate("org/model/dit.safetensors"))
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"'blocks\.5\.proj' cannot be read: its format is 'nvfp9'"):
            open_checkpoint(locate("org/model/dit.safetensors"))
    assert hub.requests["dit.safetensors"] <= 1 + len(state)


def test_weights_that_are_not_cached_are_blamed_on_the_connection(hub, cli):
    assert cli("plan", "org/model")[0] == 0
    hub.fault = "down"
    with pytest.raises(CheckpointError, match=r"Could not fetch model\.safetensors.*Check the connection"):
        load("org/model")


@pytest.mark.long
def test_a_file_takes_its_familys_base_and_downloads_only_the_weights_that_are_not_here(
    hub, families, tmp_path, caplog
):
    folder = models_folder.write("z-image", families["z-image"], tmp_path)
    tune = folder.model.rename(folder.model.with_name("my_tune.safetensors"))
    shutil.rmtree(folder.models / "vae")
    hub.folders["Tongyi-MAI/Z-Image-Turbo"] = folder.original
    for hub.fault, cause in (("gated", "is gated"), ("down", "Check the connection")):
        with pytest.raises(CheckpointError, match=rf"^[^\n]* is a Z-Image model.*{cause}.*give base \(--base\)[^\n]*$"):
            load_pipeline(tune)
    hub.fault = None
    assert paint_pipeline(load_pipeline(tune)) == paint_pipeline(load_pipeline(folder.original))
    assert [name for _, name in hub.downloads if "safetensors" in name] == ["vae/diffusion_pytorch_model.safetensors"]
    assert re.search(r"Base: \S+Z-Image-Turbo, taken as the usual one.*give --base Tongyi-MAI/Z-Image\.", caplog.text)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["diffusers", pytest.param("omni", marks=pytest.mark.slow)])
def test_a_file_on_the_hub_is_planned_from_its_header_and_brings_its_second_dit(backend, hub, families, tmp_path, cli):
    folder = models_folder.write("wan", families["wan"], tmp_path)
    hub.folders |= {"org/files": folder.models, "org/base": folder.original}
    high, low = (str(folder.files[name].relative_to(folder.models)) for name in ("transformer", "transformer_2"))
    status, out, _ = cli("plan", f"org/files/{low}", "--base", "org/base", "--backend", backend, "--card", "8GB")
    assert (status, f"\ntransformer: org/files/{high}\n" in out) == (0, True)
    assert not [name for _, name in hub.downloads if "safetensors" in name]
    assert max(hub.requests.values()) <= 4
    ours = load_pipeline(f"org/files/{low}", base="org/base", device="cpu")
    for name in ("transformer", "transformer_2"):
        expected = models_folder.weights_in(folder.original / name)["proj_out.weight"]
        assert torch.equal(getattr(ours, name).proj_out.weight, expected)
    assert {name for _, name in hub.downloads if "safetensors" in name and "noise" not in name} == {
        "text_encoder/model.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
    }
