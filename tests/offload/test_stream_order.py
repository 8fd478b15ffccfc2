"""The order of copies and kernels, which the software card hides by running everything at once.

A recording stand-in gives the host and each stream a vector clock. Two accesses to the same memory, one of them a
write, must be ordered by waits: whatever is not, a real GPU may run at the same time. The reader threads share
the host's clock, since what one of them has waited for is over for all.
"""

import inspect
import random
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lowvram_init.model.model import Traits
from lowvram_init.offload import readers, staging
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.savers.cache_spill import CacheSpill
from lowvram_init.offload.savers.memory_saver import Workspace
from lowvram_init.offload.spill import SpillStore
from lowvram_init.offload.state import HeldTensor, OffloadGroup
from lowvram_init.system import allocator, host_memory
from lowvram_init.system.streams import Streams


class Recording(Streams):
    def __init__(self):
        self.clocks = {name: {"host": 0, "copies": 0, "compute": 0} for name in ("host", "copies", "compute")}
        self.accesses, self.races, self.overlaps = [], [], 0
        self.lock = threading.RLock()
        Recording.latest = self

    def join(self, queue, mark):
        with self.lock:
            self.clocks[queue] = {name: max(time, mark[name]) for name, time in self.clocks[queue].items()}

    def touch(self, queue, tensor, writes):
        with self.lock:
            self.note(queue, tensor, writes)

    def note(self, queue, tensor, writes):
        self.join(queue, self.clocks["host"])  # the host has queued it
        self.clocks[queue][queue] += 1
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        for other, time, first, last, wrote, _ in self.accesses:
            if time > self.clocks[queue][other]:
                self.overlaps += {queue, other} == {"copies", "compute"}
                if first < end and start < last and (writes or wrote):
                    self.races.append((other, queue))
        # Holding the storage keeps its address from being reused.
        self.accesses.append((queue, self.clocks[queue][queue], start, end, writes, tensor.untyped_storage()))

    def copy(self, target, source):
        self.touch("copies", source, False)
        self.touch("copies", target, True)
        target.copy_(source)

    def mark_copies(self):
        return dict(self.clocks["copies"])

    def mark_compute(self):
        return dict(self.clocks["compute"])

    def copies_wait(self, mark):
        self.join("copies", mark)

    def compute_waits(self, mark):
        self.join("compute", mark)

    def host_waits(self, mark):
        self.join("host", mark)


@pytest.fixture(autouse=True)
def recorded_stages(monkeypatch):
    """What the host writes into a stage and reads out of one. The ring is short, so that its stages are reused."""
    read_piece, staged_down = staging.read_piece, Prefetcher.staged_down

    def write(piece, stage):
        Recording.latest.touch("host", stage[piece.window], True)
        return read_piece(piece, stage)

    def read(prefetcher, data):
        for start, part in staged_down(prefetcher, data):
            prefetcher.streams.touch("host", part, False)
            yield start, part

    monkeypatch.setattr(staging, "read_piece", write)
    monkeypatch.setattr(Prefetcher, "staged_down", read)
    monkeypatch.setattr(readers, "STAGES", 5)


class Block(torch.nn.Linear):
    def forward(self, x):
        for parameter in self.parameters():
            self.streams.touch("compute", parameter, False)
        if x.isnan().any():
            raise torch.OutOfMemoryError
        return super().forward(x)


