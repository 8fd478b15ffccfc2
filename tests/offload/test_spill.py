"""Tensors that wait off the card."""

import errno
import os

import pytest
import torch

from lowvram_init import BudgetError, load_pipeline
from lowvram_init.offload import staging
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.spill import Bundle, SpillStore
from lowvram_init.system import allocator, host_memory
from lowvram_init.system.sizes import GIB

ROOMS = {"pinned": (GIB, GIB), "ordinary": (GIB, 0), "file": (0, 0)}


@pytest.fixture(autouse=True)
def roomy_host(monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 64 * GIB)


@pytest.fixture
def store_with(card, tmp_path):
    return lambda room, folder=tmp_path / "spill": SpillStore(Prefetcher(card), lambda: room, folder)


def home_of(spilled):
    segment = spilled.rows[0].segments[0]
    return "pinned" if segment.pinned else "ordinary" if isinstance(segment.data, torch.Tensor) else "file"


def fetched(spilled):
    bundle = Bundle("cache", {"key": spilled})
    return bundle.views(spilled.store.prefetcher.onload(bundle))["key"][1].cpu()


@pytest.mark.parametrize("home", ROOMS)
@pytest.mark.parametrize("shape", [(3, 37, 2, 5), (3, 37, 2, 1)])
def test_rows_come_back_as_they_were_split_and_joined(home, shape, store_with, card, monkeypatch):
    monkeypatch.setattr(staging, "STAGE_BYTES", 100)
    values = torch.randn(shape).bfloat16().transpose(1, 3).contiguous().transpose(1, 3)
    spilled = store_with(ROOMS[home]).spill(values.to(card))
    assert home_of(spilled) == home
    assert torch.equal(fetched(spilled), values)
    joined = torch.cat([spilled[2:].clone(), -values[1:2].to(card), spilled[:1]], dim=0)
    assert torch.equal(fetched(joined), torch.cat([values[2:], -values[1:2], values[:1]]))


def test_any_other_use_raises(store_with, card):
    tensor, store = torch.ones(2, 4, device=card), store_with(ROOMS["pinned"])
    spilled = store.spill(tensor)
    for use in (lambda: torch.cat([spilled, tensor], dim=1), lambda: tensor * spilled, lambda: spilled[:, :2]):
        with pytest.raises(TypeError):
            use()
    with pytest.raises(RuntimeError, match="one shape and dtype"):
        torch.cat([spilled, store.spill(tensor.int())])


def test_each_home_fills_up_before_the_next_and_freed_rows_give_their_room_back(store_with, card, tmp_path):
    store, tensor = store_with((2000, 1000)), torch.ones(1, 250, device=card)
    spilled = [store.spill(tensor) for _ in range(3)]
    assert list(map(home_of, spilled)) == ["pinned", "ordinary", "file"]
    assert not list((tmp_path / "spill").iterdir()), "a killed process must leave no file"
    del spilled
    assert home_of(store.spill(tensor)) == "pinned"


def test_a_host_that_has_filled_up_since_the_load_sends_it_to_a_file(store_with, card, monkeypatch):
    store, tensor = store_with(ROOMS["pinned"]), torch.ones(1, 250, device=card)
    monkeypatch.setattr(host_memory, "available", lambda: 2 * GIB + 1000)
    assert home_of(store.spill(tensor)) == "pinned"
    monkeypatch.setattr(host_memory, "available", lambda: 2 * GIB + 999)
    assert home_of(store.spill(tensor)) == "file"


def test_a_system_that_pins_nothing_gets_ordinary_memory(store_with, card, monkeypatch):
    monkeypatch.setattr(allocator, "pinned_bytes", lambda size: None)
    spilled = store_with(ROOMS["pinned"]).spill(torch.ones(1, 250, device=card))
    assert (home_of(spilled), fetched(spilled).sum()) == ("ordinary", 250)


def test_a_folder_that_cannot_be_made_is_named(store_with, card, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BudgetError, match=r"file/cache cannot take it \(Not a directory\).*cache_dir"):
        store_with(ROOMS["file"], tmp_path / "file/cache").spill(torch.ones(1, 8, device=card))


def test_a_disk_that_fills_in_mid_write_is_named(store_with, card, monkeypatch):
    stock, room = os.write, [600]

    def write(descriptor, data):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return stock(descriptor, data[: room.pop()])

    with monkeypatch.context() as patches, pytest.raises(BudgetError, match=r"No space left.*Free some disk"):
        patches.setattr(os, "write", write)
        store_with(ROOMS["file"]).spill(torch.ones(1, 250, device=card))


def test_the_spill_and_evicted_weights_share_the_hosts_budget(flux, card):
    requests = load_pipeline(flux, ram="4MiB")._lowvram.requests
    residency, store = requests.residency, requests._workspace.spill
    spilled = store.spill(torch.ones(1, 3 << 20, dtype=torch.uint8, device=card))
    residency.offload(GIB)
    assert home_of(spilled) != "file"
    assert 0 < residency.displaced_bytes <= 1 << 20
    del spilled
    residency.offload(GIB)
    assert residency.displaced_bytes > 1 << 20
    assert home_of(store.spill(torch.ones(1, 3 << 20, dtype=torch.uint8, device=card))) == "file"
