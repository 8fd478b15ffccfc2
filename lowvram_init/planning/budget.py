"""How much card and host memory a load may use."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from lowvram_init.planning.cards import OVERHEAD, Card
from lowvram_init.planning.options import Options
from lowvram_init.system import host_memory
from lowvram_init.system.sizes import GIB, MIB, mib

RESERVE = 512 * MIB
PAGE, SMALL_PAGE = 20 * MIB, 2 * MIB  # The allocator reserves this much at a time, for large tensors and small ones.
PAGES = PAGE + 2 * SMALL_PAGE
PINNABLE = 0.75  # of the host's budget: pinned pages can never be swapped or compacted
FREE_MEMORY = "free memory"
_VRAM, _UTILIZATION = "the vram option", "--gpu-memory-utilization"


@dataclass(frozen=True)
class Budget:
    """The bytes that a load may use, and where each figure comes from.

    `card` leaves out a reserve. Where that is the default one, a plan may take up to `spare` bytes of it back, and then
    carries the `widened` budget in place of the one that was found.
    """

    card: int | None  # weights and requests together; None where the model runs on the CPU
    host: int
    card_source: str = FREE_MEMORY
    host_source: str = "available memory"
    reserve: int = 0  # card memory that is left to the desktop and the driver
    spare: int = 0  # what `card` may still take from the reserve, in place of a refusal
    is_described: bool = False  # the user has told us of a card, which no advice can enlarge
    gaps: int = 0  # the part of `card` that lies between the process's earlier tensors, and may be too cut up to use

    def widened(self, size: int) -> "Budget":
        """With `size` bytes of the spare ones taken."""
        card = None if self.card is None else self.card + size
        return dataclasses.replace(self, card=card, reserve=self.reserve - size, spare=self.spare - size)

    @property
    def card_origin(self) -> str:
        if self.card_source not in (_VRAM, _UTILIZATION) and self.reserve:
            return f"{self.card_source}, less a reserve of {mib(self.reserve)}"
        return self.card_source


class CardMemory(NamedTuple):
    """What a card has, before the user's limits."""

    free: int
    total: int
    usual_reserve: int
    held: int = 0  # by this process, all of which the user's limits cover
    name: str = FREE_MEMORY


def host_budget(options: Options, ranks: int = 1) -> Budget:
    """With no card. `ranks` processes share the host."""
    if options.ram is not None:
        return Budget(None, options.ram // ranks, host_source="the ram option")
    host = host_memory.available()
    return Budget(None, (host - min(GIB, host // 8)) // ranks)  # requests need host memory too


def with_named_card(budget: Budget, options: Options, card: Card) -> Budget:
    """The card need not be here."""
    name = f"{card} without {mib(OVERHEAD)} for the driver and CUDA"
    budget = with_card(budget, options, CardMemory(card.free_bytes, int(card.gigabytes * GIB), RESERVE, name=name))
    return dataclasses.replace(budget, is_described=budget.card_source == name)


def with_vram_as_card(budget: Budget, options: Options, vram: int) -> Budget:
    """For a plan, the `vram` option describes a card that has just so much free."""
    budget = with_card(budget, options, CardMemory(vram, vram, usual_reserve=0))
    return dataclasses.replace(budget, is_described=budget.card_source != _UTILIZATION)


def with_card(budget: Budget, options: Options, memory: CardMemory) -> Budget:
    reserve = min(memory.free, memory.usual_reserve if options.reserve is None else options.reserve)
    limits = []
    if options.vram is not None:
        limits.append((options.vram - memory.held, _VRAM))
    if options.gpu_memory_utilization is not None:
        limits.append((int(memory.total * options.gpu_memory_utilization) - memory.held, _UTILIZATION))
    card, source = min([*limits, (memory.free - reserve, memory.name)], key=lambda limit: limit[0])
    most = min([memory.free, *(size for size, _ in limits)])
    spare = most - card if options.reserve is None else 0  # a reserve that the user set is kept
    return dataclasses.replace(budget, card=max(0, card), card_source=source, reserve=reserve, spare=spare)
