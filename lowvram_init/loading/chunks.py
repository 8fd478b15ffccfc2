"""Move checkpoint rows into their tensors, quantizing on the way.

Each worker takes the next chunk in file order, reads it into its own reused buffer and converts it. So one worker's
reading overlaps the others' arithmetic, and a layer that is quantized by rows is never held whole.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

import torch
from torch import Tensor

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError
from lowvram_init.loading.card_worker import FINDINGS, CardWorker
from lowvram_init.loading.host_worker import HostWorker
from lowvram_init.loading.jobs import Chunk, SliceJob
from lowvram_init.model.checkpoints import non_finite
from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.base import DirectEncoder
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB
from lowvram_init.system.streams import Streams

CARD_SCRATCH = 112 * MIB  # for all workers together
_CPU_CHUNK = 1 << 20  # elements: few enough to stay in the cache between reading and converting
# Chunks that need no scratch are this many times as long. Workers that start on one huge page would each clear it.
_LONG_CHUNK = 8
_MOST_WORKERS = 8


class ChunkLoader:
    """Runs slice jobs on a few threads, within a bound on scratch memory."""

    def __init__(
        self,
        device: torch.device = devices.CPU,
        card_scratch: int = CARD_SCRATCH,
        progress: Callable[[int], object] = lambda count: None,
        streams: Callable[[torch.device], Streams] = Streams,
    ) -> None:
        """Rows are quantized on `device`, wherever they are bound for."""
        self._device, self._progress = device, progress
        on_card = device != devices.CPU
        count = max(2, min(len(os.sched_getaffinity(0)), 4 if on_card else _MOST_WORKERS))
        self._hosts = [HostWorker() for _ in range(count)]
        self._cards = [CardWorker(device, streams(device), streams(device), host) for host in self._hosts if on_card]
        self._scratch = min(card_scratch, CARD_SCRATCH) // count if on_card else _CPU_CHUNK * Format.scratch_per_weight
        self._errors: list[tuple[str, float]] = []
        self._findings: list[Tensor] = []  # on the card, by job and then by worker
        # For each of those jobs. Holding the job itself would keep a source that is in memory.
        self._refusals: list[tuple[str, CheckpointError]] = []

    def run(self, jobs: Sequence[SliceJob]) -> dict[str, float]:
        self.queue(jobs)
        return self.finish()

    def queue(self, jobs: Sequence[SliceJob]) -> None:
        """Read all their rows. What comes down from the card is not in its targets until `finish`.

        The caller may at once use any other target, on the host or on its current stream.
        """
        jobs = sorted(jobs, key=_file_order)
        encoders = {job: self._direct_encoder(job) for job in jobs}  # compiled here, not by every worker at once
        chunks, lock, stop = self._chunks(jobs, encoders), threading.Lock(), threading.Event()
        findings: dict[SliceJob, Tensor] = {}

        def next_chunk() -> Chunk | None:
            with lock:
                return None if stop.is_set() else next(chunks, None)

        try:
            findings.update(self._new_findings(jobs))
            _in_threads(lambda index: self._work(index, iter(next_chunk, None), findings), len(self._hosts), stop)
        except BaseException:
            chunks.close()
            self._abandon()
            for held in (jobs, encoders, findings):  # the traceback reaches all these, and would keep their card memory
                held.clear()
            raise

    def finish(self) -> dict[str, float]:
        """The one wait for the card. Gives, by label, the worst relative error of the jobs that quantized."""
        errors, findings, refusals = self._errors, self._findings, self._refusals
        self._errors, self._findings, self._refusals = [], [], []
        if findings:
            with self._cards[0].computing():
                found = torch.cat(findings).amax(1).tolist()
            for (label, refusal), (least, greatest, error) in zip(refusals, found, strict=True):
                if not math.isfinite(least + greatest):
                    findings.clear()
                    self._abandon()
                    raise refusal
                errors.append((label, error))
        elif self._cards:
            with self._cards[0].computing():
                self._cards[0].up.host_waits(self._cards[0].up.mark_compute())
        return dict(sorted(errors))

    def _new_findings(self, jobs: Sequence[SliceJob]) -> dict[SliceJob, Tensor]:
        encoding = [job for job in jobs if job.format]
        if not (self._cards and encoding):
            return {}
        shape = (len(encoding), len(self._cards), FINDINGS)
        with self._cards[0].computing():
            self._findings.append(torch.zeros(shape, dtype=torch.float32, device=self._device))
        for job in encoding:
            self._refusals.append((job.label, non_finite(job.slice.source, job.label, job.slice.source.dtype)))
        return dict(zip(encoding, self._findings[-1], strict=True))

    def _work(self, index: int, chunks: Iterator[Chunk], findings: dict[SliceJob, Tensor]) -> None:
        host = self._hosts[index]
        if not self._cards:
            for chunk in chunks:
                if (error := host.convert(chunk)) is not None:
                    self._errors.append((chunk.job.label, error))
            return
        card = self._cards[index]
        with card.computing():
            card.begin()
            for chunk in chunks:
                if chunk.job.format:
                    card.encode(chunk, chunk.job.format, findings[chunk.job][index])
                elif any(isinstance(target, Tensor) and not target.is_cpu for target in chunk.job.targets):
                    card.copy(chunk)
                else:
                    host.convert(chunk)
            card.end()

    def _abandon(self) -> None:
        with contextlib.suppress(RuntimeError):  # the card's own failure must not hide the first
            devices.synchronize(self._device)  # copies may still be using what is about to be freed
        self._errors, self._findings, self._refusals = [], [], []
        for host in self._hosts:
            host.release()
        for card in self._cards:
            card.release()

    def _chunks(
        self, jobs: Sequence[SliceJob], encoders: dict[SliceJob, DirectEncoder | None]
    ) -> Generator[Chunk, None, None]:
        for job in jobs:
            part, rows = job.slice, job.slice.box.rows
            if not part.box.area:
                continue
            step = max(1, self._scratch // (job.format or Format).scratch_per_weight // part.row_length)
            if _is_computed(part.source):  # each read would compute all of it
                step = rows
            is_direct = encoders[job] and isinstance(part.source, StoredTensor) and part.source.is_plain
            # The first chunk has the sample, and so is always read whole.
            starts = range(step, rows, step * _LONG_CHUNK if is_direct else step)
            for start, end in itertools.pairwise([0, *starts, rows]):
                self._progress(part.read_bytes * (end - start) // rows)
                yield Chunk(job, start, end - start, encoders[job])

    def _direct_encoder(self, job: SliceJob) -> DirectEncoder | None:
        if job.format is None or self._device != devices.CPU or not job.slice.has_whole_rows:
            return None
        return job.format.direct_encoder(job.slice.source.dtype, job.slice.row_length)


def _in_threads(work: Callable[[int], None], count: int, stop: threading.Event) -> None:
    """This thread is the first of them. A failure sets `stop`, and is raised once all have ended."""
    failures: list[BaseException] = []

    def guarded(index: int) -> None:
        torch.set_num_threads(1)  # the workers are the parallelism
        try:
            work(index)
        except BaseException as failure:
            failures.append(failure)
            stop.set()

    threads_before = torch.get_num_threads()
    threads = [threading.Thread(target=guarded, args=(index,), name="lowvram-chunks") for index in range(1, count)]
    try:
        for thread in threads:
            thread.start()
        guarded(0)
        for thread in threads:
            thread.join()
    finally:
        stop.set()
        for thread in threads:
            if thread.ident is not None:
                thread.join()
        torch.set_num_threads(threads_before)
    if failures:
        raise failures[0]


def _is_computed(source: StoredTensor | Tensor) -> bool:
    return isinstance(source, StoredTensor) and any(tensor.compute for tensor in (source, *source.parts))


def _file_order(job: SliceJob) -> tuple[str, int, int]:
    source = job.slice.source
    return (str(source.path), source.offset, job.slice.source_row) if isinstance(source, StoredTensor) else ("", 0, 0)
