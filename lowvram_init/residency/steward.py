"""Make room for each request, and try again when the estimate was too low."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn

from lowvram_init import device as devices
from lowvram_init import host_memory
from lowvram_init.errors import BudgetError
from lowvram_init.log import logger
from lowvram_init.residency.manager import Residency
from lowvram_init.room import TILE, Footprint, Request
from lowvram_init.sizes import mib

T = TypeVar("T")
_REMEMBERED = 256


class Steward:
    def __init__(
        self, residency: Residency, footprint: Footprint, vaes: Sequence[nn.Module], device: torch.device, budget: int
    ) -> None:
        self.residency, self._footprint, self._device, self._budget = residency, footprint, device, budget
        self._vaes = [vae for vae in vaes if hasattr(vae, "use_tiling")]
        self._learned: dict[Request, tuple[int, bool]] = {}  # room and tiling, where the estimate fell short

    def _free(self) -> int:
        return min(self._budget - devices.allocated(self._device), devices.memory(self._device)[0])

    def _first_try(self, request: Request) -> tuple[int, bool]:
        most = self._free() + self.residency.can_free()
        if self._footprint.least_room(request) > most:
            raise self._too_large(request, most)
        if request in self._learned:
            return self._learned[request]
        tiled = any(vae.use_tiling for vae in self._vaes)
        whole, tiles = self._footprint.room(request, tiled), self._footprint.room(request, True)
        return (tiles, True) if whole > most and tiles < whole else (whole, tiled)

    @contextlib.contextmanager
    def prepared(self, request: Request, margin: float) -> Iterator[None]:
        """Make room by estimate alone, for work that cannot be tried twice. The caller calls `finish`."""
        room, tiled = self._first_try(request)
        self.residency.give_way(int(room * margin) - self._free())
        with self._tiling(request, tiled):
            yield

    def serve(self, request: Request, attempt: Callable[[], T], rewind: Callable[[], None]) -> T:
        """`rewind` undoes what a failed attempt did to the random generators, so that the image stays the same."""
        room, tiled = self._first_try(request)
        moved_before = self._moved()
        try:
            self.residency.give_way(room - self._free())
            while True:
                try:
                    with self._tiling(request, tiled):
                        return attempt()
                except torch.OutOfMemoryError:
                    pass  # leave the block first: the traceback holds the failed attempt's tensors
                gc.collect()
                devices.release_cache(self._device)
                free = self._free()
                if not self.residency.give_way(max(free // 2, self._budget // 16)):
                    if tiled or not self._vaes:
                        self._learned.pop(request, None)
                        raise self._too_large(request, free)
                    tiled = True
                logger.info("%s ran out of memory with %s free. Trying again with more room.", request, mib(free))
                if len(self._learned) >= _REMEMBERED:
                    self._learned.clear()
                self._learned[request] = (self._free(), tiled)
                rewind()
        finally:
            self.finish()
            if moved := self._moved() - moved_before:
                logger.info("Streamed for %s: %s", request, "; ".join(f"{c} {mib(size)}" for c, size in moved.items()))

    def finish(self) -> None:
        self.residency.come_back()
        host_memory.trim()

    def _moved(self) -> Counter[str]:
        """The bytes that have been streamed to the card, by component."""
        totals: Counter[str] = Counter()
        for name, size in self.residency.conveyor.moved.items():
            totals[name.partition(".")[0]] += size
        return totals

    @contextlib.contextmanager
    def _tiling(self, request: Request, tiled: bool) -> Iterator[None]:
        changes = []
        for vae in self._vaes:
            if tiled and not vae.use_tiling:
                logger.info("Decoding %s in tiles to fit the card, which changes pixels slightly.", request)
                changes += [(vae, name, getattr(vae, name), value) for name, value in _tile_settings(vae).items()]
        for vae, name, _, value in changes:
            setattr(vae, name, value)
        try:
            yield
        finally:
            for vae, name, before, _ in changes:
                setattr(vae, name, before)

    def _too_large(self, request: Request, most: int) -> BudgetError:
        estimate = max(self._footprint.room(request, True), most)
        return BudgetError(
            f"A request for {request} does not fit: it needs more than the {mib(most)} that are left of the card's "
            f"{mib(self._budget)} with every weight moved off that can be (an estimated {mib(estimate)} or more). "
            "Ask for a smaller size, fewer images or fewer reference images."
        )


def _tile_settings(vae: nn.Module) -> dict[str, object]:
    side, latent = getattr(vae, "tile_sample_min_size", None), getattr(vae, "tile_latent_min_size", None)
    if isinstance(side, int) and isinstance(latent, int) and side > TILE:  # FLUX's default tile is a whole image
        return {"use_tiling": True, "tile_sample_min_size": TILE, "tile_latent_min_size": latent * TILE // side}
    return {"use_tiling": True}


def rewinder(generators: object) -> Callable[[], None]:
    """A function that puts one generator, or a list of them, back to where it is now."""
    found = generators if isinstance(generators, list | tuple) else [generators]
    states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)

    return rewind
