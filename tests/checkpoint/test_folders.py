"""The checkpoints that users bring: the ordinary ones load, and the bad ones are refused before a weight is read."""

import codecs
import json
import os
import pickle
import random
import shutil
import struct

import pytest
import torch
from checkpoints import (
    K_PROJ,
    edit_header,
    edit_json,
    edit_tensors,
    join_file,
    logits,
    snapshot,
    split_file,
    stock_lm,
    with_marks,
    write_lm,
)
from safetensors import safe_open

from lowvram_init import CheckpointError, load
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return write_lm(tmp_path / "sharded", shard="30KB")  # smaller than a block, so blocks straddle shards


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def as_hub_cache(folder):
    entry = folder.with_name("models--org--name")
    (commit := entry / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (entry / "snapshots" / ("b" * 40)).mkdir()
    for name in ("blobs", "refs"):
        (entry / name).mkdir()
    (entry / "refs/main").write_text("a" * 40)
    for number, path in enumerate(folder.iterdir()):
        shutil.copy(path, entry / "blobs" / f"{number:040x}")
        (commit / path.name).symlink_to(f"../../blobs/{number:040x}")
    return entry


def with_litter(folder):
    (folder / "._model-00001-of-00009.safetensors").write_bytes(b"\x00\x05\x16\x07")
    (folder / "._config.json").write_bytes(b"\x00\x05\x16\x07")
    (folder / "model-00001-of-00002.safetensors").write_bytes(b"a stale shard")
    (folder / "pytorch_model.bin").write_bytes(b"PK\x03\x04")
    shutil.copy(write_lm(folder.with_name("other"), seed=1) / WEIGHTS, folder)
    shutil.copy(folder / WEIGHTS, folder / "model.fp16.safetensors")
    return folder


ORDINARY = {
    "sharded": lambda folder: folder,
    "no index": lambda folder: (folder / INDEX).unlink() or folder,
    "cache entry": as_hub_cache,
    "cache snapshot": lambda folder: as_hub_cache(folder) / "snapshots" / ("a" * 40),
    "awkward path": lambda folder: f"{folder.rename(folder.with_name('my модель 模型 [v2]'))}/",
    "home": lambda folder: f"~/{folder.name}",
    "byte-order marks": with_marks,
    "utf-16": lambda folder: with_marks(folder, codecs.BOM_UTF16_LE, "utf-16-le"),
    "litter": with_litter,
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_checkpoint_loads_and_is_not_written_to(kind, sharded, tmp_path, monkeypatch):
    expected = logits(stock_lm(sharded))
    monkeypatch.setenv("HOME", str(tmp_path))
    path = ORDINARY[kind](sharded)
    before = snapshot(tmp_path)
    assert torch.equal(logits(load(path, device="cpu")), expected)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_each_stored_dtype_loads_as_from_pretrained_does(stored, dtype, tmp_path):
    folder = write_lm(tmp_path, dtype=stored)
    assert torch.equal(logits(load(folder, device="cpu", dtype=dtype)), logits(stock_lm(folder, dtype=dtype)))


@pytest.mark.parametrize("shard", ["1GB", "30KB"])
def test_exactly_one_variant_is_read(shard, lm, tmp_path, reads):
    twin = write_lm(tmp_path / "twin", shard=shard, variant="fp16", seed=1)
    for path in twin.glob("model*"):
        shutil.copy(path, lm)
    assert torch.equal(logits(load(lm, device="cpu", variant="fp16")), logits(stock_lm(twin, variant="fp16")))
    assert all("fp16" in tensor.path.name for tensor, _, _ in reads)
    assert torch.equal(logits(load(twin, device="cpu")), logits(stock_lm(twin, variant="fp16")))  # the only set
    with pytest.raises(CheckpointError, match=r"no weights of variant 'bf16'.*fp16"):
        load(lm, variant="bf16")


def test_a_tensor_of_zeros_is_legal(lm):
    edit_tensors(lm / WEIGHTS, lambda tensors: tensors[K_PROJ].zero_())
    assert logits(load(lm, quantization="fp8")).isfinite().all()


def test_each_byte_is_read_once_and_in_large_pieces(tmp_path, reads):
    folder = write_lm(tmp_path, hidden_size=512, intermediate_size=2048, shard="4MB")
    load(folder, quantization="int8", device="cpu")
    for path in shards(folder):
        spans = sorted((start, start + length) for tensor, start, length in reads if tensor.path == path)
        assert [start for start, _ in spans[1:]] == [end for _, end in spans[:-1]]
        assert spans[-1][1] - spans[0][0] == len(split_file(path)[1])
    assert all(length >= min(tensor.nbytes, 1 << 20) for tensor, _, length in reads)


def overwrite(data):
    return lambda folder: shards(folder)[1].write_bytes(data)


def lie(**changes):
    def spoil(folder):
        path = shards(folder)[1]
        edit_header(path, list(split_file(path)[0])[-1], **changes)

    return spoil


def overlap(folder):
    header, body = split_file(path := shards(folder)[1])
    name = max(header.keys() - {"__metadata__"}, key=lambda key: header[key]["data_offsets"])
    header[name]["data_offsets"] = [offset - 2 for offset in header[name]["data_offsets"]]
    join_file(path, header, body)


def add(name, dtype=torch.float32):
    return lambda folder: edit_tensors(shards(folder)[-1], lambda t: t.update({name: torch.zeros(2, dtype=dtype)}))


def point_index_at(name):
    return lambda folder: edit_json(folder / INDEX, weight_map={K_PROJ: name})


def leave_only(name, data):
    def spoil(folder):
        for path in folder.glob("model*"):
            path.unlink()
        (folder / name).write_bytes(data)

    return spoil


def dangle(folder):
    (path := shards(folder)[1]).unlink()
    path.symlink_to("../blobs/gone")


def declare(method):
    return lambda folder: edit_json(folder / "config.json", quantization_config={"quant_method": method})


SHARD = r"model-\d+-of-\d+\.safetensors"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
# what is done to the folder, and a pattern for the file, the cause and the cure
BAD = {
    "LFS pointer": (overwrite(LFS), rf"{SHARD} is a Git LFS pointer.*git lfs pull"),
    "LFS pointer as config": (
        lambda f: (f / "config.json").write_bytes(LFS),
        r"config\.json is a Git LFS.*git lfs pull",
    ),
    "cut off": (
        lambda f: os.truncate(shards(f)[1], shards(f)[1].stat().st_size - 9),
        rf"{SHARD} is cut off.*tensor 'm.*Download",
    ),
    "empty": (overwrite(b""), rf"{SHARD} is cut off.*Download"),
    "missing shard": (lambda folder: shards(folder)[1].unlink(), rf"{SHARD} is missing.*download"),
    "missing shard, no index": (
        lambda f: [p.unlink() for p in (f / INDEX, shards(f)[1])],
        "not one whole set.*Download",
    ),
    "dangling link": (dangle, rf"{SHARD} is a link to \.\./blobs/gone.*Download"),
    "HTML page": (overwrite(b"<!DOCTYPE html><html>401</html>"), rf"{SHARD} is a saved error page.*Download"),
    "JSON error": (overwrite(b'{"error":"Invalid username or password."}'), rf"{SHARD} is a saved error page.*Log in"),
    "index goes up": (point_index_at("../x.safetensors"), r"index\.json points outside its folder.*trust"),
    "index is absolute": (point_index_at("/x.safetensors"), r"index\.json points outside its folder.*trust"),
    "index names a pickle": (point_index_at("x.bin"), r"index\.json names 'x\.bin'.*Download"),
    "index is cut off": (lambda folder: os.truncate(folder / INDEX, 50), r"index\.json is not valid JSON.*download"),
    "overlap": (overlap, rf"{SHARD} is not a valid.*overlaps.*Download"),
    "negative offset": (lie(data_offsets=[-8, 8]), rf"{SHARD} is not a valid.*negative.*Download"),
    "shape against bytes": (lie(shape=[3, 5]), rf"{SHARD} is not a valid.*shape \[3, 5\] needs.*Download"),
    "huge header": (overwrite(struct.pack("<Q", 2**27) + b"{}"), rf"{SHARD} is not a valid.*100 MB.*Download"),
    "pickle only": (
        leave_only("pytorch_model.bin", b"PK\x03\x04"),
        r"pickled weights \(pytorch_model\.bin\).*safetensors",
    ),
    "renamed pickle": (overwrite(pickle.dumps({"a": 1})), rf"{SHARD} is a pickle.*safetensors"),
    "GGUF only": (leave_only("model-Q8_0.gguf", b"GGUF"), r"Q8_0\.gguf is a GGUF.*components option"),
    "renamed GGUF": (overwrite(b"GGUF\x03\x00\x00\x00" + bytes(40)), rf"{SHARD} is a GGUF.*components option"),
    "8-bit tensor": (add("x.weight", torch.int8), rf"{SHARD} is already quantized.*original"),
    "scale key": (add("x.weight_scale"), rf"{SHARD} is already quantized.*weight_scale.*original"),
    "surplus tensor": (
        add("model.layers.9.x"),
        rf"(?s){SHARD}: the model has no place for 'model\.layers\.9\.x'.*unused",
    ),
    "remote code": (
        lambda f: edit_json(f / "config.json", architectures=["Mine"]),
        r"config\.json names the class 'Mine'.*Upgrade",
    ),
}
for method in ("modelopt", "compressed-tensors", "torchao", "bitsandbytes", "sdnq", "svdquant", "quanto"):
    BAD[method] = (declare(method), rf"config\.json has a quantization_config \({method}\).*original")
for key, message in {"x.scale_weight": "already quantized", "x.comfy_quant": "not hold a JSON object"}.items():
    BAD[f"ComfyUI {key}"] = (add(key), rf"{SHARD}.*{message}")


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_checkpoint_is_refused_unread(kind, sharded, reads):
    spoil, message = BAD[kind]
    spoil(sharded)
    with pytest.raises(CheckpointError, match=message) as refusal:
        load(sharded, quantization="int8")
    assert str(sharded) in str(refusal.value)
    assert not reads


def test_a_single_file_is_told_apart(lm):
    with pytest.raises(CheckpointError, match=r"this is a text encoder.*--component text_encoder="):
        load(lm / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"single file\. Give the folder"):
        load(lm / "config.json")


def test_all_missing_and_misshapen_tensors_come_in_one_message(lm, reads):
    def spoil(tensors):
        del tensors[K_PROJ], tensors["model.norm.weight"]
        tensors["lm_head.weight"] = torch.zeros(96, 32)

    edit_tensors(lm / WEIGHTS, spoil)
    with pytest.raises(CheckpointError) as refusal:
        load(lm)
    for part in (K_PROJ, "model.norm.weight", "'lm_head.weight' has shape [96, 32], but the model needs [96, 64]"):
        assert part in str(refusal.value)
    assert not reads


def test_the_unused_option_admits_a_surplus_tensor(lm):
    expected = logits(stock_lm(lm))
    edit_tensors(lm / WEIGHTS, lambda tensors: tensors.update({"model.layers.9.weight": torch.ones(3)}))
    assert torch.equal(logits(load(lm, device="cpu", unused=["*layers.9.*"])), expected)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
@pytest.mark.parametrize("device", ["cpu", "softcard"])
def test_a_non_finite_value_is_named(value, quantization, device, lm):
    edit_tensors(lm / WEIGHTS, lambda tensors: tensors[K_PROJ][-1, 7].fill_(value))
    with pytest.raises(CheckpointError, match=rf"{WEIGHTS}: tensor '{K_PROJ}' holds NaN or infinity"):
        load(lm, quantization=quantization, device=device)


JUNK = [
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    "",
    "F32",
    "../x",
    "a\x00.safetensors",
    "\ud800",
    [],
    [0],
    [-1, 2],
    [2**63, 0],
    {},
]


def mutate(value, rng):
    """Replace one node of a JSON tree."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate(value[key], rng)
        return value
    return rng.choice(JUNK)


def test_a_fuzzed_header_is_refused_or_read_as_safetensors_reads_it(lm):
    rng, path = random.Random(0), lm / WEIGHTS
    original, (header, body), refused = path.read_bytes(), split_file(path), 0
    for round in range(600):
        if round % 2:
            join_file(path, mutate(json.loads(json.dumps(header)), rng), body)
        else:
            data = bytearray(original)
            data[rng.randrange(12 if round % 8 == 0 else len(original) - len(body))] = rng.randrange(256)
            path.write_bytes(data)
        try:
            tensors = open_checkpoint(Location(Repository(lm)))
        except CheckpointError:
            refused += 1
            continue
        now, _ = split_file(path)
        now["__metadata__"] = {}  # the one part that we never look at
        join_file(path, now, body)
        with safe_open(path, "pt") as oracle:
            assert {name: list(t.shape) for name, t in tensors.items()} == {
                name: oracle.get_slice(name).get_shape()
                for name in oracle.keys()  # noqa: SIM118
            }
    assert 300 < refused < 600


def test_a_fuzzed_index_is_refused_or_stays_in_its_folder(sharded):
    rng, original, refused = random.Random(0), (sharded / INDEX).read_bytes(), 0
    for round in range(400):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (sharded / INDEX).write_bytes(data if round % 2 else json.dumps(mutate(json.loads(original), rng)).encode())
        try:
            assert {tensor.path.parent for tensor in open_checkpoint(Location(Repository(sharded))).values()} == {
                sharded
            }
        except CheckpointError:
            refused += 1
    assert 200 < refused < 400
