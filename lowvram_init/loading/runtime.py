"""What the integration decides about a load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from lowvram_init.planning.layouts import Mode


@dataclass(frozen=True)
class RuntimeConfig:
    """Where the model runs, and beside what."""

    device: torch.device
    mode: Mode = Mode.FIT
    ranks: int = 1  # processes that share this host's memory
    is_parallel: bool = False  # several ranks run each request together
    first_blocks_stay: bool = False  # for a cache that reaches into a block from outside it
    expandable_segments: bool = True  # False for a feature that they break
    plan_only: bool = False  # perhaps for another machine
    # Gives every rank the first one's value. Each sees its own free memory, so `auto`'s choices could differ.
    agree: Callable[[Mapping[str, str]], Mapping[str, str]] = dict
