"""The order of a load's reads, copies and kernels, which the software card hides by running everything at once.

As for the prefetcher, a recording stand-in gives each worker and each stream a vector clock. It also follows CUDA's
allocator, which gives a freed block to the compute stream's next tensor at once: so allocating and freeing both count
as writes on that stream.
"""

import contextlib
import sys
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.loading.card_worker import CardWorker
from lowvram_init.loading.chunks import ChunkLoader
from lowvram_init.loading.jobs import SliceJob
from lowvram_init.model.model import Box, WeightSlice
from lowvram_init.offload.segments import PinnedTensor, flat_layout, pinned_segments
from lowvram_init.quant.formats import INT8
from lowvram_init.system import allocator
from lowvram_init.system.streams import Streams

pytestmark = pytest.mark.long
ROWS, COLUMNS = 48, 96
VALUES = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0)).bfloat16()


class Ledger:
    """Every access to memory, and those that no wait orders. A queue is a kind of work and its worker."""

    def __init__(self):
        self.lock, self.thread = threading.RLock(), threading.local()
        self.clocks, self.accesses, self.known = {}, [], set()
        self.races, self.overlaps = set(), set()

    def clock(self, queue):
        return self.clocks.setdefault(queue, Counter())

    def join(self, queue, mark):
        with self.lock:
            self.clocks[queue] = self.clock(queue) | mark

    def touch(self, queue, start, size, writes):
        with self.lock:
            self.join(queue, self.clock(self.thread.host))  # the host has queued it
            clock = self.clock(queue)
            clock[queue] += 1
            for other, time, first, last, wrote in self.accesses:
                if time > clock[other]:
                    if other[1] == queue[1] or "compute" in (other[0], queue[0]):
                        self.overlaps.add(frozenset((other[0], queue[0])))
                    if first < start + size and start < last and (writes or wrote):
                        self.races.add((other[0], queue[0]))
            self.accesses.append((queue, clock[queue], start, start + size, writes))

    def use(self, queue, tensor, writes):
        storage = tensor.untyped_storage()
        memory = (COMPUTE if not tensor.is_cpu else None, storage.data_ptr(), storage.nbytes())
        with self.lock:
            if memory not in self.known:
                self.known.add(memory)
                weakref.finalize(storage, self.free, memory)
                if not tensor.is_cpu:
                    self.touch(*memory, True)
            if tensor.numel():
                span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                self.touch(queue, tensor.data_ptr(), span * tensor.element_size(), writes)

    def free(self, memory):
        queue, start, size = memory
        with self.lock:
            self.touch(queue or self.thread.host, start, size, True)
            self.known.remove(memory)
            self.accesses = [access for access in self.accesses if not start <= access[2] < start + size]


COMPUTE = ("compute", None)


class Operators(TorchDispatchMode):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        ledger, result = self.ledger, func(*args, **(kwargs or {}))
        read, written = ([t for t in tree_leaves(each) if torch.is_tensor(t)] for each in ((args, kwargs), result))
        on_host = [tensor.is_cpu for tensor in (*read, *written)]
        for tensor in () if func.is_view else (*read, *written):
            ledger.use(ledger.thread.host if all(on_host) else COMPUTE, tensor, any(tensor is t for t in written))
        if any(on_host) and not all(on_host):  # a blocking copy
            ledger.join(ledger.thread.host, ledger.clock(COMPUTE))
        return result


class Recording(Streams):
    """It ignores the wait that is `dropped`: a function's name, and who waits there."""

    def __init__(self, ledger, queue, dropped):
        self.ledger, self.queue, self.dropped, self.host = ledger, queue, dropped, ("host", queue[1])

    @contextlib.contextmanager
    def computing(self):
        if threading.current_thread() is not threading.main_thread():
            self.ledger.thread.host = self.host
        with Operators(self.ledger):
            yield

    def copy(self, target, source):
        assert target.is_contiguous() and source.is_contiguous() and target.dtype == source.dtype
        self.ledger.use(self.queue, source, False)
        self.ledger.use(self.queue, target, True)
        with _disable_current_modes():
            target.copy_(source)

    def mark(self, queue):
        with self.ledger.lock:
            return self.ledger.clock(queue).copy()

    def wait(self, queue, mark):
        if self.dropped != (sys._getframe(2).f_code.co_name, queue[0]):
            self.ledger.join(queue, mark)

    def mark_copies(self):
        return self.mark(self.queue)

    def mark_compute(self):
        return self.mark(COMPUTE)

    def copies_wait(self, mark):
        self.wait(self.queue, mark)

    def compute_waits(self, mark):
        self.wait(COMPUTE, mark)

    def host_waits(self, mark):
        self.wait(self.host, mark)


