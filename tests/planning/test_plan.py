"""The plan, on sizes alone."""

import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from lowvram_init.model.kinds import Kind, Role
from lowvram_init.offload.savers.vae_tiling import VaeTiling
from lowvram_init.planning import explain
from lowvram_init.planning.activations import ActivationEstimator, Activations
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import Place, make_plan
from lowvram_init.planning.request import Phase, Request
from lowvram_init.system.sizes import GIB, MIB


@dataclasses.dataclass(frozen=True)
class Formula(ActivationEstimator):
    token: int = 170 << 10

    def activations(self, request):
        pixels = request.width * request.height
        return Activations(
            encoder=100 * MIB, attention=self.token * pixels // 256, decoder=4064 * pixels, pixels=pixels
        )


DIT = [GroupSize("dit", Role.DIT, Kind.BLOCK, 200 * MIB, quantized=True) for _ in range(32)]
ENCODER = [GroupSize("encoder", Role.ENCODER, Kind.BLOCK, 100 * MIB, mappable=100 * MIB) for _ in range(30)]
ITEMS = [*DIT, *ENCODER, GroupSize("vae", Role.VAE, Kind.NON_BLOCK, 600 * MIB)]
ESTIMATOR = Formula()
TILING = [VaeTiling(512), VaeTiling(256)]


def plan_for(card_mib, host=64 * GIB, mode=Mode.FIT, request=None):
    return make_plan(ITEMS, Budget(card_mib * MIB, host), mode, ESTIMATOR, [request] if request else (), TILING)


def resident(plan, items):
    return [index for index, item in enumerate(items) if plan.places[item] is Place.CARD]


@given(st.integers(300, 20000))
def test_a_plan_that_fits_is_inside_the_budget_and_wastes_little(card):
    plan = plan_for(card)
    assert sum(map(plan.bytes_in, Place)) == sum(item.nbytes for item in ITEMS)
    if plan.fits:
        spare = [card * MIB - plan.weights[phase] - plan.activations[phase] for phase in Phase]
        assert min(spare) >= 0
        assert plan.host_bytes == 0 or min(spare) < 600 * MIB + 256 * MIB
        assert plan.step_bytes == 0 or spare[Phase.DENOISE] < 200 * MIB + 256 * MIB
    assert not resident(plan, ENCODER) or len(resident(plan, DIT)) == len(DIT)


def test_blocks_that_the_decode_has_no_room_for_are_on_the_card_in_the_steps():
    plan = plan_for(6500)
    assert resident(plan, DIT) == list(range(0, 32, 4)), "spread, to hide the copies between them"
    assert plan.step_bytes == (32 - 26) * 200 * MIB
    assert plan.places[ITEMS[-1]] is Place.HOST, "the VAE would cost three blocks in every step"
    roomier = plan_for(10_000)
    assert (roomier.step_bytes, len(resident(roomier, DIT)), roomier.places[ITEMS[-1]]) == (0, 25, Place.CARD)


def test_a_host_with_no_room_for_the_vae_leaves_it_on_the_card():
    items = [*DIT, ITEMS[-1]]
    plan = make_plan(items, Budget(6500 * MIB, 24 * 200 * MIB), Mode.FIT, ESTIMATOR, (), TILING)
    assert (plan.fits, plan.places[ITEMS[-1]], plan.savers) == (True, Place.CARD, ())


def test_tiles_come_only_when_evicting_everything_is_not_enough_and_are_as_large_as_fit():
    assert [plan_for(card).savers for card in (4800, 4700, 1400)] == [(), (VaeTiling(512),), (VaeTiling(256),)]
    assert "changes pixels" in explain.as_text(plan_for(4700))


def test_a_smaller_request_is_planned_for_only_when_none_was_named():
    estimator = Formula(token=GIB >> 10)
    plan = make_plan(ITEMS, Budget(4 * GIB, 64 * GIB), estimator=estimator, savers=TILING)
    assert "It fits, but only up to about 768x768" in explain.as_text(plan)
    assert not make_plan(
        ITEMS, Budget(4 * GIB, 64 * GIB), estimator=estimator, savers=TILING, requests=[Request(1024, 1024)]
    ).fits


def test_a_short_host_maps_what_it_can_and_then_refuses():
    plan = plan_for(3000, host=7 * GIB)
    assert plan.fits
    assert 7 * GIB - 100 * MIB < plan.host_bytes <= 7 * GIB
    assert "cache_dir" in explain.refusal(plan_for(3000, host=4 * GIB))


def test_a_refusal_gives_the_need_the_budget_and_a_cure():
    plan = plan_for(900, request=Request(1024, 1024))
    text = explain.refusal(plan)
    assert f"needs {round(plan.least_card / MIB):,} MiB" in text
    assert "there are 900 MiB" in text
    assert "plan for a smaller size" in text
    assert "leave out --enable-cpu-offload" in explain.refusal(plan_for(24_000, GIB, Mode.CPU_OFFLOAD))


def test_the_offload_flags_take_no_more_of_a_roomy_card_than_upstreams_offloaders():
    by_model, by_layer = (plan_for(24_000, mode=mode) for mode in (Mode.CPU_OFFLOAD, Mode.LAYERWISE_OFFLOAD))
    assert by_model.resident_bytes == by_layer.resident_bytes == 600 * MIB
    assert (by_model.device_bytes, by_model.step_bytes) == ((6400 + 600) * MIB, 0)
    assert (by_layer.device_bytes, by_layer.step_bytes) == ((2 * 200 + 600) * MIB, 6400 * MIB)
    assert plan_for(3000, mode=Mode.CPU_OFFLOAD).fits, "a DiT that is larger than the card is streamed"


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
