"""`lowvram export`, and loading what it wrote."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import server
import torch
from checkpoints import K_PROJ, edit_json, edit_tensors, logits, snapshot, split_file, stock_lm
from engines import paint_pipeline, stream_everything
from filelock import FileLock
from safetensors.torch import load_file

from lowvram_init import BudgetError, CheckpointError, OptionError, load, load_pipeline

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def exported(lm, tmp_path, cli):
    assert cli("export", lm, tmp_path / "out", "-q", "int8")[0] == 0
    return tmp_path / "out"


def mapped_ranges(path):
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    return [range(*(int(address, 16) for address in line[0].split("-"))) for line in lines]


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_an_export_holds_what_quantizing_on_load_makes(quantization, lm, tmp_path, cli, reads):
    assert cli("export", lm, tmp_path / "out", "-q", quantization, "--ignore", "*layers.0.mlp*")[0] == 0
    expected = load(lm, quantization=quantization, ignore=["*layers.0.mlp*"], device="cpu").state_dict()
    shutil.rmtree(lm)
    reads.clear()
    on_host = load(tmp_path / "out", device="cpu")
    assert not reads
    ranges = mapped_ranges(tmp_path / "out/lowvram.safetensors")
    assert all(any(parameter.data_ptr() in span for span in ranges) for parameter in on_host.parameters())
    for model in (on_host, load(tmp_path / "out", quantization=quantization)):
        state = model.state_dict()
        assert state.keys() == expected.keys()
        assert all(torch.equal(state[name].cpu(), expected[name]) for name in expected)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_still_opens(version):
    """These files were written once and are never written again."""
    folder = DATA / f"export-v{version}"
    model = load(folder, device="cpu")
    stored, state = load_file(folder / "lowvram.safetensors"), model.state_dict()
    assert json.loads((folder / "lowvram.json").read_text())["format_version"] == version
    assert {name.removesuffix("_int8_codes") for name in stored} == set(state)
    assert all(torch.equal(state[name.removesuffix("_int8_codes")], tensor) for name, tensor in stored.items())
    expected = torch.tensor(json.loads(folder.with_suffix(".logits.json").read_text()))
    torch.testing.assert_close(logits(model)[0, -1], expected, rtol=1e-4, atol=1e-5)


def test_writing_to_a_mapped_weight_leaves_the_file_alone(exported):
    before = (exported / "lowvram.safetensors").read_bytes()
    load(exported, device="cpu").state_dict()[K_PROJ].zero_()
    assert (exported / "lowvram.safetensors").read_bytes() == before


def test_a_pipeline_streams_from_its_export_with_no_host_copy(flux, tmp_path, cli):
    assert cli("export", flux, tmp_path / "out", "-q", "int8", "--backend", "diffusers")[0] == 0
    header, _ = split_file(tmp_path / "out/transformer/lowvram.safetensors")
    spans = [header[f"single_transformer_blocks.1.attn.to_{part}.weight_int8_codes"]["data_offsets"] for part in "qkv"]
    assert all(one[1] == other[0] for one, other in itertools.pairwise(spans))
    pipeline = load_pipeline(tmp_path / "out", ram="1MB")
    residency = pipeline._lowvram.requests.residency
    stream_everything(residency)
    assert sum(group.host_cost for group in residency.groups) == 0
    assert paint_pipeline(pipeline) == paint_pipeline(load_pipeline(flux, quantization="int8"))


def test_another_loader_fails_on_an_export(exported):
    with pytest.raises(OSError, match="no file named"):
        stock_lm(exported)


def test_options_that_contradict_an_export_are_refused(exported, tmp_path, cli):
    with pytest.raises(OptionError, match="holds model as int8, but the quantization asks for fp8"):
        load(exported, quantization="fp8")
    assert "an export already" in cli("export", exported, tmp_path / "again", "-q", "int8")[2]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: edit_json(out / "lowvram.json", format_version=3), "format version 3. Upgrade"),
        (lambda out: (out / "lowvram.json").unlink(), "unfinished export"),
        (lambda out: os.truncate(out / "lowvram.safetensors", 20000), "cut off"),
        (
            lambda out: edit_tensors(out / "lowvram.safetensors", lambda t: t.pop(K_PROJ + "_scale")),
            "no matching scales",
        ),
    ],
)
def test_a_damaged_export_is_refused(spoil, message, exported):
    spoil(exported)
    with pytest.raises(CheckpointError, match=message):
        load(exported)


def test_only_an_untouched_export_is_replaced(lm, exported, tmp_path, cli):
    assert cli("export", lm, exported, "-q", "fp8")[0] == 0
    assert json.loads((exported / "lowvram.json").read_text())["quantization"] == {".": "fp8"}
    (exported / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for out, message in (
        (exported, "'notes.txt'"),
        (exported / "notes.txt", "no export wrote"),
        (lm / "sub", "own folder"),
    ):
        status, _, error = cli("export", lm, out, "-q", "int8")
        assert (status, message in error) == (2, True)
    assert snapshot(tmp_path) == before


def test_disk_space_is_checked_first(lm, tmp_path, cli, monkeypatch, reads):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=50_000))
    status, _, error = cli("export", lm, tmp_path / "out", "-q", "int8")
    assert (status, "and its disk has" in error, reads) == (2, True, [])


@pytest.mark.parametrize("limit", [100, 5_000, 40_000, 140_000])
def test_a_disk_that_fills_up_leaves_nothing(limit, lm, tmp_path, cli):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))  # the kernel then refuses the writes
    try:
        status, _, error = cli("export", lm, tmp_path / "exports/out", "-q", "int8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (status, "disk filled up" in error) == (2, True)
    assert not [path for path in (tmp_path / "exports").iterdir() if path.is_dir()]
    assert cli("export", lm, tmp_path / "exports/out", "-q", "int8")[0] == 0


KILLED_EXPORTS = """
import os, shutil, signal, sys
import transformers
from lowvram_init.loading import chunks
from lowvram_init.cli.main import main

