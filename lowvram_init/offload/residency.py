"""Which groups are on the card, and the hooks that fetch the others."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.state import OffloadState, never_fetched
from lowvram_init.planning.plan import transit_bytes
from lowvram_init.system import device as devices
from lowvram_init.system.shortage import suppress_shortage

_MOST_BORROWED = 2  # an operator may take weights of two groups


class Residency:
    """Evicts and restores groups, and streams those that are offloaded."""

    def __init__(
        self,
        sequences: Sequence[Sequence[OffloadState]],
        eviction_order: Sequence[OffloadState],
        prefetcher: Prefetcher,
        host_spare: int,
        looping: Sequence[bool] = (),
        lock: "threading.RLock | None" = None,
    ) -> None:
        """Each of `sequences` is one component's groups in running order; `looping` ones run again at once.

        `eviction_order` has them all. Those that are evicted may take `host_spare` bytes of the host.
        """
        self.prefetcher = prefetcher
        self.groups = eviction_order
        self._sequences = list(zip(sequences, looping or [False] * len(sequences), strict=True))
        self._host_spare = host_spare
        self._evicted: list[OffloadState] = []  # planned for the card, and offloaded for now
        self._hooks: dict[OffloadState, list[RemovableHandle]] = {}
        self._next: dict[OffloadState, OffloadState] = {}
        self._lock = lock or threading.RLock()
        self._running: list[tuple[int, OffloadState]] = []  # streamed groups whose call is under way, with its thread
        self._borrowed: list[OffloadState] = []  # on the card for a use outside their own call
        self._saving: set[OffloadState] = set()
        self._can_free: int | None = None
        self._rewire()

    @property
    def card_bytes(self) -> int:
        return self.prefetcher.nbytes + sum(group.nbytes for group in self.groups if not group.offloaded)

    @property
    def host_spare(self) -> int:
        return self._host_spare - sum(group.host_cost for group in self._evicted)

    @property
    def evicted_bytes(self) -> int:
        return sum(group.nbytes for group in self._evicted)

    def can_free(self) -> int:
        """The most that `evict` could still free."""
        if self._can_free is None:  # kept, since every request asks
            self._can_free = max([0, *(gain for _, gain in self._gains())])
        return self._can_free

    def evict(self, size: int) -> bool:
        """Free `size` bytes of the card, or as many as possible. Says whether anything moved.

        A size beyond reach evicts all that the host has room for, even where the buffers then cost what that gains.
        """
        if size <= 0:
            return False
        self.return_borrowed()
        gains = list(self._gains())
        count = next((count for count, (_, gain) in enumerate(gains, 1) if gain >= size), len(gains))
        if not count:
            return False
        with torch.inference_mode(False), devices.profiled("evict"):
            try:
                for group, _ in gains[:count]:
                    group.offload()
                    self._evicted.append(group)
            finally:
                self._rewire()
        return True

    def restore(self) -> None:
        """Restore the planned placement, as far as the card allows."""
        self.return_borrowed()
        if not self._evicted:
            return
        with torch.inference_mode(False), devices.profiled("restore"):
            self.suspend()  # the last blocks need the buffers' memory
            returned = []
            try:
                with suppress_shortage():  # another program may have taken some
                    while self._evicted:
                        self._evicted[-1].restore()
                        returned.append(self._evicted.pop())
                while returned:
                    with suppress_shortage():
                        self.resume()
                        break
                    returned[-1].offload()  # those that stay offloaded need the buffers again
                    self._evicted.append(returned.pop())
            finally:
                self._rewire()

    def _borrow(self, group: OffloadState, operator: str) -> bool:
        """Somebody needs a weight's values outside its block's call. It stays until another group is needed."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if operator == "detach" and group in self._saving:  # `state_dict` takes them from the host
                return False
            if group.offloaded:
                self.return_borrowed(keep=_MOST_BORROWED - 1)
                group.restore(keep_copy=True)
                self._borrowed.append(group)
            return True

    def return_borrowed(self, keep: int = 0) -> None:
        running = [group for _, group in self._running]
        idle = [group for group in self._borrowed if group not in running]
        with torch.inference_mode(False), torch.no_grad():
            for group in idle[: max(0, len(idle) - keep)]:
                group.offload()
                self._borrowed.remove(group)
                self._can_free = None
                self.resume()  # the buffers may hold its old values, or be too small now

    def _gains(self) -> Iterator[tuple[OffloadState, int]]:
        """The groups that could be evicted, each with what is freed once it and those before it are."""
        spare, buffers = self.host_spare, self.prefetcher.nbytes
        freed = largest = 0
        for group in self.groups:
            if group not in self._hooks and group.host_cost <= spare:
                spare, freed = spare - group.host_cost, freed + group.nbytes
                largest = largest if group.is_table else max(largest, group.nbytes)
                yield group, freed - max(0, transit_bytes([largest]) - buffers)

    def _rewire(self) -> None:
        """Hooks exist only on what is offloaded."""
        self._can_free = None
        for group in self.groups:
            if group.offloaded and group not in self._hooks:
                group.on_use = self._borrow
                self._hooks[group] = [handle for module in group.modules for handle in self._hook(group, module)]
            elif not group.offloaded and group not in self._borrowed:
                group.on_use = never_fetched
                for handle in self._hooks.pop(group, ()):
                    handle.remove()
        self._next = {}
        for sequence, looping in self._sequences:
            streamed = [group for group in sequence if group in self._hooks and not group.is_table]
            self._next.update(itertools.pairwise(streamed + streamed[:1] if looping else streamed))
        self.resume()

    def _resize_buffers(self, size: int) -> None:
        if size != self.prefetcher.nbytes:
            self._can_free = None
        self.prefetcher.resize(size)

    def suspend(self) -> None:
        self._resize_buffers(0)

    def resume(self) -> None:
        self._resize_buffers(transit_bytes(g.nbytes for g in self._hooks if not g.is_table))

    def _hook(self, group: OffloadState, module: nn.Module) -> list[RemovableHandle]:
        # Module hooks run outside `forward`, which is what regional compilation compiles.
        return [
            module.register_forward_pre_hook(_outside_graphs(self._enter, group), prepend=True),
            module.register_forward_hook(_outside_graphs(self._exit, group), always_call=True),
            module.register_state_dict_pre_hook(lambda *args: self._saving.add(group)),
            module.register_state_dict_post_hook(functools.partial(self._fill_state_dict, group)),
        ]

    def _enter(self, group: OffloadState, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._lock.acquire()  # until `_exit`: there are only two buffers for all threads
        self._running.append((threading.get_ident(), group))
        if not group.offloaded:
            return None
        with torch.inference_mode(False):
            if group.is_table:
                group.bind_on_host()
                return tuple(ids.cpu() for ids in args)
            group.bind(self.prefetcher.acquire(group))
            if (following := self._next.get(group)) and following.offloaded and following.pinned:
                self.prefetcher.prefetch(following)
        return None

    def _exit(self, group: OffloadState, module: nn.Module, args: Any, output: Any) -> Any:
        if self._running[-1:] != [(threading.get_ident(), group)]:  # an earlier hook raised
            return None
        try:
            if not group.offloaded:
                return None
            group.unbind()
            if group.is_table:
                return None if output is None else output.to(group.device)
            self.prefetcher.release()
            # Staging pageable memory holds up the host, so it waits until this block's kernels are queued.
            if (following := self._next.get(group)) and following.offloaded and output is not None:
                with torch.inference_mode(False):
                    self.prefetcher.prefetch(following)
            return None
        finally:
            self._running.pop()
            self._lock.release()

    def _fill_state_dict(self, group: OffloadState, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        self._saving.discard(group)
        indexes = {tensor: index for index, tensor in enumerate(group.tensors)} if group.offloaded else {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter in indexes and state.get(prefix + name) is not parameter:  # with `keep_vars`, it is
                state[prefix + name] = group.host_tensor(indexes[parameter], mapped=True)


def _outside_graphs(hook: Callable[..., Any], group: OffloadState) -> Any:
    return torch.compiler.disable(lambda *args: hook(group, *args))
