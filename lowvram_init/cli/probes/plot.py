"""Memory over time, for `lowvram measure --plot`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lowvram_init.system.sizes import MIB

_COLOURS = {"lowvram": "#1f6fb2", "stock": "#c0392b"}


def draw(runs: Mapping[str, tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    card, host = figure.subplots(1, 2, sharex=True)
    for loader, (result, samples) in runs.items():
        times, colour = [sample["t"] for sample in samples], _COLOURS[loader]
        lines = [(card, "device", "-", ""), (card, "nvml", ":", ", NVML")]
        lines += [(host, "anonymous", "-", ", anonymous"), (host, "file", ":", ", file-backed")]
        for axes, key, style, label in lines:
            if samples and samples[0][key] is not None:
                axes.plot(times, [s[key] / MIB for s in samples], style, color=colour, label=loader + label)
        if samples and result["outcome"] != "loaded":
            point = (times[-1], result["device_peak_bytes"] / MIB)
            card.plot(*point, "x", color=colour, markersize=9, markeredgewidth=2)
            card.annotate(result["outcome"], point, xytext=(8, -4), textcoords="offset points", color=colour)
    for axes, title in ((card, f"Card ({runs['lowvram'][0]['device']})"), (host, "Host")):
        axes.set(title=title, xlabel="seconds", ylabel="MiB", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(path)