def run(streams, card, pinned, monkeypatch):
    """Blocks in order, then skipped and repeated as a cache would, with failures and evictions in between."""
    monkeypatch.setattr(staging, "STAGE_BYTES", 512)
    blocks = [Block(16, 16 + 8 * (i % 2), device=card).requires_grad_(False) for i in range(6)]
    for block in blocks:
        block.streams = streams
    x, rng = torch.randn(2, 16).to(card), random.Random(0)
    expected = [block(x) for block in blocks]
    groups = [
        OffloadGroup(str(i), [block], [*map(HeldTensor, block.parameters())], card) for i, block in enumerate(blocks)
    ]
    for group in groups[:4]:
        group.offload()
        assert not pinned or group.pin()
    residency = Residency([groups], groups, Prefetcher(card, streams), host_spare=1 << 20, looping=[True])
    for step, index in enumerate([*range(6)] * 2 + rng.choices(range(6), k=40)):
        if step > 12 and step % 7 == 0:
            with pytest.raises(torch.OutOfMemoryError):
                blocks[rng.randrange(6)](x * float("nan"))
            residency.offload(1 << 20) or residency.onload()
        assert torch.equal(blocks[index](x), expected[index])
    residency.end_phase()
    return streams


@pytest.mark.parametrize("memory", ["pinned", "staged", "no pinning at all"])
def test_no_block_is_read_early_and_no_buffer_is_reused_early(memory, card, monkeypatch):
    if memory == "no pinning at all":
        monkeypatch.setattr(allocator, "pinned_bytes", lambda size: None)
    streams = run(Recording(), card, memory == "pinned", monkeypatch)
    assert streams.races == []
    assert streams.overlaps > 0, "the copies must run beside the kernels, not between them"


@pytest.mark.parametrize(
    ("dropped", "race"),
    [
        ("compute_waits", ("copies", "compute")),
        ("copies_wait", ("compute", "copies")),
        ("host_waits", ("copies", "host")),
    ],
)
def test_the_stand_in_notices_each_missing_wait(dropped, race, card, monkeypatch):
    monkeypatch.setattr(Recording, dropped, lambda self, mark: None)
    assert race in run(Recording(), card, False, monkeypatch).races


def test_the_stand_in_notices_kernels_that_wait_for_only_the_first_copies(card, monkeypatch):
    """The mark that the caller makes comes before the copies that the readers queue."""
    start = readers.Readers.start

    def start_and_keep_the_mark(self, transfer, targets):
        mark = Recording.latest.mark_copies()
        upload = start(self, transfer, targets)
        upload.done.wait()
        upload.ready = mark
        return upload

    monkeypatch.setattr(readers.Readers, "start", start_and_keep_the_mark)
    assert ("copies", "compute") in run(Recording(), card, False, monkeypatch).races


class CachingDit(torch.nn.Module):
    """The first pass writes each block's cache, and later ones read it."""

    def __init__(self, streams):
        super().__init__()
        self.blocks = torch.nn.ModuleList(CachingBlock(streams) for _ in range(4))

    def forward(self, x, kv_cache):
        return [block(x + index, entry) for index, (block, entry) in enumerate(zip(self.blocks, kv_cache, strict=True))]


class CachingBlock(torch.nn.Module):
    def __init__(self, streams):
        super().__init__()
        self.streams, self.layer = streams, torch.nn.Linear(1, 1)

    def forward(self, x, entry):
        is_first = not entry
        if is_first:
            entry.update(key=x.clone(), value=-x)
        for tensor in entry.values():
            self.streams.touch("compute", tensor, is_first)
        if is_first:
            self.streams.written += entry.values()
        return entry["key"] - entry["value"]


def spill(streams, card, room, folder):
    """Two branches, so that one's cache goes down while the buffers still serve the other's."""

    def reuse_what_was_spilled(block, args, output):
        while streams.written:
            streams.touch("compute", streams.written.pop(), True)

    dit, streams.written = CachingDit(streams), []
    component = SimpleNamespace(module=dit, traits=Traits(cache_entries=lambda arguments: arguments["kv_cache"]))
    store = SpillStore(Prefetcher(card, streams), lambda: room, folder)
    caches = [[{} for _ in dit.blocks] for _ in range(2)]
    inputs = torch.randn(2, 2, 160).to(card)
    with CacheSpill(4, 4).applied(Workspace([component], store)):
        for block in dit.blocks:
            block.register_forward_hook(reuse_what_was_spilled)
        for branch in (0, 0, 1, 0, 1):
            outputs = dit(inputs[branch], kv_cache=caches[branch])
            assert all(torch.equal(output, 2 * (inputs[branch] + index)) for index, output in enumerate(outputs))
    return streams


