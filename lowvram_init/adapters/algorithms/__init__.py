"""The kinds of adapter. A module here registers itself, so adding one is adding a file."""

from lowvram_init.adapters.algorithms.base import ADAPTERS, Adapter
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["ADAPTERS", "Adapter"]
