"""Components take turns on the card. This is what each turn needs there, for the planner and for a running request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.request import Phase, PhaseBytes

_PHASES = {Role.ENCODER: Phase.ENCODE, Role.DIT: Phase.DENOISE, Role.VAE: Phase.DECODE}


@dataclass(frozen=True, eq=False)
class GroupSize:
    """A group, as the plan sees it."""

    component: str
    role: Role
    kind: Kind
    nbytes: int
    mappable: int = 0
    best_mapped: bool = False
    format: str = ""
    quantized: bool = False
    runs_beside: bool = False


class Turn(NamedTuple):
    """Components that run together: an encoder, a VAE, or one main DiT with those that run beside it."""

    phase: Phase
    components: frozenset[str]


def find_turns(items: Iterable[GroupSize]) -> list[Turn]:
    parts = {item.component: item for item in items if item.role in _PHASES}
    beside = frozenset(name for name, item in parts.items() if item.role is Role.DIT and item.runs_beside)
    turns = []
    for name, item in parts.items():
        if item.role is not Role.DIT:
            turns.append(Turn(_PHASES[item.role], frozenset([name])))
        elif name not in beside:
            turns.append(Turn(Phase.DENOISE, beside | {name}))
    if beside and not any(turn.phase is Phase.DENOISE for turn in turns):
        turns.append(Turn(Phase.DENOISE, beside))
    return turns


def transit_bytes(streamed: Iterable[int]) -> int:
    """Two buffers: one for the group that runs, one for the next."""
    return 2 * max(streamed, default=0)


def weights_by_eviction(
    turns: Sequence[Turn], offloaded: Iterable[GroupSize], order: Iterable[GroupSize]
) -> Iterator[PhaseBytes]:
    """What each phase must bring to the card, less what evicting has freed: at first, and after each of `order`."""
    trunks, largest = dict.fromkeys(turns, 0), dict.fromkeys(turns, 0)

    def leave(item: GroupSize) -> None:
        for turn in turns:
            if item.component in turn.components and item.kind is Kind.TRUNK:
                trunks[turn] += item.nbytes
            elif item.component in turn.components and item.kind.streams:
                largest[turn] = max(largest[turn], item.nbytes)

    def weights(freed: int) -> PhaseBytes:
        most = [0] * len(Phase)
        for turn in turns:
            most[turn.phase] = max(most[turn.phase], trunks[turn] + transit_bytes([largest[turn]]))
        return PhaseBytes(*(size - freed for size in most))

    for item in offloaded:
        leave(item)
    freed = 0
    yield weights(freed)
    for item in order:
        leave(item)
        freed += item.nbytes
        yield weights(freed)


class TurnLayout(NamedTuple):
    """What one turn does with its offloaded groups."""

    restored: list[GroupSize]  # on the card for the whole turn
    streamed: list[GroupSize]

    @property
    def transit(self) -> int:
        return transit_bytes(item.nbytes for item in self.streamed)

    @property
    def streamed_bytes(self) -> int:
        return sum(item.nbytes for item in self.streamed)

    @property
    def nbytes(self) -> int:
        return self.transit + sum(item.nbytes for item in self.restored)


def lay_out(turn: Turn, offloaded: Sequence[GroupSize], room: int) -> TurnLayout:
    """Trunks are restored whatever the `room`. So are the blocks that fit it, if they run more than once.

    `offloaded` is in the order of eviction.
    """
    own = [item for item in reversed(offloaded) if item.component in turn.components]
    restored = [item for item in own if item.kind is Kind.TRUNK]
    blocks = [item for item in own if item.kind.streams]
    if turn.phase is not Phase.DENOISE:
        return TurnLayout(restored, blocks)
    if sum(item.nbytes for item in (*restored, *blocks)) <= room:
        return TurnLayout(restored + blocks, [])
    room -= TurnLayout(restored, blocks).nbytes
    streamed = []
    for item in blocks:
        if item.nbytes <= room:
            room -= item.nbytes
            restored.append(item)
        else:
            streamed.append(item)
    return TurnLayout(restored, streamed)
