"""What a memory saver says of itself, and which ones a request gets. The planner and the retry loop walk one list."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from lowvram_init.planning.activations import Activations
from lowvram_init.planning.request import Phase, PhaseBytes, Request


class Effect(enum.IntEnum):
    """What a saver does to the image, mildest first."""

    NONE = 0
    ROUNDING = 1  # the same arithmetic, in matmuls of other shapes
    PIXELS = 2


_EFFECTS = {
    Effect.NONE: ".",
    Effect.ROUNDING: ", which can change pixels by rounding.",
    Effect.PIXELS: ", which changes pixels slightly.",
}


@dataclass(frozen=True, kw_only=True)
class Saver(abc.ABC):
    """A way to run one request in less card memory, at one strength.

    This half is arithmetic: `reduced` says what a request needs with the saver, which lets the planner choose among
    savers with no model at hand. Savers of one name are strengths of each other, and a request has at most one of
    them. The fields are plain values, so that an inventory can store them.
    """

    name: ClassVar[str]
    effect: ClassVar[Effect]
    phase: ClassVar[Phase]  # in which running out of memory calls for it
    repeats_work: ClassVar[bool] = False  # It is slower, and so comes after the others of its effect.
    needs_whole_blocks: ClassVar[bool] = False  # It calls a block's layers many times, and each call would stream them.
    always_on: bool = False  # the user has turned it on for every request

    @abc.abstractmethod
    def reduced(self, activations: Activations, request: Request) -> Activations:
        """What the request needs of the card with it, given what it needs without."""

    @abc.abstractmethod
    def describe(self, request: Request) -> str:
        """For the plan and the log: a sentence with no full stop."""

    def can_help(self, activations: Activations, request: Request) -> bool:
        """Whether it would act on this request at all."""
        return True

    def host_bytes(self, activations: Activations) -> int:
        """What it moves off the card. Whatever the host has no room for goes to a temporary file."""
        return 0

    def sentence(self, request: Request) -> str:
        return self.describe(request) + _EFFECTS[self.effect]


S = TypeVar("S", bound=Saver)


def reduced(activations: Activations, request: Request, savers: Sequence[Saver]) -> Activations:
    for saver in savers:
        activations = saver.reduced(activations, request)
    return activations


def choose(savers: Sequence[S], activations: Activations, request: Request, room: PhaseBytes) -> tuple[S, ...]:
    """The mildest set with which each phase fits its `room`, or else the set that comes nearest."""

    def excess(chosen: Sequence[S]) -> int:
        needs = reduced(activations, request, chosen).phases
        return sum(max(0, need - most) for need, most in zip(needs, room, strict=True))

    chosen = tuple(saver for saver in savers if saver.always_on)
    left = excess(chosen)
    for saver in _ladder(savers, activations, request):
        more = _with(chosen, saver)
        after = excess(more) if left else 0
        if after < left:
            chosen, left = more, after
    if left:
        return chosen
    for saver in chosen:  # a later one may have made it needless
        milder = [_with(chosen, level) for level in savers[: savers.index(saver)] if level.name == saver.name]
        if not any(level.always_on for level in savers if level.name == saver.name):
            milder.insert(0, tuple(other for other in chosen if other is not saver))
        chosen = next((option for option in milder if not excess(option)), chosen)
    return chosen


def stronger(
    chosen: Sequence[S], savers: Sequence[S], activations: Activations, request: Request, phase: Phase
) -> tuple[S, ...] | None:
    """The set to try after `chosen` has run short in `phase`."""
    reached = {saver.name: savers.index(saver) for saver in chosen}
    left = [s for s in _ladder(savers, activations, request) if savers.index(s) > reached.get(s.name, -1)]
    left = [saver for saver in left if saver.phase is phase]
    if not left:
        return None
    if left[0].effect is Effect.NONE:  # at full strength at once: each try costs more than it does
        return _with(chosen, [saver for saver in left if saver.name == left[0].name][-1])
    return _with(chosen, left[0])


def _ladder(savers: Sequence[S], activations: Activations, request: Request) -> list[S]:
    """Exact savers come first, and each saver's strengths stay in their order."""
    useful = (saver for saver in savers if not saver.always_on and saver.can_help(activations, request))
    return sorted(useful, key=lambda saver: (saver.effect, saver.repeats_work))


def _with(chosen: Sequence[S], saver: S) -> tuple[S, ...]:
    """In place of any other strength of it."""
    others = [other for other in chosen if other.name != saver.name]
    return tuple(sorted([*others, saver], key=lambda one: (one.effect, one.name)))
