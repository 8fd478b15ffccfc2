"""How a saver is found and applied, and the savers that exist."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from lowvram_init.planning.savers import Saver

if TYPE_CHECKING:
    from lowvram_init.model.model import Component, Model
    from lowvram_init.offload.spill import SpillStore


class Workspace(NamedTuple):
    """What a saver may act on."""

    components: Sequence[Component]
    spill: SpillStore


class MemorySaver(Saver):
    """The half of a saver that touches the model."""

    @classmethod
    @abc.abstractmethod
    def for_model(cls, model: Model) -> Sequence[MemorySaver]:
        """One for each strength, mildest first. None where the model has no use for it."""

    @abc.abstractmethod
    def applied(self, workspace: Workspace) -> contextlib.AbstractContextManager[object]:
        """In force inside, and undone afterwards."""


SAVERS: list[type[MemorySaver]] = []
S = TypeVar("S", bound=type[MemorySaver])


def register(saver: S) -> S:
    SAVERS.append(saver)
    return saver


def find_savers(model: Model) -> list[MemorySaver]:
    return [saver for known in SAVERS for saver in known.for_model(model)]
