"""Kinds of checkpoint, one to a file."""

from lowvram_init.checkpoint.sources.base import Checkpoint, Location, Source, open_checkpoint, register
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["Checkpoint", "Location", "Source", "open_checkpoint", "register"]
