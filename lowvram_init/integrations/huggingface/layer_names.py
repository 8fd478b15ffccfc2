"""Which of a model's tensors a layer's name means, in diffusers' or the original spelling, with dots or underscores.

It needs only the model's config and the shapes of its tensors, so it serves a loaded model as well as a checkpoint.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lowvram_init.checkpoint.stored import Rows, as_rows
from lowvram_init.integrations.families.family import Converter
from lowvram_init.integrations.families.renames import renamed
from lowvram_init.integrations.huggingface import converters, original_names

_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer)[._])+")
_NUMBER = re.compile(r"(?<![a-zA-Z\d])\d+(?![a-zA-Z\d])")
_LAST_WORD = re.compile(r"[._][^._]+(?=\.[^.]+$)")  # of a layer's name, in front of the tensor's
_MOST_OPEN_SEPARATORS = 10
# XLabs and older diffusers name a layer by the attention processor that held its LoRA.
_PROCESSORS = (
    (r"(double_blocks\.\d+)\.processor\.(qkv|proj)_lora1$", r"\1.img_attn.\2"),
    (r"(double_blocks\.\d+)\.processor\.(qkv|proj)_lora2$", r"\1.txt_attn.\2"),
    (r"(single_blocks\.\d+)\.processor\.proj_lora$", r"\1.linear2"),
    (r"self_attn\.to_(q|k|v|out)_lora$", r"self_attn.\1_proj"),
    (r"\.processor\.(\w+?)(_lora)?$", r".\1"),
    (r"(\.to_(q|k|v|out))_lora$", r"\1"),
)
_XLABS_QKV = re.compile(r"(single_blocks\.\d+)\.processor\.qkv_lora")


class Span(NamedTuple):
    """Rows of one of the model's tensors. A layer that a file names is a list of these, one under the other."""

    name: str
    start: int
    size: int


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _pattern(name: str) -> str:
    """What a name has in common with the same layer's in the other blocks."""
    return _NUMBER.sub("#", name)


