"""Threads that read weights ahead into a ring of pinned buffers, and queue their copies to the card."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.offload import staging
from lowvram_init.offload.segments import Transfer
from lowvram_init.system.device import CPU
from lowvram_init.system.streams import Mark, Streams

THREADS = 8  # They mostly wait for the disk, so their number does not follow the cores.
STAGES = 12  # The ring takes this many times `STAGE_BYTES` of the host.


class Upload:
    """One transfer on its way to the card. It holds the segments and not their group, so no thread holds a model."""

    def __init__(self, transfer: Transfer) -> None:
        self.segments = transfer.segments
        self.unread = staging.pack(transfer)
        self.chunks = self.unsent = len(self.unread)
        self.targets: Sequence[Tensor] | None = None  # on the card, one for each segment
        self.ready: Mark = None  # comes after every copy that has been queued so far
        self.error: BaseException | None = None
        self.is_stopped = False
        self.sending = threading.Lock()  # held while copies are queued
        self.done = threading.Event()  # all copies are queued, or there is an error
        if not self.chunks:
            self.done.set()


@dataclass(eq=False)
class _Stage:
    buffer: Tensor | None = None
    free: Mark = None  # After this, no copy reads the buffer.
    pieces: list[staging.Piece] = field(default_factory=list)
    parts: list[Tensor] | None = None  # each piece's bytes, once they are read


class Readers:
    """Moves transfers to the card, in the order in which they were announced.

    A thread takes a free stage of the ring and the first unread chunk, and reads that chunk. Once the chunk's upload
    has targets, a thread queues its copies and puts the stage back. So the ring fills with later transfers while the
    card has no memory for them, and the caller neither reads nor waits for a stage.

    Stages are handed out in order, and `start` cancels the guesses that come before its upload. An upload with targets
    therefore never waits for a stage that a guess holds. A thread with nothing to do returns to the pool, whose threads
    end at `close` or when this object is collected. The methods are for one caller at a time.
    """

    def __init__(self, device: torch.device, streams: Streams) -> None:
        self._device, self._streams = device, streams
        self._pool: ThreadPoolExecutor | None = None
        self._tasks: list[Future[None]] = []
        self._lock = threading.Lock()  # guards the next three, and each upload's chunks
        self._uploads: list[Upload] = []
        self._free = deque(_Stage() for _ in range(STAGES))
        self._filled: list[tuple[Upload, _Stage]] = []
        self._waiting = threading.Lock()  # CUDA spins while it waits, so only one thread does that at a time.
        self._finalizer = weakref.finalize(self, _wait_for_copies, streams, self._uploads)
        self._finalizer.atexit = False

    def read_ahead(self, transfers: Iterable[Transfer]) -> None:
        """Guess that these are started next, in this order. It takes as many as fill the ring."""
        guesses = deque(self._guesses())
        chunks = 0
        for transfer in transfers:
            if chunks >= STAGES:
                break
            if _is_pinned(transfer):
                continue
            while guesses and guesses[0].segments is not transfer.segments:
                self.cancel(guesses.popleft())
            upload = guesses.popleft() if guesses else self._add(transfer)
            chunks += upload.chunks
        for upload in guesses:
            self.cancel(upload)
        if chunks:
            self._wake()

    def start(self, transfer: Transfer, targets: Sequence[Tensor]) -> Upload:
        """Copy each segment to its target. The caller has made the copy stream wait until the targets are free."""
        upload = self._claim(transfer)
        for (_, data, pinned), target in zip(upload.segments, targets, strict=True):
            if pinned and isinstance(data, Tensor):
                self._streams.copy(target, data)
        upload.ready = self._streams.mark_copies()
        upload.targets = targets
        if upload.chunks:
            self._wake()
        return upload

    def finish(self, upload: Upload) -> Mark:
        """Wait until all its copies are queued, and give the mark that follows them. A reader's error is raised."""
        upload.done.wait()
        if upload.error is not None:
            raise upload.error
        self.cancel(upload)
        return upload.ready

    def cancel(self, upload: Upload) -> None:
        """No more of its copies are queued after this. A read that is under way ends by itself, and is dropped."""
        upload.is_stopped = True
        with upload.sending:
            upload.targets = None
        with self._lock:
            if upload in self._uploads:
                self._uploads.remove(upload)

    def cancel_all(self) -> None:
        for upload in list(self._uploads):
            self.cancel(upload)

    def verify(self, tensor: StoredTensor) -> None:
        """Check a tensor that will be used from its mapped pages against its file's checksums."""
        if tensor.file.checksums is None:
            return
        step = staging.STAGE_BYTES
        starts = range(tensor.offset, tensor.offset + tensor.nbytes, step)
        sizes = [min(step, starts.stop - start) for start in starts]
        list(self._threads().map(tensor.file.verify, starts, sizes))

    def close(self) -> None:
        """End the threads and free the ring. Both come back with the next read."""
        self.cancel_all()
        if self._pool is None:
            return
        pool, self._pool, self._tasks = self._pool, None, []
        pool.shutdown(cancel_futures=True)
        self._streams.host_waits(self._streams.mark_copies())
        self._free, self._filled = deque(_Stage() for _ in range(STAGES)), []

    def abandon(self) -> None:
        """For a forked child, which must touch neither the locks nor the card."""
        self._finalizer.detach()

    def _guesses(self) -> list[Upload]:
        return [upload for upload in self._uploads if upload.targets is None]

    def _add(self, transfer: Transfer) -> Upload:
        upload = Upload(transfer)
        with self._lock:
            self._uploads.append(upload)
        return upload

    def _claim(self, transfer: Transfer) -> Upload:
        """The upload that has been reading it ahead, or else a new one."""
        if not _is_pinned(transfer):
            for upload in self._guesses():
                if upload.segments is transfer.segments and not upload.is_stopped:
                    return upload
                self.cancel(upload)
        return self._add(transfer)

    def _threads(self) -> ThreadPoolExecutor:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(THREADS, "lowvram-reader", _use_device, (self._device,))
        return self._pool

    def _wake(self) -> None:
        """A running task may be about to return, so each thread gets one that has yet to start."""
        self._tasks = [task for task in self._tasks if not task.running() and not task.done()]
        for _ in range(THREADS - len(self._tasks)):
            self._tasks.append(self._threads().submit(self._work))

    @torch.inference_mode()  # The targets may have been made in that mode.
    def _work(self) -> None:
        for upload, stage in iter(self._take, None):
            was_read = stage.parts is not None
            try:
                if was_read:
                    self._send(upload, stage)
                else:
                    self._read(stage)
            except BaseException as error:
                upload.error = upload.error or error
                upload.is_stopped = True
                upload.done.set()
            self._put_back(upload, stage, is_filled=not was_read and not upload.is_stopped)

    def _take(self) -> tuple[Upload, _Stage] | None:
        """A stage to send, or else one to read into."""
        with self._lock:
            for index, (upload, _) in enumerate(self._filled):
                if upload.targets is not None or upload.is_stopped:
                    return self._filled.pop(index)
            for upload in self._uploads:
                if upload.unread and self._free and not upload.is_stopped:
                    stage = self._free.popleft()
                    stage.pieces = upload.unread.popleft()
                    return upload, stage
        return None

    def _put_back(self, upload: Upload, stage: _Stage, is_filled: bool) -> None:
        with self._lock:
            if is_filled:
                self._filled.append((upload, stage))
            else:
                stage.pieces, stage.parts = [], None
                self._free.append(stage)

    def _read(self, stage: _Stage) -> None:
        if stage.free is not None:
            with self._waiting:
                self._streams.host_waits(stage.free)
        needed = stage.pieces[-1].window.stop
        if stage.buffer is None or len(stage.buffer) < needed:
            stage.buffer = staging.stage_buffer(needed)
        stage.parts = [staging.read_piece(piece, stage.buffer) for piece in stage.pieces]

    def _send(self, upload: Upload, stage: _Stage) -> None:
        with upload.sending:
            if upload.is_stopped or upload.targets is None:
                return
            for piece, part in zip(stage.pieces, stage.parts or (), strict=True):
                for target, source in piece.copies(part, upload.targets):
                    self._streams.copy(target, source)
            stage.free = upload.ready = self._streams.mark_copies()
            upload.unsent -= 1
            if not upload.unsent:
                upload.done.set()


def _is_pinned(transfer: Transfer) -> bool:
    return all(segment.pinned for segment in transfer.segments)


def _use_device(device: torch.device) -> None:
    """A new thread starts on the first card, and would open a context there."""
    if device != CPU:
        torch.accelerator.set_device_index(device)


def _wait_for_copies(streams: Streams, uploads: Sequence[Upload]) -> None:
    """A model can be collected in mid-prefetch, and the next tensor would get memory that is still being written."""
    if uploads:
        streams.host_waits(streams.mark_copies())
