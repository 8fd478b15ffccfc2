"""Correct the formula's estimates by the peaks that requests really reached."""

import math

from lowvram_init.planning.request import Phase, PhaseBytes
from lowvram_init.system.sizes import MIB

_REMEMBERED = 256
_LEAST_SCALE = 0.8
_TELLING = 64 * MIB  # a smaller peak is mostly fixed costs, and says nothing of other sizes


class Corrections:
    """For each phase, the measured peak at each estimate that has been put to the test."""

    def __init__(self) -> None:
        self._peaks: dict[Phase, dict[int, int]] = {phase: {} for phase in Phase}

    def note(self, phase: Phase, estimate: int, peak: int) -> None:
        peaks = self._peaks[phase]
        peaks[estimate] = max(peak, peaks.pop(estimate, 0))  # prompts differ in length
        if len(peaks) > _REMEMBERED:
            del peaks[next(iter(peaks))]

    def note_bound(self, phase: Phase, estimate: int, bound: int) -> None:
        """The peak was at most `bound`. That says something only where it is under the estimate."""
        if bound < estimate and estimate not in self._peaks[phase]:
            self.note(phase, estimate, bound)

    def applied(self, estimates: PhaseBytes, margin: float = 1) -> PhaseBytes:
        """The `margin` is for the phases that have a correction. The formula has its own."""
        corrected = (self._corrected(phase, estimates[phase]) for phase in Phase)
        return PhaseBytes(
            *(old if new is None else int(new * margin) for old, new in zip(estimates, corrected, strict=True))
        )

    def _corrected(self, phase: Phase, estimate: int) -> int | None:
        peaks = self._peaks[phase]
        if estimate in peaks:
            return peaks[estimate]
        telling = [known for known in peaks if known >= _TELLING]
        if not telling or not estimate:
            return None
        nearest = min(telling, key=lambda known: abs(math.log(known / estimate)))
        scaled, shifted = estimate * peaks[nearest] // nearest, estimate + peaks[nearest] - nearest
        if estimate < nearest or scaled >= estimate:
            return scaled
        # What a small request saved may have been only its short prompt, and too little memory costs a second attempt.
        return shifted if phase is Phase.ENCODE else max(scaled, min(shifted, int(_LEAST_SCALE * estimate)))
