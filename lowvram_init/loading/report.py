"""The closing summary of a load."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from lowvram_init.quant.kernels import Kernel
from lowvram_init.system.sizes import mib, table

ERROR_LIMIT = 0.04  # well-behaved rows lose about 0.009 in int8 and 0.027 in FP8
_MOST_NAMED = 20


@dataclass
class ComponentReport:
    name: str
    quantized: Mapping[str, Kernel | None]  # by the layer's path; None for a kernel that is not ours
    kept: int  # linear layers that are not quantized
    kernels: list[str]
    device_bytes: int
    host_bytes: int
    file_bytes: int


@dataclass
class Report:
    components: list[ComponentReport]
    device_peak_bytes: int
    host_peak_bytes: int
    seconds: float
    lossy: dict[str, float] = field(default_factory=dict)  # by `component.checkpoint_name`
    notes: list[str] = field(default_factory=list)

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
            lines.append(f"Quantizing changes {len(worst)} layers by more than {ERROR_LIMIT:.0%}:")
            lines += [f"  {self.lossy[name]:.1%}  {name}" for name in worst[:_MOST_NAMED]]
            lines.append(f"To keep these as they are: {ignore_line(worst[:_MOST_NAMED])}")
        return "\n".join(lines)


def ignore_line(names: list[str]) -> str:
    return f'"ignore": {json.dumps(names)}'
