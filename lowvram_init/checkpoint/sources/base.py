"""What a source must do, and the choice among them."""

import abc
from typing import ClassVar, TypeVar

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.stored import StoredTensor

Checkpoint = dict[str, StoredTensor]
SOURCES: list["Source"] = []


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
                file.keep_checksums()
            return tensors
    foreign.refuse_other_formats(location.folder, location.names)