class LayerNames:
    """Finds a layer among one model's own names, and then among those of its original release.

    The original names come from the converter that loads an original checkpoint, which is traced on meta tensors. So a
    change to a fused or reordered layer goes the way of the weight's own rows. Most converters rename whatever they
    are given, and get the name in question. The others ask for each tensor by name, and so list the names themselves.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]], config: Mapping[str, Any]) -> None:
        self._shapes, self._config = shapes, config
        self._is_encoder = "_class_name" not in config
        self._own: dict[str, list[str]] = {}
        for name in shapes:
            self._own.setdefault(self._spelled(name), []).append(name)
        self._patterns = {_pattern(name) for name in self._own}
        self._separators: dict[str, list[Sequence[str]]] = {}

    def find(self, layer: str, leaf: str) -> list[Span]:
        """The rows of the layer's tensor `leaf`, in the order that they have under this name. Empty if it has none."""
        if block := _XLABS_QKV.fullmatch(layer):
            return self.find(f"{block[1]}.linear1", leaf)[:3]
        layer = renamed(layer, _PROCESSORS)
        names = [f"{layer}.{leaf}"]
        if leaf == "weight":  # Some originals call a norm's weight its scale, and ComfyUI names a bare tensor in full.
            names += [f"{layer}.scale", layer]
        if layer.endswith("to_out"):
            names.append(f"{layer}.0.{leaf}")
        for lookup in (self._as_own, self._as_original):
            for name in names:
                if spans := lookup(name):
                    return spans
        return []

    def _spelled(self, name: str) -> str:
        """transformers' versions and classes differ in what they put in front of a name."""
        return _flat(_WRAPPERS.sub("", name) if self._is_encoder else name)

    def _own_name(self, name: str) -> str | None:
        found = [name] if name in self._shapes else self._own.get(self._spelled(name), [])
        return found[0] if len(found) == 1 else None

    def _as_own(self, name: str) -> list[Span]:
        own = self._own_name(name)
        return [Span(own, 0, as_rows(self._shapes[own])[0])] if own else []

    def _as_original(self, name: str) -> list[Span]:
        if self._listed:
            return self._listed.get(_flat(name), [])
        if self._converter is None:
            return []
        for spelling in self._with_dots(_WRAPPERS.sub("", name) if self._is_encoder else name):
            traced = self._trace(spelling)
            # A converter may look only for a word in a name, and so take a longer name for the same layer.
            shorter = _LAST_WORD.sub("", spelling)
            if traced and (shorter == spelling or self._trace(shorter).keys() != traced.keys()):
                return self._by_original(traced).get(spelling, [])
        return []

    @functools.cached_property
    def _converter(self) -> Converter | None:
        return original_names.find_converter(self._config)

    @functools.cached_property
    def _listed(self) -> dict[str, list[Span]]:
        """All the original names, flattened, where they can be listed."""
        if aliases := original_names.unet_names(self._shapes, self._config):
            return {_flat(original): self._as_own(own) for original, own in aliases.items()}
        seeds = original_names.seeds(self._shapes, self._config)
        if not seeds or self._converter is None:
            return {}
        traced = converters.trace_names(seeds, self._converter, self._config, on_demand=True)
        return {_flat(name): spans for name, spans in self._by_original(traced).items()}

    def _trace(self, name: str) -> dict[str, list[Rows]]:
        return converters.trace_names([name], self._converter, self._config) if self._converter else {}

    def _with_dots(self, name: str) -> Iterator[str]:
        """A flattened name does not say which underscores were dots, so the converter is asked about each choice.

        The choices that it takes are remembered for the same layer in the other blocks.
        """
        layer, dot, leaf = name.rpartition(".")
        if "." in layer:
            yield name
            return
        words = (layer or leaf).split("_")
        ending = dot + leaf if layer else ""

        def joined(separators: Sequence[str]) -> str:
            return "".join(word + separator for word, separator in zip(words, (*separators, ending), strict=True))

        def is_taken(separators: Sequence[str]) -> bool:
            made = self._trace(joined(separators))
            return bool(made) and all(_pattern(self._spelled(own)) in self._patterns for own in made)

        # An index in front of the last word is a block's. The last word may be part of a name, as in `tmlp_0`.
        key = _pattern("_".join(words[:-1])) + f"_{words[-1]}{ending}"
        if key not in self._separators:
            choices = ["." if word.isdigit() else "._" for word in words[:-1]]
            is_short = sum(len(choice) > 1 for choice in choices) <= _MOST_OPEN_SEPARATORS
            taken = filter(is_taken, itertools.product(*choices)) if is_short else iter(())
            self._separators[key] = list(itertools.islice(taken, 1))
        yield from map(joined, self._separators[key])

    def _by_original(self, traced: Mapping[str, Sequence[Rows]]) -> dict[str, list[Span]]:
        """Turns a trace around, and gives its shares the heights of the model's tensors."""
        found: dict[str, list[tuple[Rows, Span | None]]] = {}
        for name, runs in traced.items():
            own = self._own_name(name)
            height = as_rows(self._shapes[own])[0] if own else 0
            total, top = sum(run.size for run in runs), 0
            for run in runs:
                span = Span(own, top * height // total, run.size * height // total) if own else None
                found.setdefault(run.tensor.name, []).append((run, span))
                top += run.size
        layers = {}
        for original, pieces in found.items():
            pieces.sort(key=lambda piece: piece[0].start)
            spans = [span for _, span in pieces if span]
            is_whole = sum(run.size for run, _ in pieces) == pieces[0][0].tensor.shape[0]
            widths = {as_rows(self._shapes[span.name])[1] for span in spans}
            if is_whole and len(spans) == len(pieces) and len(widths) == 1:
                layers[original] = spans
        return layers
