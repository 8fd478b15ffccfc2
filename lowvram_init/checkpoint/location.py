"""Where a component's weights are. Naming a place needs no torch, and only reading its header does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.suffixes import is_safetensors

if TYPE_CHECKING:
    from lowvram_init.checkpoint.header import Header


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
        if self.file or self.patterns:
            return True
        return any(is_safetensors(name.partition(".index.")[0]) for name in self.names)

    @functools.cached_property
    def header(self) -> Header:
        """Of its safetensors files together, as they are stored. Several sources look at it."""
        from lowvram_init.checkpoint import shards
        from lowvram_init.checkpoint.header import Header, parse_header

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
