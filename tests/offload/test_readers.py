"""Weights that stream from their files are read on other threads."""

import errno
import fcntl
import gc
import os
import re
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from engines import paint_pipeline, stream_everything
from safetensors.torch import save_file

from lowvram_init import CheckpointError, load_pipeline
from lowvram_init.checkpoint.checksums import Checksums, checksums_of
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint
from lowvram_init.cli.main import main
from lowvram_init.offload import readers, staging
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.state import HeldTensor, OffloadGroup
from lowvram_init.system import host_memory
from lowvram_init.system.sizes import MIB

BLOCKS, WIDTH = 6, 131  # No tensor starts or ends on a block of the disk.


def reader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("lowvram-reader")}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def disk(monkeypatch):
    """Notes each read as (offset, length, whether it is direct), after calling `before` with it."""
    disk, stock = SimpleNamespace(reads=[], before=lambda *read: None), os.preadv

    def preadv(descriptor, buffers, offset):
        read = (offset, len(buffers[0]), is_direct(descriptor))
        disk.before(*read)
        disk.reads.append(read)
        return stock(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    return disk


class Stack:
    """Layers that stream from one file."""

    def __init__(self, folder, card):
        self.path = folder / "model.safetensors"
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS))).requires_grad_(False)
        save_file(self.layers.state_dict(), self.path)
        self.x = torch.randn(2, WIDTH).to(card)
        self.expected = [layer(self.x).cpu() for layer in self.layers.to(card)]
        self.stored = open_checkpoint(Location(Repository(folder)))
        self.stored["0.weight"].file.checksums = Checksums(checksums_of(self.path), self.path.stat().st_size)
        self.groups = [OffloadGroup(str(i), [layer], self.held(i), card) for i, layer in enumerate(self.layers.cpu())]
        self.residency = Residency([self.groups], self.groups, Prefetcher(card), host_spare=0, looping=[True])

    def held(self, index):
        return [
            HeldTensor(tensor, self.stored[f"{index}.{name}"]) for name, tensor in self.layers[index].named_parameters()
        ]

    def is_right(self, order=range(BLOCKS)):
        return all(torch.equal(self.layers[index](self.x).cpu(), self.expected[index]) for index in order)

    def covers(self, index, offset, length):
        weight = self.stored[f"{index}.weight"]
        return length < 1 << 16 and offset <= weight.offset + weight.nbytes // 2 < offset + length


@pytest.fixture
def make_stack(tmp_path, card, monkeypatch):
    def make(available=1 << 40):
        monkeypatch.setattr(host_memory, "available", lambda: available)
        return Stack(tmp_path, card)

    monkeypatch.setattr(staging, "STAGE_BYTES", 1 << 15)
    return make


@pytest.fixture(params=["page cache", "direct"])
def stack(request, make_stack):
    stack = make_stack(0 if request.param == "direct" else 1 << 40)
    yield stack
    stack.residency.end_phase()


def test_any_order_gives_the_right_weights(stack):
    assert stack.is_right([*range(BLOCKS), 0, 5, 5, 1, 4, 2, 0, 3, 1, 5, 4, 3, 2, 1, 0, 2, 4, 0])


def test_a_block_runs_while_the_next_one_is_still_being_read(stack, disk):
    ran = threading.Event()
    disk.before = lambda offset, length, direct: stack.covers(1, offset, length) and waited.append(ran.wait(30))
    waited = []
    assert stack.is_right([0])
    ran.set()
    assert stack.is_right([1])
    assert waited == [True]


def test_the_readers_run_past_the_next_block_as_far_as_the_ring_goes(make_stack, disk, monkeypatch):
    monkeypatch.setattr(readers, "STAGES", 6)  # A block takes three.
    stack = make_stack()
    assert stack.is_right([0])
    assert eventually(lambda: any(stack.covers(3, *read[:2]) for read in disk.reads))
    stack.residency.end_phase()
    assert not any(stack.covers(4, *read[:2]) for read in disk.reads)


@pytest.mark.parametrize(("cached", "direct"), [(BLOCKS, []), (4, [4, 5]), (0, list(range(BLOCKS)))])
def test_what_the_page_cache_cannot_keep_is_read_past_it(cached, direct, make_stack, disk):
    stack = make_stack(available=int((cached + 0.5) * 4 * WIDTH * (WIDTH + 1) / 0.8))
    assert stack.is_right()
    stack.residency.end_phase()
    assert [i for i in range(BLOCKS) if any(own and stack.covers(i, *read) for *read, own in disk.reads)] == direct
    assert all(offset % 4096 == length % 4096 == 0 for offset, length, own in disk.reads if own)


