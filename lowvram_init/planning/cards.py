"""GeForce cards by name, with the speeds that follow from their published specifications."""

from __future__ import annotations

import dataclasses
import difflib
import re
from dataclasses import dataclass

from lowvram_init.errors import OptionError
from lowvram_init.system.sizes import GIB, MIB

Capability = tuple[int, int]
OVERHEAD = 850 * MIB  # the driver's own memory, and a process's CUDA context with its kernels
_LANE_BYTES = {3: 0.985e9, 4: 1.969e9, 5: 3.938e9}  # a second, by PCIe generation
_TURING, _AMPERE, _ADA, _BLACKWELL = (7, 5), (8, 6), (8, 9), (12, 0)


@dataclass(frozen=True)
class Card:
    """One model of card."""

    name: str
    gigabytes: float  # as on the box, which means GiB
    capability: Capability
    cores: int
    boost_mhz: int
    memory_gbps: int
    pcie: int
    lanes: int = 16

    def __str__(self) -> str:
        return f"{self.name} {self.gigabytes:g}GB"

    @property
    def free_bytes(self) -> int:
        return max(0, int(self.gigabytes * GIB) - OVERHEAD)

    @property
    def memory_speed(self) -> float:
        return self.memory_gbps * 1e9

    @property
    def bus_speed(self) -> float:
        return _LANE_BYTES[self.pcie] * self.lanes

    def operations(self, arithmetic: str) -> float:
        """Dense ones a second, with float32 sums, in `bfloat16`, `float16`, `float32`, `fp8` or `int8`."""
        if self.capability == _TURING:  # its tensor cores lack bfloat16
            multiples = {"float16": 4, "int8": 16}
        else:
            multiples = {"bfloat16": 2, "float16": 2, "fp8": 4, "int8": 8}
        return 2 * self.cores * self.boost_mhz * 1e6 * multiples.get(arithmetic, 1)


