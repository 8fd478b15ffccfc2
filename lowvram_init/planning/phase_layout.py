"""Components run one after another. This is what each needs on the card, for the planner and for a running request."""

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
    writes_text: bool = False


class ComponentPhase(NamedTuple):
    """Components that run together: an encoder, a VAE, or one main DiT with those that run beside it."""

    phase: Phase
    components: frozenset[str]


def find_phases(items: Iterable[GroupSize]) -> list[ComponentPhase]:
    parts = {item.component: item for item in items if item.role in _PHASES}
    beside = frozenset(name for name, item in parts.items() if item.role is Role.DIT and item.runs_beside)
    phases = []
    for name, item in parts.items():
        if item.role is not Role.DIT:
            phases.append(ComponentPhase(_PHASES[item.role], frozenset([name])))
        elif name not in beside:
            phases.append(ComponentPhase(Phase.DENOISE, beside | {name}))
    if beside and not any(running.phase is Phase.DENOISE for running in phases):
        phases.append(ComponentPhase(Phase.DENOISE, beside))
    return phases


def transit_bytes(streamed: Iterable[int]) -> int:
    """Two buffers: one for the group that runs, one for the next."""
    return 2 * max(streamed, default=0)


def weights_by_offload(
    phases: Sequence[ComponentPhase], offloaded: Iterable[GroupSize], order: Iterable[GroupSize]
) -> Iterator[PhaseBytes]:
    """What each phase must bring to the card, less what offloading has freed: at first, and after each of `order`."""
    non_blocks, largest = dict.fromkeys(phases, 0), dict.fromkeys(phases, 0)

    def leave(item: GroupSize) -> None:
        for running in phases:
            if item.component in running.components and item.kind is Kind.NON_BLOCK:
                non_blocks[running] += item.nbytes
            elif item.component in running.components and item.kind.streams:
                largest[running] = max(largest[running], item.nbytes)

    def weights(freed: int) -> PhaseBytes:
        most = [0] * len(Phase)
        for running in phases:
            most[running.phase] = max(most[running.phase], non_blocks[running] + transit_bytes([largest[running]]))
        return PhaseBytes(*(size - freed for size in most))

    for item in offloaded:
        leave(item)
    freed = 0
    yield weights(freed)
    for item in order:
        leave(item)
        freed += item.nbytes
        yield weights(freed)


class PhaseLayout(NamedTuple):
    """What one phase does with its offloaded groups."""

    onloaded: list[GroupSize]  # on the card for the whole phase
    streamed: list[GroupSize]

    @property
    def transit(self) -> int:
        return transit_bytes(item.nbytes for item in self.streamed)

    @property
    def streamed_bytes(self) -> int:
        return sum(item.nbytes for item in self.streamed)

    @property
    def nbytes(self) -> int:
        return self.transit + sum(item.nbytes for item in self.onloaded)


def lay_out(running: ComponentPhase, offloaded: Sequence[GroupSize], room: int) -> PhaseLayout:
    """Non-block layers are onloaded whatever the `room`. So are the blocks that fit it, if they run more than once.

    An encoder's run once, unless it writes text. `offloaded` is in the order of offloading.
    """
    own = [item for item in reversed(offloaded) if item.component in running.components]
    onloaded = [item for item in own if item.kind is Kind.NON_BLOCK]
    blocks = [item for item in own if item.kind.streams]
    if running.phase is Phase.ENCODE and not any(item.writes_text for item in blocks):
        return PhaseLayout(onloaded, blocks)
    if sum(item.nbytes for item in (*onloaded, *blocks)) <= room:
        return PhaseLayout(onloaded + blocks, [])
    room -= PhaseLayout(onloaded, blocks).nbytes
    streamed = []
    for item in blocks:
        if item.nbytes <= room:
            room -= item.nbytes
            onloaded.append(item)
        else:
            streamed.append(item)
    return PhaseLayout(onloaded, streamed)
