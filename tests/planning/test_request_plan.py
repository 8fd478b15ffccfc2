"""When a request may spend the default reserve."""

import pytest

from lowvram_init.offload.savers.vae_tiling import VaeTiling
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.budget import Budget
from lowvram_init.planning.corrections import Corrections
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.plan import Plan
from lowvram_init.planning.request import Phase, PhaseBytes, Request
from lowvram_init.planning.request_plan import CardState, Demand, Limits, plan_request, with_more_savers
from lowvram_init.system.sizes import MIB

REQUEST, LARGE, SMALL = Request(1024, 1024), VaeTiling(512), VaeTiling(256)
USUAL, UTMOST = 2560 * MIB, 3072 * MIB
LOAD = Plan(Mode.FIT, Budget(USUAL, 0), {}, REQUEST)
# Large tiles take 1,000 MiB. That fits beside the weights, but not beside the gaps between them too.
NEEDS = Activations(decoder=4000 * MIB, pixels=1024**2)
CARD = CardState(Limits(USUAL, USUAL, UTMOST, UTMOST), 1600 * MIB, 60 * MIB, 0, [(0, PhaseBytes())])


def test_a_stronger_saver_comes_before_the_reserve():
    demand = Demand(REQUEST, NEEDS, [LARGE, SMALL])
    first = plan_request(demand, CARD, LOAD, Corrections())
    second = with_more_savers(first, demand, CARD, Phase.DECODE)
    assert [(plan.savers, plan.limit) for plan in (first, second)] == [((LARGE,), USUAL), ((SMALL,), USUAL)]
    assert with_more_savers(second, demand, CARD, Phase.DECODE).limit == UTMOST


@pytest.mark.parametrize(("savers", "margin"), [([LARGE], 1), ([LARGE, SMALL], 1.01)], ids=["no saver", "no retry"])
def test_the_reserve_is_taken_at_once_where_no_retry_could_spare_it(savers, margin):
    assert plan_request(Demand(REQUEST, NEEDS, savers), CARD, LOAD, Corrections(), margin=margin).limit == UTMOST
