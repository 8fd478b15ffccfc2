"""What a memory saver must say. The planner and the retry loop walk one list of them."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from lowvram_init.model.model import Model
    from lowvram_init.planning.activations import ActivationEstimator, PhaseBytes, Request


class Saver(abc.ABC):
    """A way to run one request in less card memory."""

    name: ClassVar[str]
    changes_pixels: ClassVar[bool]

    @classmethod
    @abc.abstractmethod
    def for_model(cls, model: Model) -> Saver | None:
        """None where the model has no use for it."""

    @abc.abstractmethod
    def reduced(self, needs: PhaseBytes, request: Request, estimator: ActivationEstimator) -> PhaseBytes:
        """What each phase needs of the card with it, given what it needs without."""

    @abc.abstractmethod
    def applied(self, request: Request) -> contextlib.AbstractContextManager[object]:
        """In force inside, and undone afterwards."""

    @abc.abstractmethod
    def describe(self, request: Request) -> str:
        """For the plan and the log: a sentence with no full stop."""

    def host_bytes(self, request: Request) -> int:
        return 0

    @property
    def always_on(self) -> bool:
        """Whether the user has turned it on for every request."""
        return False


def ladder(savers: Sequence[Saver], request: Request, host_spare: int) -> list[tuple[Saver, ...]]:
    """The sets to try in turn, each with one saver more than the last. Exact savers come first."""
    steps = [tuple(saver for saver in savers if saver.always_on)]
    for saver in sorted(savers, key=lambda saver: saver.changes_pixels):
        step = (*steps[-1], saver)
        if not saver.always_on and sum(one.host_bytes(request) for one in step) <= max(0, host_spare):
            steps.append(step)
    return steps


def sentence(saver: Saver, request: Request) -> str:
    return saver.describe(request) + (", which changes pixels slightly." if saver.changes_pixels else ".")
