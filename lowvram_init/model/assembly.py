"""Build a model with as little in memory as its own code allows."""

from __future__ import annotations

import gc
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint import configs
from lowvram_init.errors import CheckpointError, LowVramError, UnsupportedError, first_line
from lowvram_init.model.audit import Audit
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.model.input_scales import refuse_unapplied_scales
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model, collect_weights
from lowvram_init.model.skeleton import Skeleton, needs_real_tensors
from lowvram_init.model.weight_norm import compute_normed_weights_on_use
from lowvram_init.system.out_of_memory import is_out_of_memory
from lowvram_init.system.phases import phase

_MOST_DEFERRED_BUILDS = 3


@dataclass(frozen=True)
class BuildContext:
    """What one construction works with."""

    checkpoints: CheckpointSet
    skeleton: Skeleton
    audit: Audit
    whole_sources: Container[str]  # to pass to the model with their values


@dataclass(frozen=True)
class Built:
    """What an integration's builder made, and what it found that it could not defer."""

    parts: Sequence[tuple[str, Role, nn.Module]]
    real_targets: frozenset[Tensor] = frozenset()
    whole_sources: frozenset[str] = frozenset()
    ready: frozenset[str] = frozenset()  # parts that came with their values


@dataclass(frozen=True)
class _InMemory:
    """What a construction keeps real."""

    parameters: frozenset[int] = field(default_factory=frozenset)  # by their numbers in the skeleton
    sources: frozenset[str] = field(default_factory=frozenset)


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


class _CannotDeferError(Exception):
    """The model needs values, and nothing shows which."""


Builder = Callable[[BuildContext], Built]


def assemble(checkpoints: CheckpointSet, build: Builder, unused: Sequence[str] = ()) -> Model:
    configs.refuse_endless(checkpoints.repository)
    with phase("build"), torch.inference_mode(False):
        try:
            model = _build_deferred(checkpoints, build, unused)
        except _CannotDeferError:
            model = None  # and the first build's memory goes with the error
        model = model or _build_in_memory(checkpoints, build, unused)
    refuse_unapplied_scales(model)
    return model


def _build_deferred(checkpoints: CheckpointSet, build: Builder, unused: Sequence[str]) -> Model:
    """First with everything deferred, and then again with what turned out to need its values."""
    kept = _InMemory()
    for _ in range(_MOST_DEFERRED_BUILDS):
        context = BuildContext(checkpoints, Skeleton(kept.parameters), Audit(unused), kept.sources)
        built = _construct(context, build, is_deferred=True)
        compute_normed_weights_on_use(context.skeleton.modules)
        model = _as_model(context, built)
        needed = _still_needed(context, built, model)
        if needed == _InMemory():
            context.audit.close()
            return model
        more = _InMemory(kept.parameters | needed.parameters, kept.sources | needed.sources)
        if more == kept:
            break
        kept = more
    raise _CannotDeferError


def _build_in_memory(checkpoints: CheckpointSet, build: Builder, unused: Sequence[str]) -> Model:
    context = BuildContext(checkpoints, Skeleton(_Everything()), Audit(unused), _Everything())
    model = _as_model(context, _construct(context, build, is_deferred=False))
    context.audit.close()
    if left := [weight.name for weight in model.weights() if weight.tensor.is_meta and not weight.slices]:
        raise UnsupportedError(
            f"{checkpoints.repository.name} leaves {left[0]!r} without values. Use the stock loader."
        )
    return model


def _construct(context: BuildContext, build: Builder, is_deferred: bool) -> Built:
    try:
        return build(context)
    except Exception as error:  # the model's own constructor, on a config from the user's files
        if isinstance(error, LowVramError) or is_out_of_memory(error):
            raise
        if is_deferred and needs_real_tensors(error):
            raise _CannotDeferError from None
        context.audit.close()
        repository = context.checkpoints.repository
        cure = "Check that the folder is complete, and that the installed libraries know this model."
        raise CheckpointError(
            f"{repository.name} cannot be built from its config files ({first_line(error)}). "
            f"{configs.wrong_type(repository) or cure}"
        ) from error


def _as_model(context: BuildContext, built: Built) -> Model:
    taken: set[Tensor] = set()
    slices = context.skeleton.slices
    components = [Component(name, role, part, collect_weights(part, slices, taken)) for name, role, part in built.parts]
    if _strays(context.skeleton, taken):
        gc.collect()  # most are layers that the constructor threw away
        if strays := nn.ModuleList(_strays(context.skeleton, taken)):
            components.append(Component("unlisted", Role.OTHER, strays, collect_weights(strays, slices, taken)))
    components = [component for component in components if component.weights]
    notes = [
        *context.checkpoints.repository.notes,
        *context.audit.notes,
        *_notes([component for component in components if component.name not in built.ready]),
    ]
    return Model(context.checkpoints.repository, components, context.checkpoints.by_folder, notes=tuple(notes))


def _strays(skeleton: Skeleton, taken: set[Tensor]) -> list[nn.Module]:
    """Modules that the model holds outside its tree of submodules."""
    return [m for m in skeleton.modules if any(p not in taken for p in m.parameters(recurse=False))]


def _still_needed(context: BuildContext, built: Built, model: Model) -> _InMemory:
    skeleton = context.skeleton
    unfilled = [w.tensor for w in model.weights() if w.tensor.is_meta and not w.slices]
    wanted = [tensor for tensor in unfilled if tensor not in context.audit.blamed] + list(built.real_targets)
    numbers = {skeleton.number_of(tensor) for tensor in wanted}
    needed = _InMemory(frozenset({n for n in numbers if n is not None} | skeleton.needed), built.whole_sources)
    if needed == _InMemory() and (None in numbers or _has_meta_attribute(model)):
        raise _CannotDeferError
    return needed


def _has_meta_attribute(model: Model) -> bool:
    """Such as a table that was computed from a deferred parameter."""
    modules = (module for component in model.components for module in component.module.modules())
    return any(isinstance(value, Tensor) and value.is_meta for module in modules for value in vars(module).values())


def _notes(components: Sequence[Component]) -> Iterator[str]:
    for component in components:
        parameters = [weight for weight in component.weights if weight.is_parameter]
        if count := sum(not weight.sources for weight in parameters):
            yield (
                f"{component.name}: {count} of {len(parameters)} parameters could not be deferred, and were loaded the "
                "ordinary way, on the host."
            )