def bring(streams, card, room, folder):
    """Into memory that a queued kernel still reads, as the allocator may hand it out."""
    group = OffloadGroup("non_block", [], [HeldTensor(torch.randn(512))], card)
    assert not room[1] or group.pin()
    reused = torch.empty(group.nbytes, dtype=torch.uint8, device=card)
    streams.touch("compute", reused, False)
    stock = torch.empty
    with mock.patch.object(torch, "empty", lambda *size, **k: reused if k.get("device") == card else stock(*size, **k)):
        buffer = Prefetcher(card, streams).onload(group)
    assert buffer is reused
    streams.touch("compute", buffer, False)
    return streams


ROOMS = {"pinned": (1 << 20, 1 << 20), "ordinary": (1 << 20, 0), "file": (0, 0)}


@pytest.fixture
def small_stages(monkeypatch):
    monkeypatch.setattr(staging, "STAGE_BYTES", 256)
    monkeypatch.setattr(host_memory, "available", lambda: 1 << 40)


@pytest.mark.parametrize("memory", ROOMS)
def test_the_cache_goes_down_and_comes_up_in_order(memory, card, tmp_path, small_stages):
    streams = spill(Recording(), card, ROOMS[memory], tmp_path)
    assert streams.races == []
    assert streams.overlaps > 0, "the copies must run beside the kernels, not between them"


@pytest.mark.parametrize("memory", ["pinned", "ordinary"])
def test_a_group_for_a_turn_is_brought_in_order(memory, card, tmp_path, small_stages):
    assert bring(Recording(), card, ROOMS[memory], tmp_path).races == []


@pytest.mark.parametrize(
    ("scenario", "memory", "caller", "dropped", "race"),
    [
        (spill, "pinned", "copy_down", "copies_wait", ("compute", "copies")),
        (spill, "pinned", "copy_down", "compute_waits", ("copies", "compute")),
        (spill, "ordinary", "staged_down", "copies_wait", ("compute", "copies")),
        (spill, "file", "staged_down", "host_waits", ("copies", "host")),
        (spill, "pinned", "_start", "copies_wait", ("compute", "copies")),
        (spill, "pinned", "acquire", "compute_waits", ("copies", "compute")),
        (spill, "file", "_read", "host_waits", ("copies", "host")),
        (bring, "pinned", "_start", "copies_wait", ("compute", "copies")),
        (bring, "pinned", "fill", "compute_waits", ("copies", "compute")),
    ],
)
def test_the_stand_in_notices_each_single_wait_that_is_left_out(
    scenario, memory, caller, dropped, race, card, tmp_path, small_stages
):
    def wait(mark):
        if inspect.currentframe().f_back.f_code.co_name != caller:
            getattr(Recording, dropped)(streams, mark)

    streams = Recording()
    setattr(streams, dropped, wait)
    assert race in scenario(streams, card, ROOMS[memory], tmp_path).races


@pytest.mark.parametrize("size", [(1 << 20) + 4, 3 << 19, 1000])
def test_pinning_asks_only_for_powers_of_two_and_wastes_under_one_percent(size, card, monkeypatch):
    asked, stock = [], allocator.pinned_bytes
    monkeypatch.setattr(allocator, "pinned_bytes", lambda size: asked.append(size) or stock(size))
    values = torch.randint(-128, 127, (size,), dtype=torch.int8)
    group = OffloadGroup("block", [], [HeldTensor(values.clone())], card)
    assert group.pin()
    assert all(size & (size - 1) == 0 for size in asked)
    assert sum(asked) < group.nbytes * 1.01
    assert torch.equal(group.host_tensor(0), values)
