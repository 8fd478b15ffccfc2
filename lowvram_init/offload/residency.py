"""Which groups are on the card, and the hooks that fetch the others."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowvram_init.offload.prefetcher import Prefetcher
from lowvram_init.offload.state import OffloadState
from lowvram_init.system import device as devices
from lowvram_init.system.shortage import suppress_shortage


class Residency:
    def __init__(
        self,
        sequences: Sequence[Sequence[OffloadState]],
        eviction_order: Sequence[OffloadState],
        prefetcher: Prefetcher,
        host_spare: int,
        looping: Sequence[bool] = (),
    ) -> None:
        """Each of `sequences` is one component's groups in running order; `looping` ones run again at once.

        `eviction_order` has them all, first to leave first. Those that leave may take `host_spare` bytes of the host.
        """
        self.prefetcher = prefetcher
        self.groups = eviction_order
        self._sequences = list(zip(sequences, looping or [False] * len(sequences), strict=True))
        self._host_spare = host_spare
        self._evicted: list[OffloadState] = []  # planned for the card, and away for now
        self._hooks: dict[OffloadState, list[RemovableHandle]] = {}
        self._next: dict[OffloadState, OffloadState] = {}
        self._rewire()

    def can_free(self) -> int:
        """The most that `evict` could still free."""
        return max(self._gain(count) for count in range(len(self._candidates()) + 1))

    def evict(self, size: int) -> bool:
        """Free `size` bytes of the card, or as many as possible. Says whether anything moved."""
        if size <= 0:
            return False
        goal, candidates = min(size, self.can_free()), self._candidates()
        leaving = candidates[: next(count for count in range(len(candidates) + 1) if self._gain(count) >= goal)]
        with torch.inference_mode(False), devices.profiled("evict"):
            try:
                for group in leaving:
                    group.offload()
                    self._evicted.append(group)
            finally:
                self._rewire()
        return bool(leaving)

    @property
    def evicted_bytes(self) -> int:
        return sum(group.nbytes for group in self._evicted)

    def restore(self) -> None:
        """Restore the planned placement, as far as the card allows."""
        if not self._evicted:
            return
        with torch.inference_mode(False), devices.profiled("restore"):
            self.suspend()  # the last blocks need the buffers' memory
            returned = []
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
            self._rewire()

    def _candidates(self) -> list[OffloadState]:
        spare, found = self._host_spare - sum(group.host_cost for group in self._evicted), []
        for group in self.groups:
            if not group.offloaded and group.host_cost <= spare:
                spare -= group.host_cost
                found.append(group)
        return found

    def _gain(self, count: int) -> int:
        leaving = self._candidates()[:count]
        growth = max(0, 2 * _buffer_size(leaving) - self.prefetcher.nbytes)
        return sum(group.nbytes for group in leaving) - growth

    def _rewire(self) -> None:
        """Hooks exist only on what is offloaded."""
        for group in self.groups:
            if group.offloaded and group not in self._hooks:
                self._hooks[group] = [handle for module in group.modules for handle in self._hook(group, module)]
            elif not group.offloaded:
                for handle in self._hooks.pop(group, ()):
                    handle.remove()
        self._next = {}
        for sequence, looping in self._sequences:
            streamed = [group for group in sequence if group.offloaded and not group.is_table]
            self._next.update(zip(streamed, streamed[1:] + (streamed[:1] if looping else []), strict=False))
        self.resume()

    def suspend(self) -> None:
        self.prefetcher.resize(0)

    def resume(self) -> None:
        self.prefetcher.resize(_buffer_size([group for group in self.groups if group.offloaded]))

    def _hook(self, group: OffloadState, module: nn.Module) -> list[RemovableHandle]:
        # Module hooks run outside `forward`, which is what regional compilation compiles.
        before, after = (_look_up_on_host, _return_to_card) if group.is_table else (self._enter, self._exit)
        return [
            module.register_forward_pre_hook(_outside_graphs(before, group), prepend=True),
            module.register_forward_hook(_outside_graphs(after, group), always_call=True),
            module.register_state_dict_post_hook(functools.partial(_fill_state_dict, group)),
        ]

    def _enter(self, group: OffloadState, module: nn.Module, args: Any) -> None:
        with torch.inference_mode(False):
            group.bind(self.prefetcher.acquire(group))
            if group in self._next and self._next[group].pinned:
                self.prefetcher.prefetch(self._next[group])

    def _exit(self, group: OffloadState, module: nn.Module, args: Any, output: Any) -> None:
        group.unbind()
        self.prefetcher.release()
        # Staging pageable memory holds up the host, so it waits until this block's kernels are queued.
        if group in self._next and output is not None:
            with torch.inference_mode(False):
                self.prefetcher.prefetch(self._next[group])


def _buffer_size(groups: Sequence[OffloadState]) -> int:
    return max((group.nbytes for group in groups if not group.is_table), default=0)


def _outside_graphs(hook: Any, group: OffloadState) -> Any:
    return torch.compiler.disable(lambda *args: hook(group, *args))


def _look_up_on_host(group: OffloadState, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        group.tensors[0].data = group.host_tensors()[0]
    return tuple(ids.cpu() for ids in args)


def _return_to_card(group: OffloadState, module: nn.Module, args: Any, output: Tensor | None) -> Tensor | None:
    group.unbind()
    return None if output is None else output.to(group.device)


def _fill_state_dict(group: OffloadState, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Or saving a streamed model would write empty tensors."""
    values = dict(zip(group.tensors, group.host_tensors(), strict=True))
    for name, parameter in module.named_parameters():
        if parameter in values:
            state[prefix + name] = values[parameter]
