"""Estimate the seconds of a denoising step: its arithmetic and decoding, against what it must bring to the card."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowvram_init.model.kinds import Role
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import PINNABLE
from lowvram_init.planning.cards import Capability, Card
from lowvram_init.planning.plan import Place, Plan
from lowvram_init.planning.request import Request


class _Machine(NamedTuple):
    """What a real step reaches. One rule serves all cards."""

    arithmetic: float  # parts of the card's published speeds
    memory: float
    bus: float
    staging: float  # bytes a second, from ordinary memory or the page cache into pinned buffers
    disk: float


_AT_BEST = _Machine(arithmetic=0.95, memory=0.9, bus=0.85, staging=20e9, disk=7e9)  # with a PCIe 4 NVMe disk
_AT_WORST = _Machine(arithmetic=0.45, memory=0.5, bus=0.40, staging=6e9, disk=1.5e9)


class KernelCost(NamedTuple):
    """What a kernel says of its speed, in plain values."""

    name: str
    arithmetic: str | None  # at whose published speed it runs; None for that of the unquantized layer
    decode_traffic: float  # bytes for each weight
    oldest: Capability
    gone_from: Capability


@dataclass(frozen=True)
class Layers:
    """A DiT's linear layers in one format."""

    weights: int
    side_weights: int  # those that only the prompt or the timestep meets: they are decoded, but multiply little
    dtype: str
    kernels: Sequence[KernelCost] = ()  # in the order in which they are tried; none where it is not quantized

    def kernel(self, card: Card) -> KernelCost | None:
        return next((k for k in self.kernels if k.oldest <= card.capability < k.gone_from), None)


@dataclass(frozen=True)
class Work:
    """What one pass of a DiT computes."""

    layers: Sequence[Layers]
    attention_width: int | None  # summed over its blocks; None where the tokens change from level to level

    def linear_seconds(self, tokens: int, card: Card, machine: _Machine = _AT_BEST) -> float:
        seconds = 0.0
        for layers in self.layers:
            kernel = layers.kernel(card)
            arithmetic, decoded = layers.dtype, 0.0
            if kernel:
                arithmetic = kernel.arithmetic or layers.dtype
                decoded = (layers.weights + layers.side_weights) * kernel.decode_traffic
            seconds += 2 * tokens * layers.weights / card.operations(arithmetic) / machine.arithmetic
            seconds += decoded / card.memory_speed / machine.memory
        return seconds

    def main_kernel(self, card: Card) -> KernelCost | None:
        quantized = [layers for layers in self.layers if layers.kernels]
        return max(quantized, key=lambda layers: layers.weights).kernel(card) if quantized else None


def step_seconds(plan: Plan, work: Work, estimator: ActivationEstimator, card: Card) -> tuple[float, float] | None:
    """The least and the most. The card computes while weights are read, staged and copied, so the slowest counts."""
    if plan.request is None or work.attention_width is None:
        return None
    activations = estimator.activations(plan.request)
    # After the first step, a model with a conditioning cache computes the image's tokens alone.
    cached = estimator.activations(Request(1, 1, references=plan.request.references)).tokens if activations.cache else 0
    tokens = activations.batch * (activations.tokens - cached)
    attention = 4 * tokens * activations.tokens * work.attention_width / card.operations(work.layers[0].dtype)
    staged, from_disk = _unpinned_bytes(plan)

    def seconds(machine: _Machine) -> float:
        return max(
            work.linear_seconds(tokens, card, machine) + attention / machine.arithmetic,
            (plan.step_bytes + plan.spill) / card.bus_speed / machine.bus,
            staged / machine.staging,
            from_disk / machine.disk,
        )

    return seconds(_AT_BEST), seconds(_AT_WORST)


def _unpinned_bytes(plan: Plan) -> tuple[int, int]:
    """Of what moves in a step: the bytes that pass through staging buffers, and those of them that a disk must give."""
    streamed = [i for i, place in plan.places.items() if i.role is Role.DIT and place is not Place.CARD]
    streamed = [item for item in streamed if item not in plan.onloaded]
    total = sum(item.nbytes for item in streamed)
    # Of several main DiTs, only one runs in a step.
    mapped = plan.bytes_in(Place.FILE, streamed) * plan.step_bytes // total if total else 0
    pageable = max(0, plan.step_bytes - mapped - int(PINNABLE * plan.budget.host))
    # Files that are read in a circle get nothing from a page cache that is smaller than they are.
    is_cached = mapped <= plan.budget.host - plan.host_bytes
    return mapped + pageable + plan.disk_bytes, plan.disk_bytes + (0 if is_cached else mapped)
