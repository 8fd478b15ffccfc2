"""Build a model with as little in memory as its own code allows."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.index import Checkpoint, open_checkpoint
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, LowVramError, UnsupportedError, first_line
from lowvram_init.loading.chunks import all_finite, non_finite
from lowvram_init.model.audit import Audit
from lowvram_init.model.model import Component, Model, Role, collect_weights
from lowvram_init.model.skeleton import Skeleton
from lowvram_init.quant.formats import FORMATS
from lowvram_init.system.phases import phase
from lowvram_init.system.shortage import is_shortage


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


class CheckpointSet:
    """The checkpoints that a model opens while it is built."""

    def __init__(self, repository: Repository, headers_only: bool = False) -> None:
        """With `headers_only`, nothing is downloaded that a plan can do without."""
        self.repository, self.headers_only = repository, headers_only
        self.by_folder: dict[Path, Checkpoint] = {}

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
        found = open_checkpoint(repository, subfolder, variant, patterns=patterns)
        if repository is not self.repository and not self.headers_only:
            repository.fetch(tensor.path for tensor in found.values())
        known = self.by_folder.setdefault(repository.folder / subfolder, {})
        return {name: known.setdefault(name, t) if known.get(name, t) == t else t for name, t in found.items()}

    def read(self, tensor: StoredTensor, must_be_finite: bool = True) -> Tensor:
        """One tensor, whole, for a model that needs its values while it is built."""
        values = self.repository.read_tensor(tensor)
        if tensor.format and tensor.scales:
            scales = self.repository.read_tensor(tensor.scales)
            values = FORMATS[tensor.format].dequantize(values, scales, torch.float32)
        if must_be_finite and values.is_floating_point() and not all_finite(values):
            raise non_finite(tensor, tensor.name, values.dtype)
        return values


@dataclass
class BuildContext:
    """One construction. The integration's builder fills `real` and `whole_sources` with what it could not defer."""

    checkpoints: CheckpointSet
    skeleton: Skeleton
    audit: Audit
    whole: Container[str]  # sources to pass to the model with their values
    real: set[Tensor] = field(default_factory=set)
    whole_sources: set[str] = field(default_factory=set)
    missing: set[Tensor] = field(default_factory=set)  # parameters that the audit already names
    notes: list[str] = field(default_factory=list)


Parts = Iterable[tuple[str, Role, nn.Module]]


def assemble(checkpoints: CheckpointSet, build: Callable[[BuildContext], Parts], unused: Sequence[str] = ()) -> Model:
    """Try with everything deferred, then with the parameters that need it in memory, then the ordinary way."""
    real: set[int] = set()
    whole: set[str] = set()
    with phase("build"), torch.inference_mode(False):
        for _ in range(3):
            context = BuildContext(checkpoints, Skeleton(real), Audit(unused), whole)
            model = _try(context, build, may_fail=True)
            if model is None:
                break
            needed = _still_needed(context, model)
            if needed == set() and not context.whole_sources:
                context.audit.close()
                return _noted(model)
            if needed is None or (needed <= real and context.whole_sources <= whole):
                break
            real, whole = real | needed, whole | context.whole_sources
        context = BuildContext(checkpoints, Skeleton(_Everything()), Audit(unused), _Everything())
        model = _try(context, build, may_fail=False)
        assert model is not None
        context.audit.close()
        if left := [weight.name for weight in model.weights() if weight.tensor.is_meta and not weight.slices]:
            raise UnsupportedError(
                f"{checkpoints.repository.name} leaves {left[0]!r} without values. Use the stock loader."
            )
        return _noted(model)


def _try(context: BuildContext, build: Callable[[BuildContext], Parts], may_fail: bool) -> Model | None:
    try:
        parts = list(build(context))
    except LowVramError:
        raise
    except Exception as error:  # the model's own constructor, on a config from the user's files
        if is_shortage(error):
            raise
        if may_fail and any(sign in str(error).lower() for sign in ("meta ", "meta!", "'meta'", "set_data")):
            return None
        context.audit.close()
        raise CheckpointError(
            f"{context.checkpoints.repository.name} cannot be built from its config files ({first_line(error)}). "
            "Check that the folder is complete, and that the installed libraries know this model."
        ) from error
    taken: set[Tensor] = set()
    slices = context.skeleton.slices
    components = [Component(name, role, module, collect_weights(module, slices, taken)) for name, role, module in parts]
    if _strays(context.skeleton, taken):
        gc.collect()  # most are layers that the constructor threw away
        if strays := nn.ModuleList(_strays(context.skeleton, taken)):
            components.append(Component("unlisted", Role.OTHER, strays, collect_weights(strays, slices, taken)))
    components = [component for component in components if component.weights]
    return Model(context.checkpoints.repository, components, context.checkpoints.by_folder, notes=context.notes)


def _strays(skeleton: Skeleton, taken: set[Tensor]) -> list[nn.Module]:
    """Modules that the model holds outside its tree of submodules."""
    return [m for m in skeleton.modules if any(p not in taken for p in m.parameters(recurse=False))]


def _still_needed(context: BuildContext, model: Model) -> set[int] | None:
    """The numbers of the parameters to keep real next time. None where something on meta has no number."""
    empty = [w.tensor for w in model.weights() if w.tensor.is_meta and not w.slices and w.tensor not in context.missing]
    numbers = {context.skeleton.number_of(tensor) for tensor in (*empty, *context.real)}
    modules = (module for component in model.components for module in component.module.modules())
    derived = any(isinstance(v, Tensor) and v.is_meta for module in modules for v in vars(module).values())
    known = {number for number in numbers if number is not None} | context.skeleton.needed
    return None if (derived or None in numbers) and not known and not context.whole_sources else known


def _noted(model: Model) -> Model:
    for component in model.components:
        parameters = [weight for weight in component.weights if weight.is_parameter]
        if count := sum(not weight.sources for weight in parameters):
            model.notes.append(
                f"{component.name}: {count} of {len(parameters)} parameters could not be deferred, and were loaded the "
                "ordinary way, on the host."
            )
    return model
