"""Each recipe's command, planned at full size, gives the recipe's figures.

The peaks need a full-size server, so `scripts/full_size_trials.py` holds the recipes to those.
"""

import json
import shlex
from pathlib import Path

import pytest
import recipe_page

from lowvram_init.system.sizes import MIB

pytestmark = pytest.mark.slow
RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.mark.parametrize("gigabytes", [4, 8, 16, 24])
def test_a_recipe_is_true(gigabytes, full, cli):
    text = (RECIPES / f"{gigabytes}gb.md").read_text()
    command, figures = recipe_page.read(text)
    assert command[:6] == ["vllm", "serve", "Qwen/Qwen-Image-2.1", "--omni", "--load-format", "lowvram"]
    free, reserve = figures["Free on the card"], ("--reserve", f"{figures['Reserve']}MiB")
    status, out, _ = cli("plan", full, *command[6:], "--vram", f"{free}MiB", *reserve, "--ram", "20GiB", "--json")
    plan = json.loads(out)
    assert (status, plan["size"]) == (0, "1024x1024")
    assert shlex.split(plan["command"])[3 : len(command)] == command[3:]
    names = {
        "device_bytes": "Weights on the card",
        "host_bytes": "Weights on the host",
        "step_bytes": "Moved in each step",
    }
    assert {name: round(plan[key] / MIB) for key, name in names.items()} == {n: figures[n] for n in names.values()}
    assert plan["vae_tiling"] == ("in tiles" in text)
    # The page's peak was measured, and the plan must foresee it. The allocator's cache fills up to the budget.
    assert plan["device_bytes"] < figures["Peak on the card"] * MIB <= plan["device_budget_bytes"]
