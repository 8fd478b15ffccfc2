"""Alpha, which counts once: from a layer's own tensor, or else from the file's settings."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lowvram_init.checkpoint.stored import StoredTensor

_PLAIN_ENTRIES = ("lora_alpha", "alpha", "network_alpha", "ss_network_alpha")


def read_settings(metadata: Mapping[str, Any], config: Mapping[str, Any], has_peft_names: bool) -> dict[str, Any]:
    """PEFT's settings, from the header's entries and from the `config` beside the file. Raises ValueError."""
    entries = dict(metadata)
    if has_peft_names and "ss_network_module" in entries:
        # kohya's converters multiply alpha into the tensors as they rename them, and leave the trainer's header.
        entries.pop("ss_network_alpha", None)
    settings: dict[str, Any] = {}
    for name in _PLAIN_ENTRIES:
        with contextlib.suppress(KeyError, TypeError, ValueError):  # Trainers also write "None" and "Dynamic".
            settings.setdefault("lora_alpha", float(entries[name]))
    if str(entries.get("use_rslora")).lower() == "true":
        settings["use_rslora"] = True
    recorded = json.loads(entries.get("lora_adapter_metadata", "{}"))
    if not isinstance(recorded, dict):
        raise ValueError("its lora_adapter_metadata is not a JSON object")
    for given in (recorded, config):
        settings |= given
        if "alpha" in given and "lora_alpha" not in given:  # This is its name in PEFT's LoKr and LoHa.
            settings["lora_alpha"] = given["alpha"]
    return settings


@dataclass(frozen=True)
class Alpha:
    """All that one layer's file says about its scale."""

    tensor: StoredTensor | None
    settings: Mapping[str, Any]
    layer: str  # This is the name that PEFT's patterns are matched against.

    @classmethod
    def of(cls, key: str, tensor: StoredTensor | None, settings: Mapping[str, Any]) -> "Alpha":
        """diffusers records the settings under each component's name. Raises ValueError."""
        key = key.removeprefix("base_model.model.")
        head = key.partition(".")[0] + "."
        if head == "diffusion_model.":  # An export for ComfyUI renames the tensors, and not the settings.
            key = key.removeprefix(head)
            heads = ["unet.", "transformer.", head]
        else:
            heads = [head]
        own = dict(settings)
        for prefix in heads:
            own |= {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}
        alpha = cls(tensor, own, key)
        if tensor is not None and tensor.numel != 1:
            raise ValueError(f"has an alpha of the shape {list(tensor.shape)}, which is not one number")
        alpha._setting("lora_alpha", "alpha_pattern")
        alpha.configured_rank()
        return alpha

    def configured_rank(self) -> int | None:
        rank = self._setting("r", "rank_pattern")
        return int(rank) if rank else None

    def scaling(self, rank: int) -> float:
        configured = self._setting("lora_alpha", "alpha_pattern")
        alpha = configured if self.tensor is None else float(self.tensor.read().float())
        if alpha is None:
            return 1.0
        # A tensor that differs from the settings was written for readers that know no rsLoRA, and allows for it.
        is_pefts = configured is None or math.isclose(alpha, configured, rel_tol=2**-7)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") and is_pefts else rank)

    def _setting(self, name: str, patterns: str) -> float | None:
        """As in PEFT, the first pattern that matches the end of the layer's name counts."""
        names = (self.layer, self.layer.partition(".")[2])
        try:
            value = self.settings.get(name)
            for pattern, own in (self.settings.get(patterns) or {}).items():
                if any(re.fullmatch(rf"(.*\.)?({pattern})", layer) for layer in names):
                    value = own
                    break
            number = None if value is None else float(value)
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise ValueError(f"has settings whose {name} or {patterns} cannot be read ({error})") from error
        if number is not None and not math.isfinite(number):
            raise ValueError(f"has settings whose {name} is {number}")
        return number
