"""Tell whether a failed call has left its arguments as they were, and rewind the random generators."""

import enum
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lowvram_init.system.device import CPU

_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device)
# Summing integers takes a copy in int64. Only attention masks are larger than this, and those are only read.
_MOST_INTEGERS = 1 << 16


class CallSnapshot:
    """A call's arguments and the random generators, as they were before the call.

    It copies no tensor. An ordinary one is known by its version counter, which every in-place operator raises. One that
    was made in inference mode has no counter, so the card sums it, and the sums are read only after a failure.
    """

    def __init__(self, arguments: object, device: torch.device) -> None:
        self._arguments, self._device = arguments, device
        leaves = list(_leaves(arguments))
        self._marks, self._sums = _marks(leaves), _sums(leaves)
        generators = [torch.default_generator, *(leaf for leaf in leaves if isinstance(leaf, torch.Generator))]
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self._card_generator = None if device == CPU else torch.get_device_module(device).get_rng_state(device)
        # A change inside any other object would not show.
        self.sees_everything = all(isinstance(leaf, (Tensor, torch.Generator, *_PLAIN)) for leaf in leaves)

    def is_unchanged(self) -> bool:
        leaves = list(_leaves(self._arguments))
        return _marks(leaves) == self._marks and all(map(torch.equal, _sums(leaves), self._sums))

    def rewind(self) -> None:
        if self._card_generator is not None:
            torch.get_device_module(self._device).set_rng_state(self._card_generator, self._device)
        for generator, state in self._generators:
            generator.set_state(state)


def _leaves(value: object) -> Iterator[object]:
    """With each container's length and keys, so that a change of structure shows."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        yield len(value)
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _marks(leaves: list[object]) -> list[object]:
    marks: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            marks.append((id(leaf), leaf.shape, None if leaf.is_inference() else leaf._version))
        else:
            marks.append(leaf if isinstance(leaf, _PLAIN) else id(leaf))
    return marks


def _sums(leaves: list[object]) -> list[Tensor]:
    sums = []
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or not leaf.is_inference():
            continue
        if leaf.is_floating_point() and leaf.element_size() > 1:
            sums.append(leaf.sum(dtype=torch.float32))
        elif not leaf.is_floating_point() and leaf.numel() <= _MOST_INTEGERS:
            sums.append(leaf.sum())
    return sums
