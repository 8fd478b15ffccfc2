"""What a source must do, and the choice among them."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from lowvram_init.checkpoint import foreign, shards
from lowvram_init.checkpoint.header import Header, parse_header
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.stored import StoredTensor

Checkpoint = dict[str, StoredTensor]
SOURCES: list["Source"] = []


@dataclass(frozen=True)
class Location:
    """Where one component's weights are: a folder of a repository, or one file in that folder."""

    repository: Repository
    subfolder: str = ""
    variant: str | None = None
    patterns: Sequence[str] | None = None  # name the folder's files outright, where a model does that
    file: str | None = None

    @property
    def folder(self) -> Path:
        return self.repository.folder / self.subfolder

    @property
    def names(self) -> list[str]:
        return [self.file] if self.file else self.repository.names(self.subfolder)

    @property
    def has_safetensors(self) -> bool:
        return bool(self.file or self.patterns) or any(".safetensors" in name for name in self.names)

    @functools.cached_property
    def header(self) -> Header:
        """Of its safetensors files together, as they are stored. Several sources look at it."""
        if self.file:
            return parse_header(self.repository.open_file(self.folder / self.file))
        if self.has_safetensors:
            return shards.read_headers(self.repository, self.subfolder, self.variant, self.patterns)
        return Header({}, {})

    @functools.cached_property
    def quantization_config(self) -> Any:
        config = self.repository.read_json(self.folder / "config.json") if "config.json" in self.names else {}
        return config.get("quantization_config") or {}

    def refuse_unknown_quantization(self) -> None:
        if not foreign.is_known_quantization(self.quantization_config):
            foreign.refuse_quantized_config(self.folder / "config.json", self.quantization_config)


class Source(abc.ABC):
    """One kind of checkpoint."""

    priority: ClassVar[int] = 0  # the higher is asked first

    @abc.abstractmethod
    def recognises(self, location: Location) -> bool:
        """From the files' names, or their header."""

    @abc.abstractmethod
    def open(self, location: Location) -> Checkpoint:
        """Its tensors, from headers alone. Whatever would change values and is not understood must be refused."""


S = TypeVar("S", bound=type[Source])


def register(source: S) -> S:
    SOURCES.append(source())
    SOURCES.sort(key=lambda known: -known.priority)
    return source


def open_checkpoint(location: Location) -> Checkpoint:
    for source in SOURCES:
        if source.recognises(location):
            tensors = source.open(location)
            for file in {tensor.file for tensor in tensors.values() if tensor.is_quantized}:
                file.best_mapped = True
            return tensors
    foreign.refuse_other_formats(location.folder, location.names)
