"""Model families, one to a file. They import torch only inside functions, since a stored plan runs without it."""

from lowvram_init.integrations.families.family import FAMILIES, Base, Family, of_denoiser, of_pipeline, recognise
from lowvram_init.system.registry import import_members

import_members(__name__)

__all__ = ["FAMILIES", "Base", "Family", "of_denoiser", "of_pipeline", "recognise"]
