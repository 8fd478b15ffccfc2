"""The closing summary of a load."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lowvram_init.loading.fill import WeightPlacement
from lowvram_init.loading.layout import final_tensors
from lowvram_init.model.model import Component, Model, Weight
from lowvram_init.planning.plan import Place
from lowvram_init.quant.kernels.base import Kernel
from lowvram_init.system.sizes import mib, table

_MOST_NAMED = 20


@dataclass(frozen=True)
class ComponentReport:
    """One row of the summary."""

    name: str
    quantized: Mapping[str, Kernel | None]  # by the layer's path; None for a kernel that is not ours
    kept: int  # linear layers that are not quantized
    kernels: list[str]
    device_bytes: int
    host_bytes: int
    file_bytes: int


@dataclass(frozen=True)
class Report:
    """What a load took, and what quantizing lost."""

    components: list[ComponentReport]
    device_peak_bytes: int
    host_peak_bytes: int
    seconds: float
    lossy: dict[str, float] = field(default_factory=dict)  # by `component.checkpoint_name`
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        rows = [["component", "kernel", "quantized", "kept", "card", "host", "mapped"]]
        for c in self.components:
            sizes = map(mib, (c.device_bytes, c.host_bytes, c.file_bytes))
            rows.append([c.name, ", ".join(c.kernels) or "-", str(len(c.quantized)), str(c.kept), *sizes])
        lines = [
            f"Loaded in {self.seconds:.1f} s. Peak on the card: {mib(self.device_peak_bytes)}. "
            f"Peak on the host: {mib(self.host_peak_bytes)} (anonymous).",
            table(rows, left=2),
            *self.notes,
        ]
        if self.lossy:
            worst = sorted(self.lossy, key=self.lossy.__getitem__, reverse=True)
            lines.append(f"Quantizing changes {len(worst)} layers by more than is usual for their format:")
            lines += [f"  {self.lossy[name]:.1%}  {name}" for name in worst[:_MOST_NAMED]]
            lines.append(f"To keep these as they are: {ignore_line(worst[:_MOST_NAMED])}")
        return "\n".join(lines)


def report_components(
    model: Model, placements: Mapping[Weight, WeightPlacement], kernels: Mapping[Weight, Kernel]
) -> list[ComponentReport]:
    """From the tensors themselves, not from the plan."""
    reports = []
    for component in model.components:
        quantized = [weight for weight in component.weights if weight.format]
        kept = sum(weight.format is None for weight in model.linear_weights(component))
        used = sorted({name for weight in quantized for name in _described(weight, kernels.get(weight))})
        sizes = _sizes(component, placements).values()
        reports.append(ComponentReport(component.name, {w.path: kernels.get(w) for w in quantized}, kept, used, *sizes))
    return reports


def _described(weight: Weight, kernel: Kernel | None) -> list[str]:
    assert weight.format is not None
    if kernel is None:
        return [weight.format.name]
    return [f"{part.format.name} {part.name}" for part in kernel.parts]


def _sizes(component: Component, placements: Mapping[Weight, WeightPlacement]) -> dict[Place, int]:
    sizes = dict.fromkeys(Place, 0)
    for weight in component.weights:
        mapped = sum(found.nbytes for found in placements[weight].ranges if found)
        sizes[Place.FILE] += mapped
        sizes[Place.HOST] -= mapped
        for tensor in final_tensors(weight):
            sizes[Place.HOST if tensor.is_cpu else Place.CARD] += tensor.nbytes
    return sizes


def worst_losses(model: Model, errors: Mapping[Weight, float]) -> dict[str, float]:
    return {
        f"{component.name}.{weight.checkpoint_names[0]}": errors[weight]
        for component in model.components
        for weight in component.weights
        if weight.format and errors.get(weight, 0) > weight.format.error_limit
    }


def ignore_line(names: list[str]) -> str:
    return f'"ignore": {json.dumps(names)}'
