"""The ways to divide the weights between the card and the host."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.planning.phase_layout import GroupSize, find_phases, weights_by_offload
from lowvram_init.planning.request import PhaseBytes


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
    """One such way: the first groups of an order of offloading are off the card, and the others stay on it."""

    order: Sequence[GroupSize]
    offloaded_count: int  # this many of `order` are off the card between requests
    weights: PhaseBytes  # the least that each phase then has on the card
    host: int = 0  # the least that the host then holds, with all mapped that can be

    @property
    def offloaded(self) -> Sequence[GroupSize]:
        return self.order[: self.offloaded_count]

    def peak(self, activations: PhaseBytes) -> int:
        return max(map(operator.add, self.weights, activations))


def find_layouts(items: Sequence[GroupSize], mode: Mode) -> list[list[Layout]]:
    """One list for each order of offloading, with the fullest card first."""
    total = sum(item.nbytes for item in items)
    if mode is Mode.WHOLE:
        return [[Layout([], 0, PhaseBytes(total, total, total))]]
    phases = find_phases(items)

    def along(order: Sequence[GroupSize]) -> list[Layout]:
        hosts = itertools.accumulate((item.nbytes - item.mappable for item in order), initial=0)
        layouts = []
        for count, (changes, host) in enumerate(zip(weights_by_offload(phases, (), order), hosts, strict=True)):
            weights = PhaseBytes(*(total + change for change in changes))
            layouts.append(Layout(order, count, weights, host))
        return layouts

    once, steps, idle, last = _tiers(items)
    if not mode.is_preset:
        return [along(once + steps + idle + last), along(once + idle + steps + last)]
    non_blocks = sorted(idle + last, key=lambda item: item.role is Role.VAE)
    always_off = len(once) + len(steps)
    if mode is Mode.CPU_OFFLOAD:
        always_off += sum(non_block.role is not Role.VAE for non_block in non_blocks)
    return [along(once + steps + non_blocks)[always_off:]]


def leanest(layouts: Iterable[Layout]) -> list[Layout]:
    """Those that no other beats in every phase. What fits beside any of the layouts fits beside one of these."""
    kept: list[Layout] = []
    for layout in sorted(layouts, key=lambda layout: sum(layout.weights)):
        if not any(all(map(operator.le, other.weights, layout.weights)) for other in kept):
            kept.append(layout)
    return kept


def _spread(index: int) -> float:
    """Sorting by this keeps any prefix evenly spread, so that resident blocks hide the copies between them."""
    return int(f"{index:016b}"[::-1], 2) / 2**16


def _tiers(items: Sequence[GroupSize]) -> tuple[list[GroupSize], ...]:
    """Blocks that run once, blocks that run in every step, non-block layers that are idle then, and the DiTs' own."""
    seen: dict[str, int] = {}
    ranks = {}
    for item in items:
        if item.kind not in (Kind.FIXED, Kind.NON_BLOCK):
            seen[item.component] = seen.get(item.component, -1) + 1
            ranks[item] = (item.kind is not Kind.TABLE, -_spread(seen[item.component]))  # tables cost nothing there
    blocks = sorted(ranks, key=ranks.__getitem__)
    non_blocks = sorted((item for item in items if item.kind is Kind.NON_BLOCK), key=lambda item: item.role is Role.VAE)
    once = [item for item in blocks if item.role is not Role.DIT]
    steps = [item for item in blocks if item.role is Role.DIT]
    idle = [item for item in non_blocks if item.role is not Role.DIT]
    last = [item for item in non_blocks if item.role is Role.DIT]
    return once, steps, idle, last
