"""Gather everything that is wrong between a checkpoint and its model, to report it at once."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError, listed

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Audit:
    """The mismatches found so far."""

    def __init__(self, unused: Sequence[str] = ()) -> None:
        self._unused = unused
        self._problems: list[str] = []
        self._any_surplus = False
        self.notes: list[str] = []  # on mismatches that do no harm
        self.blamed: set[Tensor] = set()  # parameters whose lack of values is among the problems

    def missing(self, folder: Path, name: str) -> None:
        self._problems.append(f"{folder} lacks the tensor {name!r}")

    def misfit(self, tensor: StoredTensor, cause: str) -> None:
        self._problems.append(f"{tensor.path}: {tensor.name!r} has shape {list(tensor.shape)}, {cause}")

    def surplus(self, tensor: StoredTensor, component: str) -> None:
        names = (tensor.name, f"{component}.{tensor.name}")
        if any(fnmatch.filter(names, pattern) for pattern in self._unused):
            return
        self._any_surplus = True
        self._problems.append(f"{tensor.path}: the model has no place for {tensor.name!r}")

    def close(self) -> None:
        if self._problems:
            spare = ' If a tensor is meant to be left out, name it in the "unused" option.' if self._any_surplus else ""
            raise CheckpointError(
                f"The weights do not match the model's config:{listed(self._problems)}\n"
                f"Download the config and the weights again, from one revision.{spare}"
            )


def absent_sources(name: str, sources: Mapping[str, Sequence[str]]) -> list[str]:
    """The checkpoint's names for what parameter `name` lacks, judged by the same layer in the other blocks.

    `sources` lists the checkpoint tensors that went to each parameter.
    """
    numbers = _NUMBER.findall(f".{name}")

    def renumbered(source: str) -> str:
        ours = iter(numbers)
        return _NUMBER.sub(lambda match: next(ours, match[0]), f".{source}")[1:]

    layer = _NUMBER.sub("", f".{name}")
    peers = (found for other, found in sources.items() if _NUMBER.sub("", f".{other}") == layer)
    expected = {renumbered(source) for found in peers for source in found}
    return sorted(expected - set(sources.get(name, ())))
