"""Sample this process's memory into a journal, which outlives a process that the kernel kills."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

import torch

from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices

_INTERVAL = 0.01


class Probe:
    """Writes a line for each sample and each phase.

    A thread samples the process's memory every few milliseconds. Each line is flushed at once, so the parent can still
    read how far the load got if the kernel kills this process.
    """

    def __init__(self, journal: TextIO, device: torch.device) -> None:
        self._journal, self._device = journal, device
        self._nvml = devices.nvml_gauge(device)
        self._lock = threading.Lock()
        self._started = time.perf_counter()

    def write(self, event: str, **fields: Any) -> None:
        with self._lock:
            self._journal.write(json.dumps({"event": event, "t": time.perf_counter() - self._started, **fields}) + "\n")
            self._journal.flush()

    def sample(self) -> None:
        anonymous, file = host_memory.resident()
        card = {"device": allocator.allocated(self._device), "device_peak": allocator.peak(self._device)}
        self.write("sample", anonymous=anonymous, file=file, nvml=self._nvml() if self._nvml else None, **card)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        stop = threading.Event()

        def loop() -> None:
            while not stop.wait(_INTERVAL):
                self.sample()

        thread = threading.Thread(target=loop)
        self.sample()
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self.sample()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The allocator's own peak is exact, so it is reset for each phase."""
        self.sample()
        if self._device != devices.CPU:
            torch.accelerator.reset_peak_memory_stats(self._device)
        started = time.perf_counter() - self._started
        try:
            yield
        finally:
            self.sample()
            self.write("phase", name=name, started=started)