# Where a name comes in two sizes, the first is the one that it means alone.
CARDS = (
    Card("RTX 2060", 6, _TURING, 1920, 1680, 336, 3),
    Card("RTX 2060", 12, _TURING, 2176, 1650, 336, 3),
    Card("RTX 2060 Super", 8, _TURING, 2176, 1650, 448, 3),
    Card("RTX 2070", 8, _TURING, 2304, 1620, 448, 3),
    Card("RTX 2070 Super", 8, _TURING, 2560, 1770, 448, 3),
    Card("RTX 2080", 8, _TURING, 2944, 1710, 448, 3),
    Card("RTX 2080 Super", 8, _TURING, 3072, 1815, 496, 3),
    Card("RTX 2080 Ti", 11, _TURING, 4352, 1545, 616, 3),
    Card("RTX 3050 Laptop", 4, _AMPERE, 2048, 1740, 192, 4, 8),
    Card("RTX 3050", 8, _AMPERE, 2560, 1777, 224, 4, 8),
    Card("RTX 3050", 6, _AMPERE, 2304, 1470, 168, 4, 8),
    Card("RTX 3060 Laptop", 6, _AMPERE, 3840, 1703, 336, 4),
    Card("RTX 3060", 12, _AMPERE, 3584, 1777, 360, 4),
    Card("RTX 3060", 8, _AMPERE, 3584, 1777, 240, 4),
    Card("RTX 3060 Ti", 8, _AMPERE, 4864, 1665, 448, 4),
    Card("RTX 3070", 8, _AMPERE, 5888, 1725, 448, 4),
    Card("RTX 3070 Ti", 8, _AMPERE, 6144, 1770, 608, 4),
    Card("RTX 3080", 10, _AMPERE, 8704, 1710, 760, 4),
    Card("RTX 3080", 12, _AMPERE, 8960, 1710, 912, 4),
    Card("RTX 3080 Ti", 12, _AMPERE, 10240, 1665, 912, 4),
    Card("RTX 3090", 24, _AMPERE, 10496, 1695, 936, 4),
    Card("RTX 3090 Ti", 24, _AMPERE, 10752, 1860, 1008, 4),
    Card("RTX 4050 Laptop", 6, _ADA, 2560, 2370, 192, 4, 8),
    Card("RTX 4060 Laptop", 8, _ADA, 3072, 2370, 256, 4, 8),
    Card("RTX 4060", 8, _ADA, 3072, 2460, 272, 4, 8),
    Card("RTX 4060 Ti", 8, _ADA, 4352, 2535, 288, 4, 8),
    Card("RTX 4060 Ti", 16, _ADA, 4352, 2535, 288, 4, 8),
    Card("RTX 4070 Laptop", 8, _ADA, 4608, 2175, 256, 4, 8),
    Card("RTX 4070", 12, _ADA, 5888, 2475, 504, 4),
    Card("RTX 4070 Super", 12, _ADA, 7168, 2475, 504, 4),
    Card("RTX 4070 Ti", 12, _ADA, 7680, 2610, 504, 4),
    Card("RTX 4070 Ti Super", 16, _ADA, 8448, 2610, 672, 4),
    Card("RTX 4080", 16, _ADA, 9728, 2505, 717, 4),
    Card("RTX 4080 Super", 16, _ADA, 10240, 2550, 736, 4),
    Card("RTX 4090", 24, _ADA, 16384, 2520, 1008, 4),
    Card("RTX 5050", 8, _BLACKWELL, 2560, 2572, 320, 5, 8),
    Card("RTX 5060", 8, _BLACKWELL, 3840, 2497, 448, 5, 8),
    Card("RTX 5060 Ti", 8, _BLACKWELL, 4608, 2572, 448, 5, 8),
    Card("RTX 5060 Ti", 16, _BLACKWELL, 4608, 2572, 448, 5, 8),
    Card("RTX 5070", 12, _BLACKWELL, 6144, 2512, 672, 5),
    Card("RTX 5070 Ti", 16, _BLACKWELL, 8960, 2452, 896, 5),
    Card("RTX 5080", 16, _BLACKWELL, 10752, 2617, 960, 5),
    Card("RTX 5090", 32, _BLACKWELL, 21760, 2407, 1792, 5),
)
_TYPICAL = {4: "RTX 3050 Laptop", 6: "RTX 3050", 8: "RTX 4060", 12: "RTX 3060", 16: "RTX 5080", 24: "RTX 3090"}
TYPICAL = tuple(next(c for c in CARDS if (c.gigabytes, c.name) == typical) for typical in _TYPICAL.items())
_SIZE = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d+)?)\s*g(?:i?b)?\b")


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|gpu|[\W_]", "", name.lower())


def named(name: str) -> list[Card]:
    """As people type it, or as the driver reports it. A name may come in several sizes."""
    return [card for card in CARDS if _key(card.name) == _key(name)]


def of_generation(capability: Capability) -> Card:
    """A card with this capability. Those of one generation rank the kernels alike."""
    older = [card for card in CARDS if card.capability <= capability]
    return dataclasses.replace(older[-1] if older else CARDS[0], capability=capability)


def parse_card(text: str) -> Card:
    """A name, a name and a size, or a size alone, which stands for a typical card with that much memory."""
    size = _SIZE.search(text.lower())
    name = _SIZE.sub("", text.lower())
    gigabytes = float(size[1]) if size else 0
    if gigabytes and not _key(name):
        nearest = min(TYPICAL, key=lambda card: abs(card.gigabytes - gigabytes))
        return dataclasses.replace(nearest, gigabytes=gigabytes)
    cards = named(name)
    if not cards:
        names = {_key(card.name): card.name for card in CARDS}
        close = difflib.get_close_matches(_key(name), names, n=3, cutoff=0.4) if _key(name) else []
        like = f"The nearest names are {', '.join(names[key] for key in close)}. " if close else ""
        raise OptionError(
            f"--card {text!r} is not a card that lowvram knows. {like}For any other, give its size: 12GB."
        )
    sized = [card for card in cards if gigabytes in (0, card.gigabytes)]
    if not sized:
        sizes = " or ".join(f"{card.gigabytes:g}GB" for card in cards)
        raise OptionError(f"--card {text!r}: the {cards[0].name} has {sizes}. Give one of those, or a size alone.")
    return sized[0]