@pytest.mark.parametrize("refused", ["open", "read"])
def test_a_file_system_without_direct_reads_gets_ordinary_ones(refused, make_stack, disk, monkeypatch):
    stack, stock, refusals = make_stack(available=0), os.open, []

    def refuse(direct):
        if direct:
            refusals.append(1)
            raise OSError(errno.EINVAL, "Invalid argument")

    if refused == "open":
        monkeypatch.setattr(os, "open", lambda path, flags, **k: refuse(flags & os.O_DIRECT) or stock(path, flags, **k))
    else:
        disk.before = lambda offset, length, direct: refuse(direct)
    assert stack.is_right()
    stack.residency.end_phase()
    assert 1 <= len(refusals) <= readers.THREADS


def test_a_read_error_reaches_the_block_that_needs_the_bytes_and_no_other(stack, disk):
    def fail(offset, length, direct):
        if stack.covers(2, offset, length):
            raise OSError(errno.EIO, "Input/output error")

    disk.before = fail
    assert stack.is_right([0, 1, 3, 0, 1])
    with pytest.raises(CheckpointError, match=r"Reading .*model\.safetensors failed.*Input/output"):
        stack.is_right([2])
    disk.before = lambda *read: None
    assert stack.is_right([2, 3, 4, 5, 0, 1, 2])


@pytest.mark.parametrize(("change", "message"), [("decay", "damaged"), ("write", "overwritten"), ("cut", "cut off")])
def test_a_changed_file_is_an_error(change, message, stack):
    before = stack.path.stat()
    with stack.path.open("r+b") as file:
        file.seek(-5, os.SEEK_END)
        file.truncate() if change == "cut" else file.write(b"wrong")
    os.utime(stack.path, ns=(before.st_atime_ns, before.st_mtime_ns + (change == "write")))
    with pytest.raises(CheckpointError, match=message):
        stack.is_right([BLOCKS - 1])


def test_a_file_that_was_replaced_by_renaming_is_still_the_one_that_is_read(stack):
    stack.path.with_name("new").write_bytes(bytes(stack.path.stat().st_size))
    stack.path.with_name("new").rename(stack.path)
    assert stack.is_right()


def test_a_forked_child_reads_for_itself(stack, disk):
    forked = threading.Event()
    disk.before = lambda offset, length, direct: stack.covers(1, offset, length) and forked.wait(30)
    assert stack.is_right([0])
    child = os.fork()
    forked.set()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            torch.set_num_threads(1)  # OpenMP's threads are gone too.
            os._exit(0 if stack.is_right([1]) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_no_thread_outlives_a_model_that_is_dropped_while_it_reads_ahead(make_stack, clean_card):
    others, stack = reader_threads(), make_stack()
    assert stack.is_right([0])
    assert reader_threads() - others
    del stack
    gc.collect()
    assert eventually(lambda: reader_threads() <= others)
    assert eventually(lambda: torch.accelerator.memory_allocated() == clean_card)


@pytest.fixture(scope="module")
def exported(flux, tmp_path_factory):
    out = tmp_path_factory.mktemp("readers") / "out"
    assert main(["export", str(flux), str(out), "-q", "int8", "--backend", "diffusers"]) == 0
    return out, paint_pipeline(load_pipeline(out, size="64x64"))


def streaming(folder):
    pipeline = load_pipeline(folder, size="64x64")
    stream_everything(pipeline._lowvram.requests.residency)
    return pipeline


def bytes_read(who):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{who}/io").read_text())[1])


@pytest.mark.parametrize("available", [0, 1 << 40])
def test_the_calling_thread_reads_no_weights_and_a_request_leaves_nothing(available, exported, disk, monkeypatch):
    folder, expected = exported
    pipeline, others, callers = streaming(folder), reader_threads(), set()
    monkeypatch.setattr(host_memory, "available", lambda: available)
    disk.before = lambda *read: callers.add(threading.current_thread())
    locked, own, whole = torch.ops.softcard.locked_bytes(), bytes_read("thread-self"), bytes_read("self")
    assert paint_pipeline(pipeline) == expected
    assert bytes_read("thread-self") - own < MIB < (bytes_read("self") - whole) / 4
    assert threading.current_thread() not in callers
    assert any(direct for *_, direct in disk.reads) == (available == 0)
    assert reader_threads() <= others
    assert torch.ops.softcard.locked_bytes() <= locked


@pytest.mark.parametrize("moment", ["computing", "reading"])
def test_the_request_after_an_interrupt_is_right_on_any_thread(moment, exported, disk):
    folder, expected = exported
    pipeline, once = streaming(folder), threading.Lock()
    residency = pipeline._lowvram.requests.residency

    def interrupt(*call):
        if residency.is_running and once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if moment == "computing":
        pipeline.transformer.single_transformer_blocks[0].attn.register_forward_pre_hook(interrupt)
    else:
        disk.before = interrupt
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        paint_pipeline(pipeline)
    signal.signal(signal.SIGINT, before)
    stream_everything(residency)
    images = []
    thread = threading.Thread(target=lambda: images.append(paint_pipeline(pipeline)), daemon=True)
    thread.start()
    thread.join(60)
    assert images == [expected]
