"""How finely blocks are split, and what a refusal then says."""

from lowvram_init.model.kinds import Granularity, Kind, Role
from lowvram_init.offload.savers.block_chunking import BlockChunking
from lowvram_init.offload.savers.chunking import Chunking
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.granularity import choose_granularity, savers_for
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import make_plan
from lowvram_init.planning.request import Request
from lowvram_init.system.sizes import GIB, MIB


def plan_for(card):
    def plan_with(granularity):
        parts = 4 if granularity is Granularity.LAYERS else 1
        items = [GroupSize("dit", Role.DIT, Kind.BLOCK, 400 * MIB // parts) for _ in range(20 * parts)]
        return make_plan(items, Budget(card, 64 * GIB), estimator=ActivationEstimator(), requests=[Request(64, 64)])

    return choose_granularity(plan_with)[1]


def test_a_refusal_names_the_least_card_of_any_split():
    refused = plan_for(100 * MIB)
    assert not refused.fits
    assert plan_for(refused.least_card).fits and not plan_for(refused.least_card - MIB).fits


def test_blocks_that_are_split_into_layers_never_run_in_chunks():
    savers = [BlockChunking(2048), Chunking()]
    assert savers_for(Granularity.INNER_BLOCKS, savers) == savers
    assert savers_for(Granularity.LAYERS, savers) == [Chunking()]
