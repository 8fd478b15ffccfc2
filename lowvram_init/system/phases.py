"""The phases of a load: profiler ranges, which `lowvram measure` also listens to."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from lowvram_init.system.device import profiled

listener: ContextVar[Callable[[str], contextlib.AbstractContextManager[None]] | None] = ContextVar(
    "lowvram_phase_listener", default=None
)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    listen = listener.get()
    with profiled(name), listen(name) if listen else contextlib.nullcontext():
        yield
