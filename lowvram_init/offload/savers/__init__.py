"""Memory savers, one to a file."""

from lowvram_init.offload.savers.base import find_savers, register
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["find_savers", "register"]
