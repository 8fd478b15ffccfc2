"""A journal of samples, as figures and as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from lowvram_init.system.sizes import mib, table

Event = Mapping[str, Any]
_PEAKS = {
    "device_peak_bytes": "device_peak",
    "nvml_peak_bytes": "nvml",
    "host_peak_bytes": "anonymous",
    "host_file_peak_bytes": "file",
}


def _peaks(samples: Sequence[Event]) -> dict[str, Any]:
    return {key: max((s[name] for s in samples if s[name] is not None), default=None) for key, name in _PEAKS.items()}


def summarize(events: Sequence[Event]) -> dict[str, Any]:
    samples, end = [event for event in events if event["event"] == "sample"], events[-1]
    components = {name: dict(sizes) for name, sizes in end.get("components", {}).items()}
    result = {"outcome": end["outcome"], "error": end["error"], "device": end.get("device"), **_peaks(samples)}
    result["seconds"] = samples[-1]["t"] if samples else None
    result["host_start_bytes"] = samples[0]["anonymous"] if samples else None
    loaded = end["outcome"] == "loaded"
    result["device_bytes"] = samples[-1]["device"] if loaded else None
    for key in ("host_bytes", "file_bytes"):
        result[key] = sum(sizes[key] for sizes in components.values()) if loaded else None
    for phase in events:
        if phase["event"] == "phase" and phase["name"].startswith("load."):
            during = [sample for sample in samples if phase["started"] <= sample["t"] <= phase["t"]]
            timing = _peaks(during) | {"seconds": phase["t"] - phase["started"]}
            components.setdefault(phase["name"].removeprefix("load."), {}).update(timing)
    return result | {"components": components}


def as_text(results: Mapping[str, Mapping[str, Any]]) -> str:
    columns = {"device_bytes": "on card", "host_bytes": "on host", "device_peak_bytes": "card peak"}
    if any(result["nvml_peak_bytes"] for result in results.values()):
        columns["nvml_peak_bytes"] = "NVML peak"
    columns |= {"host_peak_bytes": "anonymous peak", "host_file_peak_bytes": "file-backed peak"}

    def row(label: str, outcome: str, figures: Mapping[str, Any]) -> list[str]:
        sizes = ["-" if figures.get(key) is None else mib(figures[key]) for key in columns]
        return [label, outcome, *sizes, "-" if figures.get("seconds") is None else f"{figures['seconds']:.1f}"]

    rows = [["loader", "result", *columns.values(), "seconds"]]
    for loader, result in results.items():
        rows.append(row(loader, result["outcome"], result))
        rows += [row(f"  {name}", "", figures) for name, figures in result["components"].items()]
    ours = results["lowvram"]
    lines = [table(rows, left=2)]
    lines.append(f"Device: {ours['device']}. Host peaks include {mib(ours['host_start_bytes'] or 0)} held by imports.")
    return "\n".join(lines + [f"{loader}: {result['error']}" for loader, result in results.items() if result["error"]])
