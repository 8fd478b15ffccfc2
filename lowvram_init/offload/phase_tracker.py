"""Onload each component's weights when it starts to run, and measure what each phase takes."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from lowvram_init.offload.residency import Residency
from lowvram_init.offload.state import OffloadGroup, State
from lowvram_init.planning.phase_layout import ComponentPhase, GroupSize, find_phases, lay_out, weights_by_offload
from lowvram_init.planning.plan import Plan
from lowvram_init.planning.request import Phase, PhaseBytes
from lowvram_init.system import allocator


@dataclass
class Usage:
    """What a request has taken since it was last planned."""

    phase: Phase = Phase.ENCODE
    weights: int = 0  # that the latest phase onloaded, its prefetch buffers included
    peaks: dict[Phase, int] = field(default_factory=dict)  # allocated memory beside the weights
    bounds: dict[Phase, int] = field(default_factory=dict)  # where only an upper bound of that is known
    refused: set[Phase] = field(default_factory=set)  # An allocation failed in these.
    pass_bytes: int = 0  # the weights that moved in the denoiser's latest pass


class PhaseTracker:
    """Follows one pipeline from component to component.

    A phase lasts from a component's first call until another component is called. Its peak is read from PyTorch's peak
    counter, which is never reset, since users read it too. A phase that does not move the counter stayed under it.
    """

    def __init__(
        self, residency: Residency, plan: Plan, groups: Mapping[GroupSize, OffloadGroup], device: torch.device
    ) -> None:
        self._residency, self._device = residency, device
        self._groups = {item: groups[item] for item in plan.offload_order}
        self._phases = find_phases(plan.places)
        self._current: ComponentPhase | None = None
        self._budgets = PhaseBytes()
        self._allocated = self._peak = self._refusals = self._moved = 0  # as they were when measuring began
        self.usage = Usage()

    def weights_by_offload(self) -> list[tuple[int, PhaseBytes]]:
        """For each amount that could be offloaded, from nothing up, how each phase's weights on the card would grow."""
        offloadable = set(self._residency.offloadable())
        order = [item for item, group in self._groups.items() if group in offloadable]
        sizes = itertools.accumulate((self._groups[item].nbytes for item in order), initial=0)
        return list(zip(sizes, weights_by_offload(self._phases, self._not_resident(), order), strict=True))

    def start(self, budgets: PhaseBytes) -> None:
        """No phase is under way. Each may onload so many bytes."""
        self._budgets = budgets
        self.usage = Usage(pass_bytes=self.usage.pass_bytes)
        self._allocated = allocator.allocated(self._device)
        self._refusals = allocator.refusals(self._device)

    def enter(self, component: str) -> None:
        """The component is about to run."""
        if self._current is not None and (component in self._current.components or self._residency.is_running):
            return
        following = next((phase for phase in self._phases if component in phase.components), None)
        if following is None:
            return
        self.end()
        allocator.release_cache(self._device)
        layout = lay_out(following, self._not_resident(), self._budgets[following.phase])
        self.usage.phase, self.usage.weights = following.phase, layout.nbytes
        self._residency.start_phase([self._groups[item] for item in layout.onloaded], layout.transit)
        self._current = following
        self._moved = self._moved_so_far()
        self._peak = torch.accelerator.max_memory_allocated(self._device)

    def note_pass(self) -> None:
        """The main denoiser has returned."""
        moved = self._moved_so_far()
        self.usage.pass_bytes, self._moved = moved - self._moved, moved

    def end(self) -> None:
        if self._current is not None:
            self._measure()
        self._current = None
        self._residency.end_phase()

    def _measure(self) -> None:
        usage = self.usage
        peak = torch.accelerator.max_memory_allocated(self._device)
        found = usage.bounds if peak == self._peak else usage.peaks
        found[usage.phase] = max(peak - self._allocated - usage.weights, found.get(usage.phase, 0))
        refusals = allocator.refusals(self._device)
        if refusals > self._refusals:
            usage.refused.add(usage.phase)
            self._refusals = refusals

    def _not_resident(self) -> list[GroupSize]:
        return [item for item, group in self._groups.items() if group.state is not State.RESIDENT]

    def _moved_so_far(self) -> int:
        return sum(self._residency.prefetcher.moved.values())
