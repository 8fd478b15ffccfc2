"""The ways to divide the weights between the card and the host."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.request import PhaseBytes
from lowvram_init.planning.turns import GroupSize, find_turns, weights_by_eviction


class Mode(enum.Enum):
    """How much of the card the weights may take. vLLM-Omni's two flags are presets that take less than fits."""

    FIT = "fit"  # as much as fits, and the rest is streamed
    WHOLE = "whole"  # everything is on the device
    CPU_OFFLOAD = "--enable-cpu-offload"  # an encoder or a DiT is on the card only while it runs
    LAYERWISE_OFFLOAD = "--enable-layerwise-offload"  # every block is streamed

    @property
    def is_preset(self) -> bool:
        return self in (Mode.CPU_OFFLOAD, Mode.LAYERWISE_OFFLOAD)


class Layout(NamedTuple):
    """One such way."""

    order: Sequence[GroupSize]
    evicted: int  # this many of `order` are off the card between requests
    weights: PhaseBytes  # the least that each phase then has on the card

    @property
    def offloaded(self) -> Sequence[GroupSize]:
        return self.order[: self.evicted]


def by_component(items: Iterable[GroupSize]) -> list[int]:
    totals = {"": 0}
    for item in items:
        totals[item.component] = totals.get(item.component, 0) + item.nbytes
    return list(totals.values())


def find_layouts(items: Sequence[GroupSize], mode: Mode) -> list[list[Layout]]:
    """One list for each order of eviction, with the fullest card first."""
    total = sum(item.nbytes for item in items)
    if mode is Mode.WHOLE:
        return [[Layout([], 0, PhaseBytes(total, total, total))]]
    turns = find_turns(items)

    def along(order: Sequence[GroupSize]) -> list[Layout]:
        changes = enumerate(weights_by_eviction(turns, (), order))
        return [Layout(order, count, PhaseBytes(*(total + size for size in sizes))) for count, sizes in changes]

    once, steps, idle, last = _tiers(items)
    if mode.is_preset:
        trunks = sorted(idle + last, key=lambda item: item.role is Role.VAE)
        always_off = once + steps + [t for t in trunks if mode is Mode.CPU_OFFLOAD and t.role is not Role.VAE]
        layouts = along(once + steps + trunks)[len(always_off) :]
        return [layouts, layouts[:1]]
    trunks_last, trunks_early = along(once + steps + idle + last), along(once + idle + steps + last)
    # The third keeps every trunk on the card, for a host that has no room for them.
    return [trunks_last, trunks_early, trunks_last[: len(once) + len(steps) + 1]]


def _spread(index: int) -> float:
    """Sorting by this keeps any prefix evenly spread, so that resident blocks hide the copies between them."""
    return int(f"{index:016b}"[::-1], 2) / 2**16


def _tiers(items: Sequence[GroupSize]) -> tuple[list[GroupSize], ...]:
    """Blocks that run once, blocks that run in every step, trunks that are idle in the steps, and the DiTs' trunks."""
    seen: dict[str, int] = {}
    ranks = {}
    for item in items:
        if item.kind not in (Kind.FIXED, Kind.TRUNK):
            seen[item.component] = seen.get(item.component, -1) + 1
            ranks[item] = (item.kind is not Kind.TABLE, -_spread(seen[item.component]))  # tables cost nothing there
    blocks = sorted(ranks, key=ranks.__getitem__)
    trunks = sorted((item for item in items if item.kind is Kind.TRUNK), key=lambda item: item.role is Role.VAE)
    return tuple(
        [item for item in groups if (item.role is Role.DIT) == in_steps]
        for groups in (blocks, trunks)
        for in_steps in (False, True)
    )
