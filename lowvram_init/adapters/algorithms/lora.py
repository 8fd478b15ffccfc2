"""LoRA, and LoCon for convolutions: the change is `up @ down`."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from lowvram_init.adapters.algorithms.base import ALL, NAMED, Adapter, Reader, read_values, register
from lowvram_init.adapters.algorithms.difference import BiasDifference
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.quant.linear import Arithmetic

_UP_BLOCK, _DOWN_BLOCK = 1 << 21, 1 << 18  # elements


def _ending(letter: str, word: str) -> str:
    """PEFT's spelling, kohya's, diffusers' older ones, and XLabs'."""
    after_processor = rf"((?<=_lora\.)|(?<=_lora\d\.)){word}"
    return rf"(lora_{letter}{NAMED}|lora[._]{word}|lora_linear_layer\.{word}|{after_processor})(\.weight)?"


def _merge(weight: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    from comfy_kitchen import adapters as kitchen

    return kitchen.lora_merge(weight, *factors)


def _bypass(x: Tensor, factors: Sequence[Tensor], rows: slice, columns: slice) -> Tensor:
    from comfy_kitchen import adapters as kitchen

    return kitchen.lora_bypass(x, *factors)


@register
class Lora(Adapter):
    """PEFT's `fan_in_fan_out` marks layers that store their weight transposed, as GPT-2's do."""

    endings: ClassVar[Mapping[str, str]] = {
        "down": _ending("A", "down"),
        "up": _ending("B", "up"),
        "mid": r"lora_mid\.weight",
    }
    is_low_rank = True
    arithmetic = Arithmetic(_merge, _bypass)
    _up, _down = "up", "down"

    @property
    def rank(self) -> int:
        return self.shape_of(self._down)[0]

    @property
    def _is_transposed(self) -> bool:
        return bool(self.alpha.settings.get("fan_in_fan_out"))

    @property
    def stored_down(self) -> StoredTensor | None:
        down = self.tensors[self._down]
        return down if down.is_plain and not self._is_transposed and "mid" not in self.tensors else None

    def check(self) -> None:
        shape = self.product_shape(self._up, self._down, "mid")
        self.require_shape(shape[::-1] if self._is_transposed else shape)

    def factors(self, rows: slice, columns: slice, read: Reader) -> list[Tensor]:
        down = self.read_down(self._down, "mid", read)
        if self._is_transposed:
            return [down.T[rows], read(self.tensors[self._up], columns).T]
        return [read(self.tensors[self._up], rows), down[ALL, columns]]

    def merged(self, values: Tensor, start: int, strength: float) -> Tensor:
        """In blocks, since each loading thread would otherwise hold both halves in float32."""
        if self._is_transposed or "mid" in self.tensors:
            return super().merged(values, start, strength)
        result, height = values.clone(), max(1, _UP_BLOCK // self.rank)
        for top in range(0, len(result), height):
            rows = result[top : top + height]
            up = self.tensors[self._up].read_rows(start + top, len(rows))
            step = max(1, _DOWN_BLOCK // max(rows.shape))
            for first in range(0, self.rank, step):
                ranks = slice(first, first + step)
                down = read_values(self.tensors[self._down], ranks)
                rows.addmm_(up[ALL, ranks].float(), down, alpha=strength * self.scaling)
        return result


@register
class EmbeddingLora(Lora):
    """PEFT's LoRA of an embedding, whose product is transposed."""

    _up, _down = "embedding up", "embedding down"
    endings: ClassVar[Mapping[str, str]] = {_down: f"lora_embedding_A{NAMED}", _up: f"lora_embedding_B{NAMED}"}
    _is_transposed = True


@register
class LoraBias(BiasDifference):
    """The bias of PEFT's `lora_B`, which alpha scales with the rest."""

    endings: ClassVar[Mapping[str, str]] = {"up bias": rf"(lora_B{NAMED}|lora_up)\.bias"}

    @property
    def rank(self) -> int:
        return self.shape_of("down")[0]

    def check(self) -> None:
        self.shape_of("down")
        super().check()
