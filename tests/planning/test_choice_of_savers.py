"""Which savers a request gets, at first and after running out of memory, and how measured peaks correct an estimate."""

import dataclasses

import pytest

from lowvram_init.offload.savers.cache_spill import CacheSpill
from lowvram_init.offload.savers.chunking import Chunking
from lowvram_init.offload.savers.sequential_batch import SequentialBatch
from lowvram_init.offload.savers.vae_slicing import VaeSlicing
from lowvram_init.offload.savers.vae_tiling import VaeTiling
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.corrections import Corrections
from lowvram_init.planning.request import Phase, PhaseBytes, Request
from lowvram_init.planning.savers import choose, stronger
from lowvram_init.system.sizes import GIB, MIB

HALF, WHOLE, CHUNKS, ROWS = CacheSpill(16, 32), CacheSpill(32, 32), Chunking(1024), SequentialBatch()
SLICES, LARGE, SMALL = VaeSlicing(), VaeTiling(512), VaeTiling(256)
SAVERS = [LARGE, SMALL, CHUNKS, ROWS, SLICES, HALF, WHOLE]
PAIR = Request(1024, 1024, images=2)
NEEDS = Activations(attention=400, feed_forward=1600, cache=3200, decoder=6400, tokens=4096, batch=2, pixels=1024**2)
PLENTY = 10**6


@pytest.mark.parametrize(
    ("denoise", "decode", "expected"),
    [
        (4800, 6400, []),
        (4799, 6400, [HALF]),
        (3399, 6400, [WHOLE]),  # and not half of it with chunks, which would change the rounding
        (1799, 6400, [WHOLE, CHUNKS]),
        (599, 6400, [WHOLE, CHUNKS, ROWS]),
        (4800, 6399, [SLICES]),
        (4800, 3199, [LARGE]),  # which makes the slices needless
        (4800, 1599, [SLICES, LARGE]),
        (4800, 799, [SMALL]),
        (0, PLENTY, [WHOLE, CHUNKS, ROWS]),  # the other phase has no need of any
        (0, 0, [WHOLE, CHUNKS, ROWS, SLICES, SMALL]),
    ],
)
def test_the_mildest_savers_that_fit_are_chosen(denoise, decode, expected):
    assert list(choose(SAVERS, NEEDS, PAIR, PhaseBytes(0, denoise, decode))) == expected


def test_a_saver_that_would_not_act_is_never_chosen():
    needs = dataclasses.replace(NEEDS, cache=0, tokens=256, batch=1, pixels=256**2)
    assert choose(SAVERS, needs, Request(256, 256), PhaseBytes()) == ()
    assert stronger([], [LARGE, SMALL, SLICES], needs, Request(256, 256), Phase.DECODE) is None


def test_the_users_own_tiles_stay_and_can_still_shrink():
    own = VaeTiling(512, always_on=True)
    assert choose([own, SMALL], NEEDS, PAIR, PhaseBytes(0, PLENTY, PLENTY)) == (own,)
    assert choose([own, SMALL], NEEDS, PAIR, PhaseBytes(0, PLENTY, 1599)) == (SMALL,)
    assert stronger([own], [own, SMALL], NEEDS, PAIR, Phase.DECODE) == (SMALL,)


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        (Phase.ENCODE, []),
        (Phase.DENOISE, [(WHOLE,), (WHOLE, CHUNKS), (WHOLE, CHUNKS, ROWS)]),
        (Phase.DECODE, [(SLICES,), (SLICES, LARGE), (SLICES, SMALL)]),
    ],
)
def test_out_of_memory_errors_walk_through_the_savers_of_their_phase_exact_ones_first(phase, expected):
    tried, chosen = [], ()
    while chosen := stronger(chosen, SAVERS, NEEDS, PAIR, phase):
        tried.append(chosen)
    assert tried == expected


def test_a_measured_peak_carries_over_to_the_nearest_sizes_of_its_own_phase():
    corrections = Corrections()
    corrections.note(Phase.DENOISE, GIB, 2 * GIB)
    corrections.note(Phase.DENOISE, 16 * GIB, 8 * GIB)
    assert corrections.applied(PhaseBytes(GIB, 2 * GIB, GIB)) == (GIB, 4 * GIB, GIB)
    assert corrections.applied(PhaseBytes(0, 10 * GIB, 0)) == (0, 5 * GIB, 0)


def test_the_highest_peak_counts_and_a_small_one_says_nothing_of_other_sizes():
    corrections = Corrections()
    for peak in (40 * MIB, 20 * MIB):
        corrections.note(Phase.ENCODE, MIB, peak)
    assert [corrections.applied(PhaseBytes(size)).encode for size in (MIB, GIB)] == [40 * MIB, GIB]
