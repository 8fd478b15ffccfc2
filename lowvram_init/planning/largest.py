"""The largest requests that a load could serve, by estimate."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.plan import Plan, make_plan
from lowvram_init.planning.request import Request
from lowvram_init.planning.savers import Effect, Saver

_SIDES = range(256, 4096 + 1, 128)
_MOST_FRAMES = 241
_REFERENCES = range(1, 10 + 1)


class Largest(NamedTuple):
    """Each is None where nothing of its kind fits."""

    request: Request | None  # the largest square, or the longest clip of the planned size
    untiled: Request | None
    references: int | None  # at the planned size, for a model that caches them

    def sentence(self) -> str:
        if self.request is None:
            return "No request larger than the planned one is expected to fit."
        text = f"Largest request (estimate): {self.request}"
        if self.untiled != self.request:
            text += " with VAE tiles"
            if self.untiled:
                text += f", and {self.untiled} without"
        if self.references:
            text += f"; up to {self.references} reference images at the planned size"
        return f"{text}."


def find_largest(plan: Plan, estimator: ActivationEstimator, savers: Sequence[Saver]) -> Largest:
    if plan.request is None:
        return Largest(None, None, None)
    planned = dataclasses.replace(plan.request, references=0)
    widest = plan.budget.widened(plan.budget.spare)

    def last_that_fits(requests: Sequence[Request], usable: Sequence[Saver], budget: Budget = widest) -> Request | None:
        def is_too_large(request: Request) -> bool:
            return not make_plan(list(plan.places), budget, plan.mode, estimator, [request], usable).fits

        count = bisect.bisect_left(requests, True, key=is_too_large)
        return requests[count - 1] if count else None

    if planned.frames > 1:
        lengths = range(1, _MOST_FRAMES + 1, math.ceil(estimator.token_frames))
        sizes = [dataclasses.replace(planned, frames=frames) for frames in lengths]
    else:
        sizes = [dataclasses.replace(planned, width=side, height=side) for side in _SIDES]
    edits = [dataclasses.replace(planned, references=count) for count in _REFERENCES] if estimator.cached_token else []
    edit = last_that_fits(edits, savers)
    # A request gets tiles before it gets the reserve.
    milder = [saver for saver in savers if saver.effect is not Effect.PIXELS]
    largest = untiled = last_that_fits(sizes, savers)
    if len(milder) < len(savers):
        untiled = last_that_fits(sizes, milder, dataclasses.replace(plan.budget, spare=0))
    return Largest(largest, untiled, edit.references if edit else None)
