"""A format, a source, a saver and a family that exist only in this file."""

import contextlib
import dataclasses
import json
import shutil
import sys
from dataclasses import dataclass

import diffusers
import pytest
import torch
from checkpoints import K_PROJ, logits, relative_error, stock_lm
from engines import paint_pipeline, stream_everything
from models import fill_layer, meta_layer
from safetensors.torch import load_file, save_file

from lowvram_init import CheckpointError, load, load_pipeline
from lowvram_init.checkpoint import sources
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.integrations import families
from lowvram_init.model.model import Box, WeightSlice
from lowvram_init.offload.savers import memory_saver as savers
from lowvram_init.offload.savers.memory_saver import MemorySaver
from lowvram_init.planning.request import Phase
from lowvram_init.planning.savers import Effect
from lowvram_init.quant.formats import FORMATS, Format, TensorSpec
from lowvram_init.system.registry import import_members
from lowvram_init.system.sizes import MIB


@dataclass(frozen=True)
class Toy(Format):
    """A byte for each weight, with a float16 step and a float32 floor for each group of 16."""

    kind = "toy"
    name = "toy"
    column_multiple = 16

    def tensors(self, rows, columns):
        return (
            TensorSpec("weight", (rows, columns), torch.int8),
            TensorSpec("weight_step", (rows, columns // 16), torch.float16),
            TensorSpec("weight_floor", (rows, columns // 16), torch.float32),
        )

    def encode(self, rows):
        groups = rows.view(len(rows), -1, 16)
        floor = groups.amin(-1, keepdim=True)
        step = ((groups.amax(-1, keepdim=True) - floor) / 126).clamp_min(1e-6).half()
        return ((groups - floor) / step).round().to(torch.int8).flatten(1), step.flatten(1), floor.flatten(1)

    def decode(self, tensors, dtype):
        codes, step, floor = tensors
        return (codes.view(len(codes), -1, 16) * step.float()[..., None] + floor[..., None]).flatten(1).to(dtype)


@pytest.fixture
def toy_format(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", Toy())


def test_a_format_loads_is_planned_to_the_byte_and_is_exported(toy_format, lm, tmp_path, cli):
    model = load(lm, quantization="toy")
    assert 0 < relative_error(logits(model), logits(stock_lm(lm))) < 0.03
    planned = json.loads(cli("plan", lm, "-q", "toy", "--json")[1])["device_bytes"]
    assert planned == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert cli("export", lm, tmp_path / "out", "-q", "toy")[0] == 0
    assert f"{K_PROJ}_floor" in load_file(tmp_path / "out/lowvram.safetensors")
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))


def test_a_format_streams_from_the_host_and_from_its_export(toy_format, flux, tmp_path, cli):
    expected = paint_pipeline(load_pipeline(flux, quantization="toy"))
    assert expected != paint_pipeline(load_pipeline(flux))
    assert cli("export", flux, tmp_path / "out", "-q", "toy", "--backend", "diffusers")[0] == 0
    for pipeline in (load_pipeline(flux, quantization="toy"), load_pipeline(tmp_path / "out")):
        stream_everything(pipeline._lowvram.requests.residency)
        assert paint_pipeline(pipeline) == expected
        assert pipeline._lowvram.requests.residency.prefetcher.moved


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_format_is_sliced_for_two_ranks(dim, exported, toy_format, lm, tmp_path, cli):
    assert cli("export", lm, tmp_path / "out", "-q", "toy")[0] == 0
    stored = sources.open_checkpoint(sources.Location(Repository(tmp_path / "out" if exported else lm)))[K_PROJ]
    rows, columns = (size // 2 if axis == dim else size for axis, size in enumerate(stored.shape))
    ranks = []
    for rank in range(2):
        corner = (rank * rows, 0) if dim == 0 else (0, rank * columns)
        state = fill_layer(meta_layer(rows, columns), [WeightSlice(stored, Box(0, 0, rows, columns), *corner)], Toy())
        ranks.append(Toy().decode(list(state.values()), torch.float32))
    whole = Toy().quantize(load_file(lm / "model.safetensors")[K_PROJ])
    assert torch.equal(torch.cat(ranks, dim), Toy().decode(whole, torch.float32))


class Raw(sources.Source):
    """Bare bfloat16 bytes, beside a list of names and shapes."""

    def recognises(self, location):
        return "weights.raw" in location.names

    def open(self, location):
        file, tensors, offset = location.repository.open_file(location.folder / "weights.raw"), {}, 0
        for name, shape in location.repository.read_json(location.folder / "shapes.json").items():
            tensors[name] = StoredTensor(name, file, offset, tuple(shape), torch.bfloat16)
            offset += tensors[name].nbytes
        return tensors


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_source_feeds_a_load(quantization, lm, tmp_path, monkeypatch):
    monkeypatch.setattr(sources.base, "SOURCES", list(sources.base.SOURCES))
    sources.register(Raw)
    folder = shutil.copytree(lm, tmp_path / "raw", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(lm / "model.safetensors")
    (folder / "shapes.json").write_text(json.dumps({name: tensor.shape for name, tensor in tensors.items()}))
    (folder / "weights.raw").write_bytes(b"".join(t.view(torch.uint8).numpy().tobytes() for t in tensors.values()))
    assert torch.equal(logits(load(folder, quantization=quantization)), logits(load(lm, quantization=quantization)))


class Frugal(MemorySaver):
    """Claims to make the decode free, for a MiB of the host."""

    name = "frugal"
    effect = Effect.NONE
    phase = Phase.DECODE
    is_on = False

    @classmethod
    def for_model(cls, model):
        return [cls()]

    def reduced(self, activations, request):
        return dataclasses.replace(activations, decoder=0, pictures=0)

    def host_bytes(self, activations):
        return MIB

    def describe(self, request):
        return f"{request} is decoded frugally"

    @contextlib.contextmanager
    def applied(self, workspace):
        Frugal.is_on = True
        try:
            yield
        finally:
            Frugal.is_on = False


@pytest.fixture
def toy_saver(monkeypatch):
    monkeypatch.setattr(savers, "SAVERS", list(savers.SAVERS))
    savers.register(Frugal)


def test_an_exact_saver_joins_the_plan_before_one_that_changes_pixels(toy_saver, flux, cli):
    def plan(vram):
        return json.loads(cli("plan", flux, "--vram", vram, "--backend", "diffusers", "--json")[1])

    roomy, tight = plan("1GiB"), plan("100MiB")
    assert (roomy["savers"], tight["savers"], tight["vae_tiling"]) == ([], ["frugal"], False)
    assert tight["host_bytes"] == sum(part["host_bytes"] for part in tight["components"].values()) + MIB


def test_a_saver_joins_the_retry(toy_saver, flux, caplog):
    def needs_the_saver(*args):
        if not Frugal.is_on:
            raise torch.OutOfMemoryError

    pipeline = load_pipeline(flux)
    expected = paint_pipeline(pipeline)
    pipeline.vae.decoder.register_forward_pre_hook(needs_the_saver)
    assert paint_pipeline(pipeline) == expected
    assert "64x64 is decoded frugally." in caplog.text
    assert "in tiles" not in caplog.text
    assert not Frugal.is_on


RECORD = """
from lowvram_init.integrations.families.family import Base, Family, register


def rename(checkpoint, **ignored):
    return {{name.replace("storeys.", "transformer_blocks."): tensor for name, tensor in checkpoint.items()}}


register(
    Family(
        name="Tower",
        pipelines="DiTPipeline",
        denoisers=("DiTTransformer2DModel",),
        signs=(r"^storeys\\.0\\.",),
        bases=(Base({base!r}, steps=3, guidance=2),),
        file_names={{"vae": ("towervae",)}},
        converters={{"DiTTransformer2DModel": rename}},
    )
)
"""


def test_a_family_is_one_file_by_which_its_models_base_and_vae_are_found(tmp_path, monkeypatch):
    dit = diffusers.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=16, num_layers=2, sample_size=4)
    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
    diffusers.DiTPipeline(dit, vae, diffusers.DDIMScheduler()).save_pretrained(tmp_path / "base")
    for path in tmp_path.glob("base/*/*.safetensors"):
        path.unlink()
    file = tmp_path / "mine.safetensors"
    save_file({name.replace("transformer_blocks.", "storeys."): t for name, t in dit.state_dict().items()}, file)
    save_file(vae.state_dict(), tmp_path / "tower_vae.safetensors")
    with pytest.raises(CheckpointError, match=r"mine\.safetensors"):
        load_pipeline(file)

    (tmp_path / "tower.py").write_text(RECORD.format(base=str(tmp_path / "base")))
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    import_members(families.__name__)
    try:
        pipeline = load_pipeline(file, device="cpu", dtype=torch.float32)
    finally:
        families.FAMILIES.pop()
        del sys.modules[f"{families.__name__}.tower"]
    for ours, theirs in ((pipeline.transformer, dit), (pipeline.vae, vae)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
