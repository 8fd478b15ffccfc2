"""Which parcels are on the card, and the hooks that fetch the others."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowvram_init import device as devices
from lowvram_init.residency.conveyor import Conveyor
from lowvram_init.residency.parcel import Parcel
from lowvram_init.shortage import suppress_shortage


class Residency:
    def __init__(
        self,
        sequences: Sequence[Sequence[Parcel]],
        yielding: Sequence[Parcel],
        conveyor: Conveyor,
        host_spare: int,
        looping: Sequence[bool] = (),
    ) -> None:
        """Each of `sequences` is one component's parcels in running order; `looping` ones run again at once.

        `yielding` has them all, first to leave first. Those that leave may take `host_spare` bytes of the host.
        """
        self.conveyor = conveyor
        self.parcels = yielding
        self._sequences = list(zip(sequences, looping or [False] * len(sequences), strict=True))
        self._host_spare = host_spare
        self._visitors: list[Parcel] = []  # planned for the card, and away for now
        self._hooks: dict[Parcel, list[RemovableHandle]] = {}
        self._next: dict[Parcel, Parcel] = {}
        self._rewire()

    def can_free(self) -> int:
        """The most that `give_way` could still free."""
        return max(self._gain(count) for count in range(len(self._candidates()) + 1))

    def give_way(self, size: int) -> bool:
        """Free `size` bytes of the card, or as many as possible. Says whether anything moved."""
        if size <= 0:
            return False
        goal, candidates = min(size, self.can_free()), self._candidates()
        leaving = candidates[: next(count for count in range(len(candidates) + 1) if self._gain(count) >= goal)]
        with torch.inference_mode(False), devices.profiled("evict"):
            try:
                for parcel in leaving:
                    parcel.leave()
                    self._visitors.append(parcel)
            finally:
                self._rewire()
        return bool(leaving)

    @property
    def evicted_bytes(self) -> int:
        return sum(parcel.nbytes for parcel in self._visitors)

    def come_back(self) -> None:
        """Restore the planned placement, as far as the card allows."""
        if not self._visitors:
            return
        with torch.inference_mode(False), devices.profiled("restore"):
            self.suspend()  # the last blocks need the buffers' memory
            returned = []
            with suppress_shortage():  # another program may have taken some
                while self._visitors:
                    self._visitors[-1].come_back()
                    returned.append(self._visitors.pop())
            while returned:
                with suppress_shortage():
                    self.resume()
                    break
                returned[-1].leave()  # those that stay away need the buffers again
                self._visitors.append(returned.pop())
            self._rewire()

    def _candidates(self) -> list[Parcel]:
        spare, found = self._host_spare - sum(parcel.host_cost for parcel in self._visitors), []
        for parcel in self.parcels:
            if not parcel.away and parcel.host_cost <= spare:
                spare -= parcel.host_cost
                found.append(parcel)
        return found

    def _gain(self, count: int) -> int:
        leaving = self._candidates()[:count]
        growth = max(0, 2 * _buffer_size(leaving) - self.conveyor.nbytes)
        return sum(parcel.nbytes for parcel in leaving) - growth

    def _rewire(self) -> None:
        """Hooks exist only on what is away."""
        for parcel in self.parcels:
            if parcel.away and parcel not in self._hooks:
                self._hooks[parcel] = [handle for module in parcel.modules for handle in self._hook(parcel, module)]
            elif not parcel.away:
                for handle in self._hooks.pop(parcel, ()):
                    handle.remove()
        self._next = {}
        for sequence, looping in self._sequences:
            streamed = [parcel for parcel in sequence if parcel.away and not parcel.is_table]
            self._next.update(zip(streamed, streamed[1:] + (streamed[:1] if looping else []), strict=False))
        self.resume()

    def suspend(self) -> None:
        self.conveyor.resize(0)

    def resume(self) -> None:
        self.conveyor.resize(_buffer_size([parcel for parcel in self.parcels if parcel.away]))

    def _hook(self, parcel: Parcel, module: nn.Module) -> list[RemovableHandle]:
        # Module hooks run outside `forward`, which is what regional compilation compiles.
        before, after = (_look_up_on_host, _return_to_card) if parcel.is_table else (self._enter, self._exit)
        return [
            module.register_forward_pre_hook(_outside_graphs(before, parcel), prepend=True),
            module.register_forward_hook(_outside_graphs(after, parcel), always_call=True),
            module.register_state_dict_post_hook(functools.partial(_fill_state_dict, parcel)),
        ]

    def _enter(self, parcel: Parcel, module: nn.Module, args: Any) -> None:
        with torch.inference_mode(False):
            parcel.bind(self.conveyor.acquire(parcel))
            if parcel in self._next and self._next[parcel].pinned:
                self.conveyor.prefetch(self._next[parcel])

    def _exit(self, parcel: Parcel, module: nn.Module, args: Any, output: Any) -> None:
        parcel.unbind()
        self.conveyor.release()
        # Staging pageable memory holds up the host, so it waits until this block's kernels are queued.
        if parcel in self._next and output is not None:
            with torch.inference_mode(False):
                self.conveyor.prefetch(self._next[parcel])


def _buffer_size(parcels: Sequence[Parcel]) -> int:
    return max((parcel.nbytes for parcel in parcels if not parcel.is_table), default=0)


def _outside_graphs(hook: Any, parcel: Parcel) -> Any:
    return torch.compiler.disable(lambda *args: hook(parcel, *args))


def _look_up_on_host(parcel: Parcel, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        parcel.tensors[0].data = parcel.host_tensors()[0]
    return tuple(ids.cpu() for ids in args)


def _return_to_card(parcel: Parcel, module: nn.Module, args: Any, output: Tensor | None) -> Tensor | None:
    parcel.unbind()
    return None if output is None else output.to(parcel.device)


def _fill_state_dict(parcel: Parcel, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Or saving a streamed model would write empty tensors."""
    values = dict(zip(parcel.tensors, parcel.host_tensors(), strict=True))
    for name, parameter in module.named_parameters():
        if parameter in values:
            state[prefix + name] = values[parameter]
