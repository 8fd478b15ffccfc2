"""What a load asks of the card and the host, as the software card counts it."""

import contextlib
import gc

import pytest
import torch
from engines import paint_pipeline
from models import meta_layer
from safetensors.torch import save_file
from softcard.traffic import counted

from lowvram_init import load_pipeline
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint
from lowvram_init.errors import CheckpointError
from lowvram_init.loading import model_loader, placements
from lowvram_init.loading.chunks import ChunkLoader
from lowvram_init.loading.fill import WeightPlacement, fill
from lowvram_init.loading.jobs import SliceJob
from lowvram_init.model.model import Delta, Weight, WeightSlice
from lowvram_init.offload.segments import PinnedTensor, pinned_segments
from lowvram_init.planning.plan import Place
from lowvram_init.quant.formats import FORMATS, INT8
from lowvram_init.system import phases
from lowvram_init.system.device import CPU
from lowvram_init.system.sizes import MIB

VALUES = torch.randn(40, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
SCRATCH = 64 << 10  # several chunks for each tensor


def stored(folder, **tensors):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return open_checkpoint(Location(Repository(folder)))


def weight_of(source, format=None, deltas=()):
    layer = meta_layer(*source.shape, source.dtype)
    return Weight(source.name, layer.weight, {"": layer}, [WeightSlice.whole(source)], format, deltas)


def tight(deep, quantization="int8"):
    return load_pipeline(deep, quantization=quantization, vram=64 * MIB, size="64x64")


def host_bytes(pipeline):
    groups = [group for group in pipeline._lowvram.requests.residency.groups if group.offloaded]
    return {(group.name, i): group.host_tensor(i) for group in groups for i in range(len(group.tensors))}


def test_the_card_counts_each_way_to_wait_and_to_copy(card):
    pinned, pageable, side = torch.ones(8, pin_memory=True), torch.ones(8), torch.Stream(card)
    with counted() as traffic:
        on_card = pinned.to(card, non_blocking=True) * 2
        with side:
            pinned.copy_(on_card, non_blocking=True)
            pageable.copy_(on_card, non_blocking=True)
        side.record_event().synchronize()
        pageable.clone()
        on_card.sum().item(), on_card.tolist(), torch.accelerator.synchronize()
        torch.accelerator.current_stream().record_event().synchronize()
    assert (traffic.card_waits, traffic.copy_waits, traffic.pageable_copies) == (4, 1, 1)
    assert (traffic.bytes_up, traffic.bytes_down, traffic.bytes_within_host) == (32, 96, 32)


@pytest.mark.parametrize("name", ["int8", "fp8", "int8-convrot", "int4", None])
def test_a_component_waits_for_the_card_once(name, card, tmp_path):
    sources = stored(tmp_path, a=VALUES, b=VALUES, c=VALUES, d=VALUES).values()
    changes = [(), (), *[(Delta(lambda: torch.ones(VALUES.shape), None),)] * 2]
    weights = [weight_of(source, FORMATS.get(name), own) for source, own in zip(sources, changes, strict=True)]
    with counted() as traffic:
        fill(list(map(WeightPlacement, weights, 2 * [card, CPU])), ChunkLoader(card, SCRATCH), card)
    assert traffic.card_waits == 1


@pytest.mark.parametrize("name", ["int8", "fp8", "int8-convrot", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_in_any_chunk_names_its_tensor_and_file(name, value, card, tmp_path):
    spoiled = VALUES.clone()
    spoiled[17, 3] = value
    weights = [weight_of(source, FORMATS[name]) for source in stored(tmp_path, a=VALUES, b=spoiled, c=VALUES).values()]
    with pytest.raises(CheckpointError, match=r"model.safetensors: tensor 'b' holds NaN or infinity"):
        fill([WeightPlacement(weight, card) for weight in weights], ChunkLoader(card, SCRATCH), card)


def test_the_error_that_is_read_at_the_end_is_each_weights_own(card, tmp_path):
    peaked = VALUES.clone()
    peaked[:, 0] = 100
    errors = {}
    for device in (CPU, card):
        weights = [weight_of(source, INT8) for source in stored(tmp_path, a=VALUES, b=peaked).values()]
        found = fill([WeightPlacement(weight, device) for weight in weights], ChunkLoader(device), device)
        errors[device] = [found[weight] for weight in weights]
    assert errors[card] == pytest.approx(errors[CPU])
    assert errors[card][1] > 2 * errors[card][0] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rows_that_a_segments_border_cuts_land_whole(dtype, card, tmp_path):
    values = VALUES[:, :77]
    segments = pinned_segments(256 + values.numel() * dtype.itemsize)
    target = PinnedTensor(segments, 256, values.shape, dtype)
    ChunkLoader(card, SCRATCH).run([SliceJob(WeightSlice.whole(stored(tmp_path, a=values)["a"]), [target])])
    assert len(segments) > 2
    assert torch.equal(torch.cat([data for _, data, _ in segments])[256:].view(dtype), values.to(dtype).flatten())


@pytest.mark.parametrize("quantization", ["int8", None])
def test_host_bound_bytes_are_written_once_and_equal_those_of_repacking(quantization, deep, monkeypatch):
    found = {}

    @contextlib.contextmanager
    def listen(name):
        with counted() as found[name]:
            yield

    token = phases.listener.set(listen)
    try:
        pipeline = tight(deep, quantization)
    finally:
        phases.listener.reset(token)
    loading = [traffic for name, traffic in found.items() if name.startswith("load.") or name in ("pin", "place")]
    on_host = pipeline._lowvram.plan.bytes_in(Place.HOST)
    assert on_host > 32 * MIB
    assert max(traffic.card_waits for traffic in loading) == 1
    assert sum(traffic.bytes_within_host for traffic in loading) < on_host / 100
    assert sum(traffic.bytes_down for traffic in loading) <= on_host
    ours, image = host_bytes(pipeline), paint_pipeline(pipeline)
    del pipeline
    gc.collect()
    monkeypatch.setattr(placements, "_is_written_by_rows", lambda weight: False)
    repacked = tight(deep, quantization)
    assert any(group.pinned for group in repacked._lowvram.requests.residency.groups)
    torch.testing.assert_close(host_bytes(repacked), ours, rtol=0, atol=0)
    assert paint_pipeline(repacked) == image


def test_a_failed_load_unlocks_its_pinned_memory(deep, monkeypatch):
    def fail(*arguments):
        raise CheckpointError("Damaged.")

    torch.accelerator.empty_host_cache()
    before = torch.ops.softcard.locked_bytes()
    monkeypatch.setattr(model_loader, "install_heads", fail)
    with pytest.raises(CheckpointError) as caught:
        tight(deep)
    assert caught.traceback
    assert torch.ops.softcard.locked_bytes() <= before
