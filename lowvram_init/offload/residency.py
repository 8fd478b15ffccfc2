"""Which groups are on the card, and the hooks that fetch the others."""

import functools
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lowvram_init.model.kinds import Kind
from lowvram_init.offload.hooks import outside_graphs
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.state import OffloadState, never_fetched
from lowvram_init.planning.turns import transit_bytes
from lowvram_init.system import device as devices
from lowvram_init.system import host_memory
from lowvram_init.system.shortage import suppress_shortage

_MOST_BORROWED = 2  # an operator may take weights of two groups
_MOST_AHEAD = 16  # groups that the readers are told of
_CACHEABLE = 0.8  # of the available memory: a loop that is a little too large for the page cache never hits it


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
        """Each of `sequences` is one component's groups as they are declared; `looping` ones run again at once.

        `eviction_order` has them all. Those that are evicted may take `host_spare` bytes of the host.
        """
        self.prefetcher = prefetcher
        self.groups = eviction_order
        self._sequences = list(zip(sequences, looping or [False] * len(sequences), strict=True))
        self._host_spare = host_spare
        self.host_guests: Mapping[Any, int] = {}  # what else takes of `host_spare` just now, with its bytes
        self._evicted: list[OffloadState] = []  # planned for the card, and offloaded for now
        self._hooks: dict[OffloadState, list[RemovableHandle]] = {}
        self._next: dict[OffloadState, OffloadState] = {}  # as declared at first, and then as they really ran
        self._last: OffloadState | None = None
        self._sequence_of = {group: index for index, sequence in enumerate(sequences) for group in sequence}
        self._restored: list[OffloadState] = []  # on the card for their component's turn
        self._lock = lock or threading.RLock()
        self._running: list[tuple[int, OffloadState]] = []  # streamed groups whose call is under way, with its thread
        self._borrowed: list[OffloadState] = []  # on the card for a use outside their own call
        self._saving: set[OffloadState] = set()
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

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def is_offloaded(self, group: OffloadState) -> bool:
        """Between turns, wherever it is just now."""
        return group in self._hooks

    def evictable(self) -> Iterator[OffloadState]:
        """In order, as far as the host has room."""
        spare = self.host_spare - sum(self.host_guests.values())
        for group in self.groups:
            if group not in self._hooks and group.host_cost <= spare:
                spare -= group.host_cost
                yield group

    def can_free(self) -> int:
        """The most that `evict` could still free."""
        return sum(group.nbytes for group in (*self._idle_borrowed(), *self.evictable()))

    def evict(self, size: int) -> bool:
        """Free `size` bytes of the card, or as many as possible. Says whether anything moved."""
        if size <= 0 or not self.can_free():
            return False
        size -= sum(group.nbytes for group in self._idle_borrowed())
        self.return_borrowed()
        with torch.inference_mode(False), devices.profiled("evict"):
            try:
                for group in list(self.evictable()):
                    if size <= 0:
                        break
                    group.offload()
                    self._evicted.append(group)
                    size -= group.nbytes
            finally:
                self._rewire()
        return True

    def restore(self) -> None:
        """Restore the planned placement, as far as the card allows."""
        self.end_turn()
        if not self._evicted:
            return
        with torch.inference_mode(False), devices.profiled("restore"):
            try:
                with suppress_shortage():  # another program may have taken some
                    while self._evicted:
                        self._restore(self._evicted[-1], following=self._evicted[-2::-1])
                        self._evicted.pop()
            finally:
                self.prefetcher.close()
                self._rewire()

    def start_turn(self, groups: Sequence[OffloadState], transit: int) -> None:
        """Keep these offloaded `groups` on the card until `end_turn`, and make buffers for the others."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self.prefetcher.resize(transit)
            self._share_page_cache()
            for index, group in enumerate(groups):
                try:
                    group.restore_in(self.prefetcher.bring(group, following=groups[index + 1 :]))
                except BaseException:
                    group.unbind()  # or its buffer would stay on the card, with nobody to free it
                    raise
                self._restored.append(group)

    def end_turn(self) -> None:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            while self._running:  # PyTorch skips a block's last hook after a KeyboardInterrupt.
                self._leave()
            self.return_borrowed()
            while self._restored:
                self._restored[-1].offload()
                self._restored.pop()
            self.prefetcher.close()
            self._last = None

    def _restore(self, group: OffloadState, keep_copy: bool = False, following: Sequence[OffloadState] = ()) -> None:
        group.restore(keep_copy, functools.partial(self.prefetcher.fill, group, following=following))

    def _share_page_cache(self) -> None:
        """Leave to the page cache as many groups as it can keep, and have the others read past it.

        Those that are read in every step come first, and among them those that are the last to be restored.
        """
        in_files = [group for group in self.groups if group.in_files]
        if not in_files:
            return
        in_every_step = {group for sequence, looping in self._sequences if looping for group in sequence}
        room = _CACHEABLE * host_memory.available()
        for group in sorted(in_files, key=lambda group: group not in in_every_step):
            room -= sum(stored.nbytes for stored in group.in_files)
            group.direct = room < 0

    def _borrow(self, group: OffloadState, operator: str) -> bool:
        """Somebody needs a weight's values outside its block's call. It stays until another group is needed."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if operator == "detach" and group in self._saving:  # `state_dict` takes them from the host
                return False
            if group.offloaded:
                self.return_borrowed(keep=_MOST_BORROWED - 1)
                self._restore(group, keep_copy=True)
                self._borrowed.append(group)
            return True

    def _idle_borrowed(self) -> list[OffloadState]:
        running = [group for _, group in self._running]
        return [group for group in self._borrowed if group not in running]

    def return_borrowed(self, keep: int = 0) -> None:
        idle = self._idle_borrowed()
        with torch.inference_mode(False), torch.no_grad():
            for group in idle[: max(0, len(idle) - keep)]:
                group.offload()
                self._borrowed.remove(group)
                self.prefetcher.resize(self.prefetcher.nbytes)  # the buffers may hold its old values

    def _rewire(self) -> None:
        """Hooks exist only on what is offloaded."""
        for group in self.groups:
            if group.offloaded and group not in self._hooks:
                group.on_use = self._borrow
                self._hooks[group] = [handle for module in group.modules for handle in self._hook(group, module)]
            elif not group.offloaded and group not in (*self._borrowed, *self._restored):
                group.on_use = never_fetched
                for handle in self._hooks.pop(group, ()):
                    handle.remove()
        self._share_page_cache()
        self._next = {}
        for sequence, looping in self._sequences:
            streamed = [group for group in sequence if group in self._hooks and group.kind.streams]
            self._next.update(itertools.pairwise(streamed + streamed[:1] if looping else streamed))

    def _hook(self, group: OffloadState, module: nn.Module) -> list[RemovableHandle]:
        saving = [
            module.register_state_dict_pre_hook(lambda *args: self._saving.add(group)),
            module.register_state_dict_post_hook(functools.partial(self._fill_state_dict, group)),
        ]
        if group.kind is Kind.TRUNK:  # for a call outside a request
            return [module.register_forward_pre_hook(outside_graphs(self._call_trunk, group)), *saving]
        # Module hooks run outside `forward`, which is what regional compilation compiles.
        return [
            module.register_forward_pre_hook(outside_graphs(self._enter, group), prepend=True),
            module.register_forward_hook(outside_graphs(self._exit, group), always_call=True),
            *saving,
        ]

    def _call_trunk(self, group: OffloadState, module: nn.Module, args: object) -> None:
        self._borrow(group, "forward")

    def _note_order(self, group: OffloadState) -> None:
        last, self._last = self._last, group
        if last in self._next and last is not group and self._sequence_of[last] == self._sequence_of[group]:
            self._next[last] = group

    def _following(self, group: OffloadState) -> Iterator[OffloadState]:
        """The groups that have to be copied after this one, in order, until the order comes round."""
        seen = {group}
        following = self._next.get(group)
        while following is not None and following not in seen:
            seen.add(following)
            if following.offloaded:
                yield following
            following = self._next.get(following)

    def _prefetch_after(self, group: OffloadState) -> None:
        following = list(itertools.islice(self._following(group), _MOST_AHEAD))
        if following and transit_bytes([following[0].nbytes]) <= self.prefetcher.nbytes:
            self.prefetcher.prefetch(following.pop(0))
        self.prefetcher.readers.read_ahead(following)

    def _enter(self, group: OffloadState, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._lock.acquire()  # until `_exit`: there are only two buffers for all threads
        self._running.append((threading.get_ident(), group))
        if group.kind.streams:
            self._note_order(group)
        if not group.offloaded:
            return None
        with torch.inference_mode(False):
            if group.kind is Kind.TABLE:
                for stored in group.in_files:
                    self.prefetcher.readers.verify(stored)
                group.bind_on_host()
                return tuple(ids.cpu() for ids in args)
            if transit_bytes([group.nbytes]) > self.prefetcher.nbytes:  # outside a request
                self.prefetcher.resize(transit_bytes([group.nbytes]))
            group.bind(self.prefetcher.acquire(group))
            self._prefetch_after(group)
        return None

    def _exit(self, group: OffloadState, module: nn.Module, args: Any, output: Any) -> Any:
        if self._running[-1:] != [(threading.get_ident(), group)]:  # an earlier hook raised
            return None
        is_on_host = group.offloaded and group.kind is Kind.TABLE
        self._leave()
        return output.to(group.device) if is_on_host and output is not None else None

    def _leave(self) -> None:
        """End the call of the group that entered last."""
        _, group = self._running[-1]
        try:
            if group.offloaded:
                group.unbind()
                if group.kind.streams:
                    self.prefetcher.release()
        finally:
            self._running.pop()
            self._lock.release()

    def _fill_state_dict(self, group: OffloadState, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        self._saving.discard(group)
        indexes = {tensor: index for index, tensor in enumerate(group.tensors)} if group.offloaded else {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter in indexes and state.get(prefix + name) is not parameter:  # with `keep_vars`, it is
                state[prefix + name] = group.host_tensor(indexes[parameter], mapped=True)