transformers.Qwen2ForCausalLM
points = [(shutil, "copyfile", 1), (chunks.ChunkLoader, "run", 0), (chunks.ChunkLoader, "run", 20)]
points += [(os, "fsync", 0), (os, "rename", 0)]
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
for number, (owner, name, calls) in enumerate(points):
    if os.fork() == 0:
        stock, left = getattr(owner, name), iter(range(calls))
        setattr(owner, name, lambda *a, **k: die() if next(left, None) is None else stock(*a, **k))
        main(["export", sys.argv[1], f"{sys.argv[2]}/{number}/out", "-q", "int8"])
        os._exit(0)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
"""


@pytest.mark.slow
def test_a_killed_export_leaves_nothing_that_loads(lm, tmp_path, cli):
    subprocess.run([sys.executable, "-c", KILLED_EXPORTS, lm, tmp_path], env=server.environment(), check=True)
    expected = logits(load(lm, quantization="int8"))
    for parent in (tmp_path / str(number) for number in range(5)):
        (left,) = [path for path in parent.iterdir() if path.is_dir()]
        for folder in (left, parent / "out"):
            with pytest.raises(CheckpointError):
                load(folder)
        assert cli("export", lm, parent / "out", "-q", "int8")[0] == 0
        assert torch.equal(logits(load(parent / "out")), expected)
        assert not left.exists()


def entries(cache):
    return sorted(path for path in cache.iterdir() if path.is_dir())


def test_the_cache_is_written_once_for_each_set_of_bytes(lm, tmp_path, reads):
    cache, expected = tmp_path / "cache", logits(load(lm, quantization="int8"))
    assert torch.equal(logits(load(lm, quantization="int8", cache_dir=cache)), expected)
    reads.clear()
    assert torch.equal(logits(load(lm, quantization="int8", cache_dir=cache)), expected)
    assert {tensor.path.parent for tensor, _, _ in reads} == set(entries(cache))
    load(lm, quantization="fp8", cache_dir=cache)
    load(lm, quantization="int8", ignore=["*mlp*"], cache_dir=cache)
    assert len(entries(cache)) == 3


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lm, entry: edit_tensors(lm / "model.safetensors", lambda tensors: tensors[K_PROJ].neg_()),
        lambda lm, entry: flip_a_byte(entry / "lowvram.safetensors"),
        lambda lm, entry: (entry / "lowvram.safetensors").unlink(),
        lambda lm, entry: (entry / "lowvram.json").write_text("{"),
    ],
    ids=["stale", "flipped", "deleted", "manifest"],
)
def test_a_stale_or_damaged_entry_is_rebuilt(spoil, lm, tmp_path, caplog):
    load(lm, quantization="int8", cache_dir=tmp_path / "cache")
    (entry,) = entries(tmp_path / "cache")
    spoil(lm, entry)
    cached = load(lm, quantization="int8", cache_dir=tmp_path / "cache")
    assert torch.equal(logits(cached), logits(load(lm, quantization="int8")))
    assert "Rebuilding" in caplog.text
    assert entries(tmp_path / "cache") == [entry]


def test_the_cache_lets_a_small_host_load_what_it_refused(flux, tmp_path):
    options = {"quantization": "int8", "device": "cpu", "ram": "1MB"}
    with pytest.raises(BudgetError, match="cache_dir"):
        load_pipeline(flux, **options)
    pipeline = load_pipeline(flux, cache_dir=tmp_path, **options)
    assert paint_pipeline(pipeline) == paint_pipeline(load_pipeline(flux, quantization="int8", device="cpu"))


TWO_AT_ONCE = """
import os, sys, time
import transformers
import lowvram_init.api
from lowvram_init.loading import export
from lowvram_init import load

