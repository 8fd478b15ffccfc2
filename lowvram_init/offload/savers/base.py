"""The savers that exist."""

from typing import TypeVar

from lowvram_init.model.model import Model
from lowvram_init.planning.savers import Saver

SAVERS: list[type[Saver]] = []
S = TypeVar("S", bound=type[Saver])


def register(saver: S) -> S:
    SAVERS.append(saver)
    return saver


def find_savers(model: Model) -> list[Saver]:
    return [saver for saver in (known.for_model(model) for known in SAVERS) if saver is not None]
