"""Which of a pipeline's groups are on the card, and streaming the others."""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from lowvram_init.errors import UnsupportedError
from lowvram_init.model.kinds import Kind
from lowvram_init.offload.call_wrappers import outside_graphs, remove_streaming_wrapper, set_streaming_wrapper
from lowvram_init.offload.host_layers import call_from_host
from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.state import OffloadGroup, State, never_fetched
from lowvram_init.planning.phase_layout import transit_bytes
from lowvram_init.system import device as devices
from lowvram_init.system import host_memory
from lowvram_init.system.out_of_memory import suppress_out_of_memory

_MOST_FETCHED = 2  # An operator may take weights of two groups.
_MOST_AHEAD = 16  # The readers are told of this many groups.
_CACHEABLE = 0.8  # of the available memory: a loop that is a little too large for the page cache never hits it


class Residency:
    """Moves one pipeline's groups between their states.

    `offload` takes resident groups off the card for a large request, and `onload` returns to the load's placement.
    `start_phase` onloads groups until `end_phase`. Any other group that is not resident is streamed: a wrapper around
    its module's call takes the lock, points its parameters into a prefetch buffer, and starts to copy the next group.
    """

    def __init__(
        self,
        sequences: Sequence[Sequence[OffloadGroup]],
        offload_order: Sequence[OffloadGroup],
        prefetcher: Prefetcher,
        host_spare: int,
        looping: Sequence[bool] = (),
        lock: "threading.RLock | None" = None,
    ) -> None:
        """Each of `sequences` is one component's groups as they are declared; `looping` ones run again at once.

        `offload_order` has them all. Those that are resident now may take `host_spare` bytes of the host later.
        """
        self.prefetcher = prefetcher
        self.groups = offload_order
        self.host_allocations: Mapping[Any, int] = {}  # what else takes of `host_spare` just now, with its bytes
        self.host_taken = 0  # of `host_spare`, by a request's adapters
        self._planned_resident = self._in(State.RESIDENT)
        self._host_spare = host_spare
        self._sequences = list(zip(sequences, looping or [False] * len(sequences), strict=True))
        self._sequence_of = {group: index for index, sequence in enumerate(sequences) for group in sequence}
        self._next: dict[OffloadGroup, OffloadGroup] = {}  # as declared at first, and then as they really ran
        self._last: OffloadGroup | None = None
        self._lock = lock or threading.RLock()
        self._hooks: dict[OffloadGroup, contextlib.ExitStack] = {}
        self._running: list[nn.Module] = []  # Their calls are under way, so their blocks must not move.
        self._fetched_at: dict[OffloadGroup, int] = {}
        self._clock = itertools.count()
        self._saving: set[OffloadGroup] = set()
        self._update_hooks()

    def _in(self, *states: State) -> list[OffloadGroup]:
        return [group for group in self.groups if group.state in states]

    def _idle(self, *states: State) -> list[OffloadGroup]:
        """Non-block layers may move in the middle of their component's call, since each phase starts with them."""
        running = set(self._running)
        return [
            group for group in self._in(*states) if group.kind is Kind.NON_BLOCK or running.isdisjoint(group.modules)
        ]

    def _displaced(self) -> list[OffloadGroup]:
        """Those that the load placed on the card, and that are not resident now."""
        return [group for group in self._planned_resident if group.state is not State.RESIDENT]

    @property
    def card_bytes(self) -> int:
        return self.prefetcher.nbytes + sum(group.nbytes for group in self.groups if not group.offloaded)

    @property
    def host_spare(self) -> int:
        return self._host_spare - self.host_taken - sum(group.host_cost for group in self._displaced())

    @property
    def displaced_bytes(self) -> int:
        return sum(group.nbytes for group in self._displaced())

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def offloadable(self, host: int = sys.maxsize) -> Iterator[OffloadGroup]:
        """The resident groups, in order, as far as they fit the host's budget, and `host` bytes."""
        spare = max(0, min(host, self.host_spare - sum(self.host_allocations.values())))
        for group in self._idle(State.RESIDENT):
            if group.host_cost <= spare:
                spare -= group.host_cost
                yield group

    def offloadable_bytes(self) -> int:
        return sum(group.nbytes for group in (*self._idle(State.FETCHED), *self.offloadable()))

    def offload(self, size: int, host: int = sys.maxsize) -> bool:
        """Free `size` bytes of the card, or as many as possible. Says whether anything moved."""
        if size <= 0 or not self.offloadable_bytes():
            return False
        with self._lock, devices.profiled("offload"):
            try:
                size -= self._offload_fetched()
                for group in list(self.offloadable(host)):
                    if size <= 0:
                        break
                    group.offload()
                    size -= group.nbytes
            finally:
                self._update_hooks()
        return True

    def onload(self) -> None:
        """Return to the load's placement, as far as the card allows: another program may have taken some of it."""
        self.end_phase()
        groups = self._displaced()[::-1]
        if not groups:
            return
        with self._lock, devices.profiled("onload"):
            try:
                with suppress_out_of_memory():
                    for index, group in enumerate(groups):
                        following = groups[index + 1 :]
                        group.make_resident(functools.partial(self.prefetcher.fill, group, following=following))
            finally:
                self.prefetcher.close()
                self._update_hooks()

    def start_phase(self, groups: Sequence[OffloadGroup], transit: int) -> None:
        """Onload these `groups` until `end_phase`, and make buffers of `transit` bytes for the others."""
        groups = [group for group in groups if group.state is State.OFFLOADED]
        with self._lock, torch.inference_mode(False):
            self.prefetcher.resize(transit)
            self._share_page_cache()
            for index, group in enumerate(groups):
                group.onload(self.prefetcher.onload(group, following=groups[index + 1 :]))

    def end_phase(self) -> None:
        with self._lock:
            # A group is idle and streamed only where a signal came between two lines of its wrapper.
            for group in self._idle(State.ONLOADED, State.FETCHED, State.STREAMED):
                group.offload()
            self.prefetcher.close()
            self._last = None

    @contextlib.contextmanager
    def running(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Inside, the blocks of these modules stay where they are, and no other thread streams."""
        with self._lock:
            before = self._running
            try:
                self._running = [*before, *modules]
                yield
            finally:
                self._running = before

    def _call(self, group: OffloadGroup, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.running(group.modules):
            if group.kind.streams:
                self._note_order(group)
            if group.state is not State.OFFLOADED:
                return call(*args, **kwargs)
            with self._streamed(group), _refusing_backward(group):
                if group.kind is Kind.TABLE:
                    return call_from_host(group, call, args, kwargs)
                return call(*args, **kwargs)

    @contextlib.contextmanager
    def _streamed(self, group: OffloadGroup) -> Iterator[None]:
        try:
            with torch.inference_mode(False):
                self._start_streaming(group)
            yield
        finally:
            if group.kind.streams:
                self.prefetcher.release()
            if group.state is State.STREAMED:
                group.offload()

    def _start_streaming(self, group: OffloadGroup) -> None:
        if group.kind is Kind.TABLE:
            for stored in group.in_files:
                self.prefetcher.readers.verify(stored)
            group.stream(None)
            return
        if transit_bytes([group.nbytes]) > self.prefetcher.nbytes:  # No phase has made the buffers.
            self.prefetcher.resize(transit_bytes([group.nbytes]))
        group.stream(self.prefetcher.acquire(group))
        following = list(itertools.islice(self._following(group), _MOST_AHEAD))
        if following and transit_bytes([following[0].nbytes]) <= self.prefetcher.nbytes:
            self.prefetcher.prefetch(following.pop(0))
        self.prefetcher.readers.read_ahead(following)

    def _note_order(self, group: OffloadGroup) -> None:
        last, self._last = self._last, group
        if last in self._next and last is not group and self._sequence_of[last] == self._sequence_of[group]:
            self._next[last] = group

    def _following(self, group: OffloadGroup) -> Iterator[OffloadGroup]:
        """The groups that have to be copied after this one, in order, until the order comes round."""
        seen = {group}
        following = self._next.get(group)
        while following is not None and following not in seen:
            seen.add(following)
            if following.offloaded:
                yield following
            following = self._next.get(following)

    def _fetch(self, group: OffloadGroup, operator: str) -> bool:
        """Code needs a weight's values outside its block's call. The group stays until others are needed."""
        with self._lock, torch.inference_mode(False):
            if operator == "detach" and group in self._saving:  # `state_dict` takes them from the host.
                return False
            if group.state is State.OFFLOADED:
                self._offload_fetched(keep=_MOST_FETCHED - 1)
                self._fetched_at[group] = next(self._clock)
                group.fetch(functools.partial(self.prefetcher.fill, group))
            return True

    def _offload_fetched(self, keep: int = 0) -> int:
        """All but the latest `keep`. Gives the bytes that this frees."""
        groups = sorted(self._idle(State.FETCHED), key=self._fetched_at.__getitem__, reverse=True)[keep:]
        for group in groups:
            group.offload()
            self.prefetcher.resize(self.prefetcher.nbytes)  # The buffers may hold its old values.
        return sum(group.nbytes for group in groups)

    def _share_page_cache(self) -> None:
        """Leave to the page cache as many groups as it can keep, and have the others read past it.

        Those that are read in every step come first, and among them those that are the last to be onloaded.
        """
        in_files = [group for group in self.groups if group.in_files]
        if not in_files:
            return
        in_every_step = {group for sequence, looping in self._sequences if looping for group in sequence}
        cacheable = _CACHEABLE * host_memory.available()
        for group in sorted(in_files, key=lambda group: group not in in_every_step):
            cacheable -= sum(stored.nbytes for stored in group.in_files)
            group.direct = cacheable < 0

    def _update_hooks(self) -> None:
        """A resident group has none."""
        for group in self.groups:
            if group.state is State.RESIDENT and group in self._hooks:
                self._hooks.pop(group).close()
            elif group.state is not State.RESIDENT and group not in self._hooks:
                self._hooks[group] = self._hook(group)
        self._share_page_cache()
        self._next = {}
        for sequence, looping in self._sequences:
            streamed = [group for group in sequence if group in self._hooks and group.kind.streams]
            self._next.update(itertools.pairwise(streamed + streamed[:1] if looping else streamed))

    def _hook(self, group: OffloadGroup) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        group.on_use = self._fetch
        undo.callback(setattr, group, "on_use", never_fetched)
        for module in group.modules:
            undo.enter_context(module.register_state_dict_pre_hook(lambda *args: self._saving.add(group)))
            undo.enter_context(module.register_state_dict_post_hook(functools.partial(self._fill_state_dict, group)))
            if group.kind is Kind.NON_BLOCK:  # This is for a call outside a request.
                undo.enter_context(module.register_forward_pre_hook(outside_graphs(self._before_component, group)))
            else:
                set_streaming_wrapper(module, functools.partial(self._call, group))
                undo.callback(remove_streaming_wrapper, module)
        return undo

    def _before_component(self, group: OffloadGroup, module: nn.Module, args: object) -> None:
        self._fetch(group, "forward")

    def _fill_state_dict(self, group: OffloadGroup, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        self._saving.discard(group)
        group.host_version += 1  # The caller may write to what it gets.
        indexes = {tensor: index for index, tensor in enumerate(group.tensors)} if group.offloaded else {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter in indexes and state.get(prefix + name) is not parameter:  # With `keep_vars`, it is.
                state[prefix + name] = group.host_tensor(indexes[parameter], mapped=True)


def _refusing_backward(group: OffloadGroup) -> contextlib.AbstractContextManager[object]:
    """By the time of a backward pass, the buffer holds another block. A forward pass alone is fine."""
    if not torch.is_grad_enabled():
        return contextlib.nullcontext()

    def refuse(saved: object) -> NoReturn:
        raise UnsupportedError(
            f"A gradient cannot be taken through {group.name}, which is streamed to the card. Give the pipeline enough "
            "vram to keep that component on the card, or quantize the others."
        )

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse)