transformers.Qwen2ForCausalLM
stock = export._write_manifest
export._write_manifest = lambda *args: time.sleep(1) or stock(*args)  # so that the other arrives in mid-write
child = os.fork()
load(sys.argv[1], quantization="int8", cache_dir=sys.argv[2])
sys.exit(child and os.wait()[1])
"""


@pytest.mark.slow
def test_two_starts_at_once_write_one_entry(lm, tmp_path):
    command = [sys.executable, "-c", TWO_AT_ONCE, lm, tmp_path / "cache"]
    log = subprocess.run(command, env=server.environment(), check=True, capture_output=True, text=True).stderr
    assert (log.count("Writing the cache entry"), log.count("Read from the cache entry")) == (1, 2)


@pytest.mark.parametrize("kind", ["current folder", "mount point", "bind mount"])
def test_a_folder_that_cannot_be_replaced_takes_the_export(kind, lm, tmp_path, cli, monkeypatch):
    (out := tmp_path / "out").mkdir()
    inode, rename = out.stat().st_ino, os.rename

    def refuse_mounts(source, target):
        if source == out:
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(source, target)

    if kind == "current folder":
        monkeypatch.chdir(out)
    else:
        monkeypatch.setattr(os, "rename", refuse_mounts)
        monkeypatch.setattr(os.path, "ismount", lambda path: path == out and kind == "mount point")
    for format in ("fp8", "int8"):
        assert cli("export", lm, "." if kind == "current folder" else out, "-q", format)[0] == 0
    assert out.stat().st_ino == inode
    assert torch.equal(logits(load(out)), logits(load(lm, quantization="int8")))
    assert not list(tmp_path.rglob("*.lowvram-partial"))


def test_a_write_clears_what_killed_starts_left_and_spares_a_running_one(lm, tmp_path):
    dead, running = (tmp_path / f"cache/.{name}-0123.lowvram-partial" for name in ("dead.1", "running"))
    for folder in (dead, running):
        folder.mkdir(parents=True)
    with FileLock(running.with_suffix(".lowvram-lock")):
        load(lm, quantization="int8", cache_dir=tmp_path / "cache")
    assert (dead.exists(), running.exists()) == (False, True)
