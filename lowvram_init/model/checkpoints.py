"""The checkpoints that a model opens while it is built."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint, Location, open_checkpoint
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError
from lowvram_init.quant.formats.base import all_finite


class Changes(Protocol):
    """What is added to the stored values, such as LoRAs."""

    def apply(self, subfolder: str, checkpoint: Checkpoint) -> Checkpoint: ...

    def refuse_unapplied(self) -> None: ...


class CheckpointSet:
    """Opens each once, and remembers it by its folder."""

    def __init__(
        self,
        repository: Repository,
        plan_only: bool = False,
        replaced: Mapping[str, Checkpoint] | None = None,
        changes: Changes | None = None,
    ) -> None:
        """`replaced` has, by subfolder, weights that come from elsewhere. A plan downloads nothing it can spare."""
        self.repository, self.plan_only = repository, plan_only
        self.changes = changes
        self.replaced = {repository.folder / subfolder: found for subfolder, found in (replaced or {}).items()}
        # By folder, what its tensors go through as they are opened, before any change is added to them.
        self.readers: dict[Path, Callable[[Checkpoint], Checkpoint]] = {}
        self.by_folder: dict[Path, Checkpoint] = {}
        self._opened: dict[tuple[object, ...], Checkpoint] = {}

    @property
    def has_quantized(self) -> bool:
        known = (*self.replaced.values(), *self.by_folder.values())
        return any(tensor.is_quantized for tensors in known for tensor in tensors.values())

    def locate(
        self, model: str | os.PathLike[str], subfolder: str | None, revision: str | None = None
    ) -> tuple[Repository, str]:
        """A constructor may name the model by its id or by a folder in it, or name another model."""
        main, path = self.repository, Path(os.path.abspath(os.path.expanduser(model)))
        if os.fspath(model) == main.name:
            return main, subfolder or ""
        for root in (main.folder, main.readable_folder):
            if path.is_relative_to(root) and path.is_dir():
                return main, os.path.join(path.relative_to(root), subfolder or "")
        return Repository(model, revision), subfolder or ""

    def open(
        self, repository: Repository, subfolder: str, variant: str | None = None, patterns: Sequence[str] | None = None
    ) -> Checkpoint:
        folder = repository.folder / subfolder
        key = (folder, variant, tuple(patterns or ()))
        if key not in self._opened:
            location = Location(repository, subfolder, variant, patterns)
            tensors = self.replaced.get(folder) or open_checkpoint(location)
            if folder in self.readers:
                tensors = self.readers[folder](tensors)
            if self.changes and repository is self.repository:
                tensors = self.changes.apply(self._subfolder(folder), tensors)
            self._opened[key] = tensors
        self.by_folder.setdefault(folder, {}).update(self._opened[key])
        return dict(self._opened[key])

    def _subfolder(self, folder: Path) -> str:
        return "/".join(folder.relative_to(self.repository.folder).parts)

    def fetch_everything(self, subfolder: str = "") -> bool:
        """For code that opens files by itself, and does not say which. Says whether anything was missing."""
        remote = [path for path in self.repository.remote_files(subfolder) if path.parent not in self.replaced]
        self.repository.fetch(remote)
        return bool(remote)


def read_whole(tensor: StoredTensor, must_be_finite: bool = True) -> Tensor:
    """For a model that needs a tensor's values while it is built."""
    values = tensor.read()
    if must_be_finite and not all_finite(values):
        raise non_finite(tensor, tensor.name, values.dtype)
    return values


def non_finite(source: StoredTensor | Tensor, label: str, dtype: torch.dtype) -> CheckpointError:
    where = f"{source.path}: tensor {source.name!r}" if isinstance(source, StoredTensor) else f"Tensor {label!r}"
    if dtype == torch.float16 and source.dtype != dtype:
        return CheckpointError(f"{where} holds NaN, infinity or values too large for float16. Try bfloat16.")
    return CheckpointError(f"{where} holds NaN or infinity. Download the file again, or use another checkpoint.")
