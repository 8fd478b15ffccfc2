"""What the user asked for, checked once, whichever way it arrived."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowvram_init.errors import OptionError
from lowvram_init.planning.quantization import Quantization, parse_patterns
from lowvram_init.planning.request import Request
from lowvram_init.system.sizes import parse_size

KEYS = (
    "vram", "ram", "reserve", "size", "ignore", "include", "unused", "kernel", "cache_dir", "components", "loras",
    "watch", "references", "base", "models_dir", "lora_dir", "keep_alive", "prompt_cache",
)  # fmt: skip


def is_source(value: object) -> bool:
    """A path or a Hub name, or a list of them."""
    sources = value if isinstance(value, list | tuple) else [value]
    return bool(sources) and all(isinstance(one, str | os.PathLike) and str(one).strip() for one in sources)


@dataclass(frozen=True)
class Lora:
    """One entry of the `loras` option."""

    path: str
    scale: float = 1.0
    component: str | None = None  # the DiT that it is for, where a pipeline has two
    unused: tuple[str, ...] = ()  # the `unused` option: globs for its tensors that may fit no layer


def _loras(value: object, unused: tuple[str, ...]) -> tuple[Lora, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(replace(parse_lora(entry), unused=unused) for entry in entries)


def parse_lora(value: object) -> Lora:
    entry: dict[str, Any] = dict(value) if isinstance(value, Mapping) else {"path": value}
    path, scale, component = entry.pop("path", None), entry.pop("scale", 1), entry.pop("component", None)
    try:
        number = math.nan if isinstance(scale, bool) else float(scale)
    except (TypeError, ValueError):
        number = math.nan
    if entry or not is_source([path]) or not math.isfinite(number) or not isinstance(component, str | None):
        raise OptionError(f'The LoRA {value!r} must be a source, or have the form {{"path": SOURCE, "scale": 0.8}}.')
    return Lora(str(path).strip(), number, component)


def _references(value: object) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and len(text) <= 2):
        raise OptionError(f"references={value!r} must be the number of reference images, from 0 to 99.")
    return int(text)


def _folder(value: str | os.PathLike[str] | None) -> Path | None:
    return None if value is None else Path(value).expanduser()


def _keep_alive(value: object) -> float | None:
    """As in Ollama, a negative number keeps the weights on the card for good."""
    try:
        seconds = math.nan if isinstance(value, bool) else float(str(value))
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise OptionError(f"keep_alive={value!r} must be a number of seconds, as in 300, or -1 to keep the card.")
    return seconds if seconds >= 0 else None


def _components(value: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        raise OptionError(f'components={value!r} must be a mapping, such as {{"transformer": "tune.gguf"}}.')
    components = {}
    for name, given in value.items():
        sources = given if isinstance(given, list | tuple) else [given]
        if not is_source(given):
            raise OptionError(f"The component {name!r} is {given!r}. Give a file, a folder, a Hub file, or a list.")
        components[str(name).strip()] = tuple(str(one).strip() for one in sources)
    return components


@dataclass(frozen=True)
class Options:
    """As `docs/options.md` describes them."""

    quantization: Quantization = field(default_factory=Quantization)
    vram: int | None = None
    ram: int | None = None
    reserve: int | None = None
    gpu_memory_utilization: float | None = None
    size: Request | None = None
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    kernel: str | None = None
    cache_dir: Path | None = None
    components: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    loras: tuple[Lora, ...] = ()
    watch: bool = True
    references: int = 0
    base: str | None = None
    models_dir: Path | None = None
    lora_dir: Path | None = None
    keep_alive: float | None = None
    prompt_cache: bool = True
    trust_remote_code: bool = False  # It is no key, since vLLM has a flag of its own for it.

    def requests(self, usual: Sequence[Request]) -> list[Request]:
        """Those to plan for, largest first."""
        sizes = [replace(self.size, guided=usual[0].guided)] if self.size else usual
        return [replace(request, references=self.references) for request in sizes]

    @classmethod
    def parse(cls, given: Any, quantization: object = None, gpu_memory_utilization: float | None = None) -> Options:
        """`given` is the `lowvram` entry of `--additional-config`, or the same keys from Python or the CLI."""
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise OptionError(f'The lowvram options must be a mapping, such as {{"vram": "8GiB"}}, not {given!r}.')
        for key in given:
            if key not in KEYS:
                close = difflib.get_close_matches(str(key).lower(), KEYS, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(KEYS)}."
                raise OptionError(f"{key!r} is not a lowvram option. {hint}")
        if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
            raise OptionError(f"gpu_memory_utilization={gpu_memory_utilization} must be above 0 and at most 1.")
        values = {key: value for key, value in given.items() if value is not None}
        for key in ("kernel", "cache_dir", "base", "models_dir", "lora_dir"):
            if key in values and not (isinstance(values[key], str | os.PathLike) and str(values[key]).strip()):
                raise OptionError(f"{key}={values[key]!r} must be a non-empty string.")
        for key in ("watch", "prompt_cache"):
            if not isinstance(values.get(key, True), bool):
                raise OptionError(f"{key}={values[key]!r} must be true or false, with no quotes.")
        parsed = Quantization.parse(quantization)
        unused = parse_patterns(values.get("unused"), "unused")
        return cls(
            quantization=parsed,
            vram=parse_size(values["vram"], "vram") if "vram" in values else None,
            ram=parse_size(values["ram"], "ram") if "ram" in values else None,
            reserve=parse_size(values["reserve"], "reserve", may_be_zero=True) if "reserve" in values else None,
            gpu_memory_utilization=gpu_memory_utilization,
            size=Request.parse(values["size"]) if "size" in values else None,
            ignore=parse_patterns(values.get("ignore"), "ignore") + parsed.ignore,
            include=parse_patterns(values.get("include"), "include"),
            unused=unused,
            kernel=str(values["kernel"]).strip().lower() if "kernel" in values else None,
            cache_dir=_folder(values.get("cache_dir")),
            components=_components(values.get("components", {})),
            loras=_loras(values.get("loras", []), unused),
            watch=values.get("watch", True),
            references=_references(values.get("references", 0)),
            base=str(values["base"]).strip() if "base" in values else None,
            models_dir=_folder(values.get("models_dir")),
            lora_dir=_folder(values.get("lora_dir")),
            keep_alive=_keep_alive(values["keep_alive"]) if "keep_alive" in values else None,
            prompt_cache=values.get("prompt_cache", True),
        )
