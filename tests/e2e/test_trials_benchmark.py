"""The full-size trials are too long for CI, but they read the recipes, so an edit of a page can break them."""

import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_trial_that_the_manual_cites_exists(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    trials = runpy.run_path(str(ROOT / "benchmarks/full_size_trials.py"))["TRIALS"]
    manual = "".join(page.read_text() for folder in ("docs", "recipes") for page in (ROOT / folder).glob("*.md"))
    cited = {name for names in re.findall(r"full_size_trials\.py\s([-.\w\s]+)`", manual) for name in names.split()}
    assert {"recipe-16gb", "ltx-2.3-6gb"} <= cited <= trials.keys()
    assert {"recipe-2gb", "recipe-references", "recipe-video"} <= trials.keys()
