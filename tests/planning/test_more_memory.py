"""More memory is never worse, over random inventories: for a plan, for the granularity, and for `auto`."""

import dataclasses
import itertools
import random

import pytest

from lowvram_init.model.kinds import Granularity, Kind, Role
from lowvram_init.offload.savers.cache_spill import CacheSpill
from lowvram_init.offload.savers.chunking import Chunking
from lowvram_init.offload.savers.sequential_batch import SequentialBatch
from lowvram_init.offload.savers.vae_tiling import VaeTiling
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.auto import choose_formats
from lowvram_init.planning.budget import RESERVE, Budget
from lowvram_init.planning.granularity import choose_granularity, lacking_pages
from lowvram_init.planning.inventory import Inventory, Variant
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options
from lowvram_init.planning.phase_layout import GroupSize
from lowvram_init.planning.plan import make_plan, usable
from lowvram_init.planning.request import Phase
from lowvram_init.system.sizes import GIB, MIB

BITS = {"none": 16, "int8": 8, "int8-convrot": 8, "fp8": 8, "int4": 4.5}
AUTO = Options.parse({}, "auto")


def component(name, role, sizes, kept=0.0, mapped=1.0, non_block=0, table=0, parts=(1, 2), runs_beside=False):
    """Its variants. `kept` is the part of each block that is not quantized, and `parts` how far blocks can be split."""

    def group(kind, size, bits=16, kept=1.0):
        plain = size if bits == 16 else int(size * kept)
        nbytes = plain + int((size - plain) * bits / 16)
        return GroupSize(name, role, kind, nbytes, int(plain * mapped), quantized=bits < 16, runs_beside=runs_beside)

    def variant(bits, kept):
        rest = [group(kind, size) for kind, size in [(Kind.NON_BLOCK, non_block), (Kind.TABLE, table)] if size]
        groups = {}
        for granularity, count in zip(Granularity, (1, *parts), strict=True):
            groups[granularity] = rest + [group(Kind.BLOCK, size // count, bits, kept) for size in sizes * count]
        return Variant(groups)

    variants = {format: variant(bits, kept) for format, bits in BITS.items()}
    for format in BITS.keys() - {"none"} if kept else ():
        variants[format] = dataclasses.replace(variants[format], included=variant(BITS[format], 0))
    return variants


def random_component(rng, name, role, **more):
    sizes = [rng.randint(20, 900) * MIB for _ in range(rng.randint(1, 3))]
    return component(
        name,
        role,
        [rng.choice(sizes) for _ in range(rng.randint(2, 9))],
        kept=rng.choice([0, 0, 0.25, 0.6]),
        mapped=rng.choice([0, 0.7, 1]),
        non_block=rng.randint(1, 500) * MIB,
        parts=rng.choice([(1, 2), (1, 2), (3, 4)]),
        **more,
    )


def random_inventory(rng):
    variants = {"encoder": random_component(rng, "encoder", Role.ENCODER, table=rng.choice([0, GIB]))}
    variants["dit"] = random_component(rng, "dit", Role.DIT)
    if rng.random() < 0.3:
        variants["dit_2"] = random_component(rng, "dit_2", Role.DIT)
    quantizable = list(variants)
    if rng.random() < 0.3:
        variants["controlnet"] = random_component(rng, "controlnet", Role.DIT, runs_beside=True)
    variants["vae"] = component("vae", Role.VAE, [], non_block=rng.randint(50, 700) * MIB, mapped=rng.choice([0, 1]))
    estimator = ActivationEstimator(
        dit_width=rng.choice([3000, 8000, 16_000]),
        dit_widest=rng.choice([12_000, 60_000]),
        batches_guidance=rng.random() < 0.3,
        cached_token=rng.choice([0, 0, 2 * MIB]),
        cache_outlives_steps=rng.random() < 0.5,
        encoder_prompt=rng.randint(10, 900) * MIB,
        decoder_pixel=rng.choice([64, 256, 400]),
    )
    savers = [Chunking(), SequentialBatch(), VaeTiling(512), VaeTiling(256)]
    savers += [CacheSpill(blocks, 8) for blocks in (4, 6, 8) if estimator.cached_token]
    savers = [saver for saver in savers if rng.random() < 0.8]
    mode = rng.choice([Mode.FIT] * 9 + list(Mode))
    return Inventory(variants, quantizable, list(BITS), mode, estimator if rng.random() < 0.9 else None, savers)


def machines(rng, inventory):
    """Three cards by three hosts, some of them close together."""
    total = sum(variants["int8"].nbytes for variants in inventory.variants.values())
    reserve, gaps = rng.choice([0, RESERVE]), rng.choice([0, 0, 0, 200 * MIB])

    def growing(size):
        return itertools.accumulate((rng.randint(1, rng.choice([total // 20, total // 2])) for _ in "ab"), initial=size)

    cards, hosts = growing(rng.randint(600 * MIB, 5 * GIB)), growing(rng.randint(0, total))
    return [Budget(*sizes, reserve=reserve, spare=reserve, gaps=gaps) for sizes in itertools.product(cards, hosts)]


def pairs(results):
    for (small, one), (large, other) in itertools.permutations(results.items(), 2):
        if small.card <= large.card and small.host <= large.host:
            yield one, other


def peak(plan):
    return max(plan.weights[phase] + plan.activations[phase] for phase in Phase)


def has_spent_its_margin(plan, budget):
    """The reserve, the gaps or the allocator's last pages, which are used only to avoid a refusal."""
    return peak(plan) > usable(budget.card - budget.gaps) or plan.budget.reserve < budget.reserve


def assert_no_worse(small, large, small_budget):
    """Whether the bytes of a step could be compared.

    A larger machine may spend its memory on a larger request, on milder savers, or on a margin that the smaller one
    had to give up. Where it buys none of these, it moves no more.
    """
    if not small.fits:
        return False
    assert large.fits
    assert large.shortfall <= small.shortfall
    if large.request != small.request or has_spent_its_margin(small, small_budget):
        return False
    assert large.budget.reserve == small.budget.reserve
    assert large.effect <= small.effect
    if large.savers != small.savers:
        return False
    assert large.step_bytes + large.spill <= small.step_bytes + small.spill
    return small.step_bytes > 0


def planner(inventory, format, budget):
    def plan_with(granularity):
        groups = [group for variants in inventory.variants.values() for group in variants[format].groups[granularity]]
        return make_plan(groups, budget, inventory.mode, inventory.estimator, (), inventory.savers)

    return plan_with


def seeds(count):
    return [range(count), pytest.param(range(count, 6 * count), marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("seeds", seeds(80))
def test_what_fits_fits_every_larger_machine_and_moves_no_more(seeds):
    compared = 0
    for rng in map(random.Random, seeds):
        inventory, format = random_inventory(rng), rng.choice(["none", "int8"])
        plans = {b: (b, planner(inventory, format, b)(Granularity.BLOCKS)) for b in machines(rng, inventory)}
        for budget, plan in plans.values():
            assert not plan.fits or peak(plan) <= budget.card + budget.spare
        for (budget, small), (_, large) in pairs(plans):
            compared += assert_no_worse(small, large, budget)
    assert compared > 2 * len(seeds)


@pytest.mark.parametrize("seeds", seeds(50))
def test_that_holds_whichever_granularity_is_chosen(seeds):
    """One more thing can be bought: whole blocks, where the smaller machine had to split them to serve the request."""
    compared = 0
    for rng in map(random.Random, seeds):
        inventory, plans = random_inventory(rng), {}
        for budget in machines(rng, inventory):
            plan_with = planner(inventory, "int8", budget)
            granularity, plan = choose_granularity(plan_with)
            whole = plan_with(Granularity.BLOCKS)
            is_needed = plan.shortfall < whole.shortfall or lacking_pages(whole) > 0
            had_to_split = granularity is not Granularity.BLOCKS and is_needed
            plans[budget] = budget, granularity, had_to_split, plan
        for (budget, granularity, had_to_split, small), (_, large_granularity, _, large) in pairs(plans):
            assert not small.fits or large.shortfall <= small.shortfall
            if not (had_to_split and large_granularity.value < granularity.value):
                compared += assert_no_worse(small, large, budget)
    assert compared > 2 * len(seeds)


def chosen(inventory, budget):
    choice = choose_formats(inventory, AUTO, budget, None)
    return choice, inventory.including(choice.included).plan(choice.formats, budget, AUTO)


@pytest.mark.parametrize("seeds", seeds(15))
def test_auto_fits_every_larger_machine_and_takes_4_bits_only_where_8_in_more_layers_would_not_do(seeds):
    """It may buy wider formats too. With the same ones, its plan is one of those that the tests above compare."""
    changed = four_bits = 0
    for rng in map(random.Random, seeds):
        inventory = random_inventory(rng)
        results = {budget: chosen(inventory, budget) for budget in machines(rng, inventory)}
        for (choice, small), (other, large) in pairs(results):
            assert not small.fits or large.shortfall <= small.shortfall
            changed += small.fits and choice.formats != other.formats
        for budget, (choice, plan) in results.items():
            for name in (name for name, format in choice.formats.items() if plan.fits and format == "int4"):
                wider = inventory.including([*choice.included, name])
                other = wider.plan({**choice.formats, name: "int8"}, budget, AUTO)
                assert other.shortfall > plan.shortfall or other.budget.reserve < plan.budget.reserve
                four_bits += 1
    assert min(changed, four_bits) > len(seeds) / 2


def test_a_model_with_many_kept_layers_gets_them_quantized_before_it_gets_4_bits():
    """As FLUX.1 in vLLM-Omni, which is larger in 4 bits than with all its layers in 8."""
    variants = {"dit": component("dit", Role.DIT, [400 * MIB] * 50, kept=0.6, mapped=0)}
    inventory = Inventory(variants, ["dit"], list(BITS), Mode.FIT, ActivationEstimator(), [])
    choices = [chosen(inventory, Budget(2 * GIB, host * GIB))[0] for host in range(16, 2, -1)]
    steps = [step for step, _ in itertools.groupby((choice.formats["dit"], choice.include) for choice in choices)]
    assert steps == [("int8", ()), ("int8", ("dit.*",)), ("int4", ("dit.*",))]
    assert choices[4].sentences() == [
        "auto chose int8 for dit, with the layers that are usually kept: 8 bits do not fit the host otherwise."
    ]
