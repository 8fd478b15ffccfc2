"""`plan` on full-size Qwen-Image-2.1: named cards, the table, `auto`, speeds, and each recipe's figures.

The recipes' peaks need a full-size server, so `benchmarks/full_size_trials.py` holds them to those.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import recipe_page
import server

from lowvram_init.system.sizes import GIB, MIB

pytestmark = pytest.mark.slow
RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


@pytest.fixture
def plan(full, cli, shared_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_cache))
    return lambda *flags: json.loads(cli("plan", full, "--ram", "20GiB", "--json", *flags)[1])


@pytest.fixture(scope="module")
def with_no_card(shared_cache):
    """Runs a command on a machine that has no card, and whose stored sizes are its own."""
    env = server.environment() | {"XDG_CACHE_HOME": str(shared_cache / "own")}
    return lambda *command: subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def first_and_later(full, with_no_card):
    code = "import sys; from lowvram_init.cli.main import main; main(sys.argv[1:]); sys.exit('vllm' in sys.modules)"
    return [with_no_card(sys.executable, "-c", code, "plan", full, "--compare", "--ram", "12GiB") for _ in range(2)]


def test_the_table_is_all_that_is_printed_and_a_later_plan_imports_no_backend(first_and_later):
    first, later = first_and_later
    assert (first.returncode, first.stderr) == (1, "Importing vLLM-Omni and building the model ...\n")
    assert (later.returncode, later.stderr, later.stdout) == (0, "", first.stdout)
    lines = first.stdout.splitlines()
    assert lines[0].split()[-5:] == ["fp8", "int8", "int8-convrot", "int4", "auto"]
    assert [line.split()[0] for line in lines if " fits " in line] == ["4", "6", "8", "12", "16", "24"]


@pytest.mark.usefixtures("first_and_later")
def test_a_machine_with_no_card_finds_the_same_sizes_in_omnis_model(full, with_no_card, plan):
    flags = ("-q", "fp8", "--card", "RTX 4060")
    done = with_no_card("lowvram", "plan", full, "--ram", "20GiB", "--json", *flags)
    assert json.loads(done.stdout)["components"] == plan(*flags)["components"]


def test_each_cell_is_that_cards_own_plan(plan):
    cells = {(cell["card"], cell["quantization"]): cell for cell in plan("--compare")["plans"]}
    assert len(cells) == 6 * 6
    for card, format in [("RTX 4060 8GB", "int8"), ("RTX 3050 Laptop 4GB", "auto"), ("RTX 3090 24GB", "none")]:
        alone, cell = plan("--card", card, "-q", format), cells[card, format]
        assert {key: alone[key] for key in cell.keys() - {"quantization"}} | {"quantization": format} == cell


def test_a_16_gb_card_has_about_15000_mib_and_is_never_told_to_grow(plan):
    assert plan("--card", "16GB")["device_budget_bytes"] / MIB == pytest.approx(15_000, abs=100)
    for flags in (("--card", "1GB"), ("--vram", "500MiB")):
        refusal = plan(*flags, "-q", "int8")["refusal"]
        assert "does not fit the card" in refusal
        assert not any(words in refusal for words in ("raise", "free the card"))


@pytest.mark.parametrize(
    ("flags", "published"),
    [
        (("--card", "RTX 4090"), [18.68 / 40]),  # SGLang's cookbook
        (("--card", "RTX 3090", "--size", "1248x832", "--references", "2"), [1.83]),  # a field report on vLLM-Omni
        (("--card", "RTX 3060", "-q", "int8-convrot"), [32 / 20, 35 / 20]),  # qwen-image-local
    ],
)
def test_published_speeds_lie_inside_the_ranges(flags, published, plan):
    least, most = plan(*flags)["estimated_step_seconds"]
    assert least <= min(published) <= max(published) <= most <= 2.2 * least


def test_a_step_that_waits_for_the_bus_takes_as_long_as_its_bytes(plan):
    found = plan("--card", "RTX 4090", "--vram", "3GiB")
    assert found["estimated_step_seconds"][0] > found["step_bytes"] / 31.5e9 > 0.4


def test_decoding_staging_and_the_disk_each_cost_seconds(plan, tmp_path):
    def least(*flags):
        return plan(*flags)["estimated_step_seconds"][0]

    small = ("--card", "RTX 3090", "--size", "256x256")  # with few tokens, decoding is much of a step
    assert least(*small) < least(*small, "-q", "int8") < least(*small, "-q", "int4", "--kernel", "reference")
    streamed = ("--card", "RTX 5090", "--vram", "3GiB", "-q", "int8-convrot", "--size", "512x512")
    mapped = (*streamed, "--cache-dir", tmp_path)
    assert least(*streamed) < least(*mapped) < least(*mapped, "--ram", "2GiB") / 2


@pytest.mark.parametrize("card", ["RTX 2070", "RTX 3070", "RTX 4060", "RTX 5060"])
def test_auto_takes_the_8_bit_format_with_the_fewest_seconds_on_capabilities_7_5_to_12_0(card, plan):
    found = plan("--card", card, "-q", "auto")
    assert found["formats"] == {"text_encoder": "int8", "transformer": "int8-convrot"}
    assert "comfy-kitchen" in found["reasons"]["transformer"]
    others = [plan("--card", card, "-q", format)["estimated_step_seconds"] for format in ("int8", "fp8")]
    assert found["estimated_step_seconds"] < min(others)


def test_auto_follows_the_kernel_option(plan):
    assert plan("--card", "RTX 5060", "-q", "auto", "--kernel", "cutlass")["formats"]["transformer"] == "fp8"


@pytest.mark.parametrize(
    ("flags", "encoder", "dit"),
    [
        (("--card", "48GB"), "none", "none"),
        (("--card", "RTX 3090"), "int8", "none"),
        (("--card", "RTX 3090", "--ignore", "*img_mlp*"), "int8", "int8-convrot"),
        (("--card", "4GB", "--ram", "13GiB"), "int8", "int8-convrot"),
        (("--card", "4GB", "--ram", "12GiB"), "int8", "int8-convrot"),
        (("--card", "6GB", "--ram", "12GiB"), "int8", "int8-convrot"),  # with tiles, since the host has no more room
        (("--card", "8GB", "--ram", "12GiB"), "int8", "int8-convrot"),
        (("--card", "4GB", "--ram", "11900MiB"), "int4", "int8-convrot"),  # int8 would fit by spending the reserve
        (("--card", "4GB", "--ram", "8GiB"), "int4", "int4"),
        (("--vram", "7000MiB"), "int8", "int8"),  # no kernel is known for the software card
    ],
)
def test_auto_loses_as_little_as_fits_and_its_command_repeats_the_choice(flags, encoder, dit, plan):
    found = plan(*flags, "-q", "auto")
    assert (found["fits"], found["formats"]) == (True, {"text_encoder": encoder, "transformer": dit})
    assert (encoder == "int4") == ("do not fit the host" in found["reasons"]["text_encoder"])
    words = shlex.split(found["command"])
    named = words[words.index("--quantization") :][:2] if "--quantization" in words else []
    assert "auto" not in named
    assert plan(*flags, *named)["components"] == found["components"]


def test_references_spill_to_the_host_and_then_to_disk(plan):
    flags = ("--vram", "5000MiB", "-q", "int8", "--size", "1248x832", "--references", "4")
    roomy, short = plan(*flags, "--ram", "30GiB"), plan(*flags)
    assert (roomy["fits"], short["fits"], "cache_spill" in roomy["savers"]) == (True, True, True)
    assert roomy["host_bytes"] == sum(c["host_bytes"] for c in roomy["components"].values()) + roomy["spill_bytes"]
    assert short["host_bytes"] == 20 * GIB < roomy["host_bytes"]


def test_the_largest_size_fits_and_a_larger_one_does_not(plan):
    flags = ("--card", "4GB", "-q", "int8")
    side = int(plan(*flags)["largest_size"].partition("x")[0])
    assert [plan(*flags, "--size", f"{s}x{s}")["fits"] for s in (side, side + 384)] == [True, False]


@pytest.mark.parametrize("name", ["2gb", "4gb", "8gb", "12gb", "16gb", "24gb", "references"])
def test_a_recipe_is_true(name, plan):
    text = (RECIPES / f"{name}.md").read_text()
    command, figures = recipe_page.read(text)
    assert command[:6] == ["vllm", "serve", "Qwen/Qwen-Image-2.1", "--omni", "--load-format", "lowvram"]
    card = ("--vram", f"{figures['Free on the card']}MiB", "--reserve", f"{figures['Reserve']}MiB")
    flags = recipe_page.plan_flags(command)
    has_a_cap = any(flag.startswith("--vram") for flag in flags)
    found = plan(*() if has_a_cap else card, "--ram", f"{figures['Host budget']}MiB", *flags)
    assert found["fits"]
    planned = {
        "Weights on the card": found["device_bytes"],
        "Planned for the host": found["host_bytes"],
        "Moved in each step": found["step_bytes"] + found["spill_bytes"],
    }
    assert {row: round(size / MIB) for row, size in planned.items()} == {row: figures[row] for row in planned}
    assert found["vae_tiling"] == ("in tiles" in text)
    # The page's peak was measured, and the plan must foresee it. The allocator's cache fills up to the budget.
    assert found["device_bytes"] < figures["Peak on the card"] * MIB <= found["device_budget_bytes"]