def record_reads(ledger, monkeypatch):
    stock = StoredTensor.read_into

    def read_into(tensor, buffer, start=0):
        ledger.touch(ledger.thread.host, np.frombuffer(buffer, np.uint8).ctypes.data, len(buffer), True)
        stock(tensor, buffer, start)

    monkeypatch.setattr(StoredTensor, "read_into", read_into)


def make_jobs(stored, card):
    """One of each kind, each with what its targets should hold. Later ones need larger buffers."""
    whole, expected = WeightSlice.whole(stored), INT8.quantize(VALUES)
    offsets, nbytes = flat_layout(tensor.nbytes for tensor in expected)
    segments = pinned_segments(nbytes) or []
    pinned = [PinnedTensor(segments, at, t.shape, t.dtype) for at, t in zip(offsets, expected, strict=True)]
    places = [[torch.empty_like(t, device=device) for t in expected] for device in (card, "cpu")]
    jobs = [(SliceJob(whole, targets, INT8), expected) for targets in places + [pinned] * bool(segments)]
    jobs.append((SliceJob(whole, [torch.zeros(ROWS, COLUMNS, device=card)]), [VALUES.float()]))
    right = WeightSlice(stored, Box(0, COLUMNS, ROWS, COLUMNS))
    padded = torch.cat([torch.zeros_like(VALUES), VALUES], dim=1).float()
    jobs.append((SliceJob(right, [torch.zeros(ROWS, 2 * COLUMNS, device=card)]), [padded]))
    in_memory = SliceJob(WeightSlice.whole(VALUES.double()), [torch.empty_like(t) for t in expected], INT8)
    return [*jobs, (in_memory, expected)]


def run(card, tmp_path, monkeypatch, dropped=None):
    """Each job as a component of its own, and then all as one. The caller reads the targets after each."""
    save_file({"weight": VALUES}, tmp_path / "model.safetensors")
    stored, ledger = open_checkpoint(Location(Repository(tmp_path)))["weight"], Ledger()
    ledger.thread.host = ("host", 0)
    streams = (Recording(ledger, (way, worker), dropped) for worker in range(8) for way in ("up", "down"))
    monkeypatch.setattr(CardWorker, "computing", lambda worker: worker.up.computing())
    record_reads(ledger, monkeypatch)
    chunks = ChunkLoader(card, 8 * 9 * COLUMNS, streams=lambda device: next(streams))
    with Operators(ledger):
        first, second = make_jobs(stored, card), make_jobs(stored, card)
    for component in (*([pair] for pair in first), second):
        with Operators(ledger):
            for target in (target for job, _ in component for target in job.targets):
                if torch.is_tensor(target) and not target.is_cpu:
                    target.zero_()
        start = ledger.clock(("host", 0)).copy()
        for worker in range(8):  # starting a thread orders it
            ledger.join(("host", worker), start)
        chunks.queue([job for job, _ in component])
        for worker in range(8):  # and so does joining it
            ledger.join(("host", 0), ledger.clock(("host", worker)))
        chunks.finish()
        with Operators(ledger):
            for job, expected in component:
                for target, values in zip(job.targets, expected, strict=True):
                    if isinstance(target, PinnedTensor):
                        target = torch.cat(target.pieces_of(0, ROWS)).view(target.dtype).view(target.shape)
                    assert torch.equal(target.cpu(), values)
    return set(ledger.races), ledger.overlaps


@pytest.mark.parametrize("memory", ["pinned", "no pinning at all"])
def test_nothing_is_read_early_and_no_memory_is_reused_early(memory, card, tmp_path, monkeypatch):
    if memory == "no pinning at all":
        monkeypatch.setattr(allocator, "pinned_bytes", lambda size: None)
    races, overlaps = run(card, tmp_path, monkeypatch)
    assert races == set()
    beside = [("host", "up"), ("host", "compute"), ("host", "down"), ("up", "compute"), ("compute", "down")]
    assert overlaps >= set(map(frozenset, beside)), "the four kinds of work must run beside each other"


@pytest.mark.parametrize(
    ("function", "waiter", "awaited"),
    [
        ("begin", "up", "compute"),
        ("_next_stage", "host", "up"),
        ("_pass_up", "up", "compute"),
        ("_pass_up", "compute", "up"),
        ("_send_down", "down", "compute"),
        ("_retire_results", "compute", "down"),
        ("end", "compute", "up"),
    ],
)
def test_the_stand_in_notices_each_missing_wait(function, waiter, awaited, card, tmp_path, monkeypatch):
    assert (awaited, waiter) in run(card, tmp_path, monkeypatch, dropped=(function, waiter))[0]
