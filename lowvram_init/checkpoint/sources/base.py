"""What a source must do, and the choice among them."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from lowvram_init.checkpoint import foreign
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


class Source(abc.ABC):
    """One kind of checkpoint."""

    priority: ClassVar[int] = 0  # the higher is asked first

    @abc.abstractmethod
    def recognises(self, location: Location) -> bool:
        """From the files' names."""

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
            return source.open(location)
    foreign.refuse_other_formats(location.folder, location.names)
