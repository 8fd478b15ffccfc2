"""The `quantization` option. It holds formats by name, so that a plan from stored sizes needs no torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lowvram_init.errors import OptionError

if TYPE_CHECKING:
    from lowvram_init.quant.formats import Format

AUTO, NONE = "auto", "none"
BUILT_IN = ("fp8", "int4", "int8", "int8-convrot")  # any other name is looked up among the registered formats


@dataclass(frozen=True)
class Quantization:
    """The format for every DiT and text encoder, and the exceptions by component.

    A component gets the format of the longest key that its name starts with, or else the default. `auto` stands as
    int8 until `resolved` puts the chosen formats in its place, so that the options can be checked before the choice.
    """

    default: str | Format | None = None  # a torchao config has no name, and is held as a format
    components: Mapping[str, str | Format | None] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    automatic: frozenset[str] = frozenset()  # the keys that were `auto`, "" for the default. They are int8 until chosen

    def __bool__(self) -> bool:
        return self.default is not None or any(self.components.values())

    def _key(self, component: str) -> str:
        # As in vLLM-Omni, `text_encoder` covers `text_encoder_2` unless that has an entry of its own.
        return max((key for key in self.components if component.startswith(key)), key=len, default="")

    def _asked(self, component: str) -> str | Format | None:
        return self.components.get(self._key(component), self.default)

    def format(self, component: str) -> Format | None:
        from lowvram_init.quant.formats import FORMATS

        asked = self._asked(component)
        return FORMATS[asked] if isinstance(asked, str) else asked

    def format_name(self, component: str) -> str:
        asked = self._asked(component) or NONE
        return asked if isinstance(asked, str) else asked.name

    def names(self, component: str) -> bool:
        """Whether it says anything of this component."""
        return self.default is not None or self._key(component) in self.components

    def is_automatic(self, component: str) -> bool:
        return self._key(component) in self.automatic

    def resolved(self, formats: Mapping[str, str]) -> Quantization:
        """With these formats, by name, for the components that were left to us."""
        chosen = {component: _parse_format(name) for component, name in formats.items()}
        return Quantization(self.default, {**self.components, **chosen}, self.ignore)

    @classmethod
    def parse(cls, value: object) -> Quantization:
        if isinstance(value, Quantization):
            return value
        given = value if isinstance(value, Mapping) and "method" not in value else {"default": value}
        formats, ignore, automatic = {}, [], set()
        for name, item in given.items():
            key = "" if name == "default" else str(name)
            method, layers = _method_and_layers(item)
            ignore += [f"{key}*{part}*" for part in layers]
            if isinstance(method, str) and method.strip().lower() == AUTO:
                automatic.add(key)
            formats[key] = "int8" if key in automatic else _parse_format(method)
        return cls(formats.pop("", None), formats, tuple(ignore), frozenset(automatic))


def _method_and_layers(value: object) -> tuple[object, tuple[str, ...]]:
    """vLLM-Omni's form names the layers to leave out too."""
    if not isinstance(value, Mapping):
        return value, ()
    if "method" not in value or set(value) - {"method", "ignored_layers"}:
        raise OptionError(f'quantization {dict(value)!r} must have the form {{"method": "int8"}}.')
    return value["method"], parse_patterns(value.get("ignored_layers"), "ignored_layers")


def _parse_format(value: object) -> str | Format | None:
    name = value.strip().lower().replace("_", "-") if isinstance(value, str) else None
    if value is None or name == NONE:
        return None
    if name in BUILT_IN:
        return name
    from lowvram_init.quant.formats import FORMATS
    from lowvram_init.quant.formats.torchao import Torchao, is_torchao_config

    if name in FORMATS:
        return name
    if is_torchao_config(value):
        return Torchao(value)
    names = ", ".join([AUTO, *sorted(FORMATS)])
    raise OptionError(f"quantization {value!r} is not one that lowvram makes. Use {names} or a torchao config.")


def read_quantization(value: Any) -> Any:
    """On a command line, the form with one method for each component is JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith("{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"--quantization {value[:200]!r} is not valid JSON ({error}). Check its quotes.") from error


def parse_patterns(value: object, option: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item.strip() for item in items):
        raise OptionError(f'{option}={value!r} must be a list of patterns, such as ["*img_mlp*"].')
    return tuple(item.strip() for item in items)
