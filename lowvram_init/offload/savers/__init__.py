"""Memory savers, one to a file. They import torch only where they touch a model, since stored plans use them too."""

from lowvram_init.offload.savers.memory_saver import find_savers, register
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["find_savers", "register"]
