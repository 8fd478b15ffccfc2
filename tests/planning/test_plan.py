"""The plan, on sizes alone."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from lowvram_init.model.groups import Kind
from lowvram_init.model.model import Component, Role, Traits
from lowvram_init.offload.savers.vae_tiling import VaeTiling
from lowvram_init.planning import explain
from lowvram_init.planning.activations import ActivationEstimator, Request
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.plan import GroupSize, Mode, Place, make_plan
from lowvram_init.system.sizes import GIB, MIB

DIT = [GroupSize("dit", Role.DIT, Kind.BLOCK, 200 * MIB, quantized=True) for _ in range(32)]
ENCODER = [GroupSize("encoder", Role.ENCODER, Kind.BLOCK, 100 * MIB, mappable=100 * MIB) for _ in range(30)]
ITEMS = [*DIT, *ENCODER, GroupSize("vae", Role.VAE, Kind.TRUNK, 600 * MIB)]
ESTIMATOR = ActivationEstimator(dit_token=160 << 10, decoder_pixel=288)
TILING = [VaeTiling([Component("vae", Role.VAE, SimpleNamespace(on=False), [], Traits(tiling={"on": True}))])]


def plan_for(card_mib, host=64 * GIB, mode=Mode.FIT, request=None):
    return make_plan(ITEMS, Budget(card_mib * MIB, host), mode, ESTIMATOR, request, TILING)


def resident(plan, items):
    return [index for index, item in enumerate(items) if plan.places[item] is Place.CARD]


@given(st.integers(300, 20000))
def test_a_plan_that_fits_is_inside_the_budget_and_wastes_little(card):
    plan = plan_for(card)
    assert sum(map(plan.bytes_in, Place)) == sum(item.nbytes for item in ITEMS)
    if plan.fits:
        spare = card * MIB - plan.device_bytes - plan.activation_bytes
        assert spare >= 0
        assert plan.host_bytes == 0 or spare < 2 * 200 * MIB + 256 * MIB
    assert not resident(plan, ENCODER) or len(resident(plan, DIT)) == len(DIT)


def test_resident_blocks_are_spread_between_the_streamed_ones():
    plan = plan_for(6900)
    assert resident(plan, DIT) == list(range(0, 32, 4))
    assert plan.step_bytes == 24 * 200 * MIB


def test_tiling_comes_only_when_streaming_everything_is_not_enough():
    assert not plan_for(5400).savers
    assert plan_for(5000).savers
    assert "changes pixels" in explain.as_text(plan_for(5000))


def test_a_smaller_request_is_planned_for_only_when_none_was_named():
    estimator = ActivationEstimator(dit_token=GIB >> 10)
    plan = make_plan(ITEMS, Budget(4 * GIB, 64 * GIB), estimator=estimator)
    assert "It fits, but only up to about 768x768" in explain.as_text(plan)
    assert not make_plan(ITEMS, Budget(4 * GIB, 64 * GIB), estimator=estimator, request=Request(1024, 1024)).fits


def test_a_short_host_maps_what_it_can_and_then_refuses():
    plan = plan_for(3000, host=7 * GIB)
    assert plan.fits
    assert 7 * GIB - 100 * MIB < plan.host_bytes <= 7 * GIB
    assert "cache_dir" in explain.refusal(plan_for(3000, host=4 * GIB))


def test_a_refusal_gives_the_need_the_budget_and_a_cure():
    plan = plan_for(6000, mode=Mode.CPU_OFFLOAD)
    assert plan.device_bytes == (6400 + 600) * MIB
    text = explain.refusal(plan)
    assert f"needs {round(plan.least_card / MIB):,} MiB" in text
    assert "there are 6,000 MiB" in text
    assert "leave out --enable-cpu-offload" in text


@given(st.integers(1000, 20000), st.integers(1, 12))
def test_the_reserve_never_costs_a_load_or_its_request_and_shrinks_no_more_than_it_must(free, host_gib):
    def plan_with(reserve, spare):
        return make_plan(
            ITEMS,
            Budget(free * MIB - reserve, host_gib * GIB, reserve=reserve, spare=spare),
            estimator=ESTIMATOR,
            savers=TILING,
        )

    without, plan = plan_with(0, 0), plan_with(512 * MIB, 512 * MIB)
    assert not without.fits or (plan.fits and plan.request == without.request)
    if plan.fits and plan.budget.reserve < 512 * MIB:
        larger = plan_with(plan.budget.reserve + 40 * MIB, 0)
        assert not larger.fits or larger.request != plan.request
