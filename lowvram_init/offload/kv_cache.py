"""Offload each block's part of the conditioning cache, and onload it when that block runs."""

import contextlib
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

from lowvram_init.model.groups import blocks
from lowvram_init.model.model import Component
from lowvram_init.offload.call_wrappers import outside_graphs
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.spill import Bundle, Spilled, SpillStore
from lowvram_init.planning.phase_layout import transit_bytes

Entry = MutableMapping[str, Any]


class KVCacheOffloader:
    """Hooks around one DiT and its blocks. They run outside `forward`, which is what gets compiled.

    After a block has written its keys and values, they are replaced by `Spilled` objects. Before it runs again, they
    are replaced by views of a prefetch buffer, while the next block's are copied into the other buffer.
    """

    def __init__(self, component: Component, store: SpillStore, offloaded_blocks: set[int]) -> None:
        self._component, self._store, self._offloaded_blocks = component, store, offloaded_blocks
        self._prefetcher: Prefetcher = store.prefetcher
        self._entries: Sequence[Entry] = ()
        self._waiting: dict[int, Bundle] = {}  # by block, in this pass
        self._onloaded: Mapping[str, tuple[Spilled, Tensor]] = {}  # for the block that runs

    def attach(self, undo: contextlib.ExitStack) -> None:
        dit = self._component.module
        undo.enter_context(dit.register_forward_pre_hook(outside_graphs(self._start_pass), with_kwargs=True))
        undo.enter_context(dit.register_forward_hook(outside_graphs(self._end_pass), always_call=True))
        for index, block in enumerate(blocks(dit).values()):
            undo.enter_context(block.register_forward_pre_hook(outside_graphs(self._enter, index)))
            undo.enter_context(block.register_forward_hook(outside_graphs(self._exit, index), always_call=True))

    def _start_pass(self, dit: nn.Module, args: object, kwargs: Mapping[str, Any]) -> None:
        assert self._component.traits.cache_entries is not None
        self._entries = self._component.traits.cache_entries(kwargs)
        bundles = {index: Bundle(f"cache.{index}", entry) for index, entry in enumerate(self._entries)}
        self._waiting = {index: bundle for index, bundle in bundles.items() if bundle.nbytes}
        self._prefetcher.resize(transit_bytes(bundle.nbytes for bundle in self._waiting.values()))
        self._prefetch_after(-1)

    def _end_pass(self, *call: object) -> None:
        self._entries, self._waiting = (), {}
        self._prefetcher.resize(0)  # another branch's first pass needs the memory

    def _enter(self, index: int, *call: object) -> None:
        if bundle := self._waiting.get(index):
            self._onloaded = bundle.views(self._prefetcher.acquire(bundle))
            self._entries[index].update({name: view for name, (_, view) in self._onloaded.items()})
            self._prefetch_after(index)

    def _exit(self, index: int, block: nn.Module, args: object, output: object) -> None:
        if not self._entries:
            return
        entry, onloaded, self._onloaded = self._entries[index], self._onloaded, {}
        if onloaded:
            self._prefetcher.release()
            entry.update({name: spilled for name, (spilled, view) in onloaded.items() if entry.get(name) is view})
        if output is None:  # it raised
            return
        if index in self._offloaded_blocks:
            entry.update({name: self._store.spill(value) for name, value in entry.items() if isinstance(value, Tensor)})
        self._prefetch_after(index)

    def _prefetch_after(self, index: int) -> None:
        following = next((bundle for own, bundle in self._waiting.items() if own > index), None)
        if following:
            self._prefetcher.prefetch(following)
