"""Build a diffusers pipeline."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lowvram_init.checkpoint.configs import refuse_endless
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.shards import variants
from lowvram_init.errors import CheckpointError, OptionError, first_line
from lowvram_init.integrations import families, patch_points
from lowvram_init.integrations.conventions import RECOMPUTED, annotated
from lowvram_init.integrations.huggingface import modular, serving
from lowvram_init.integrations.huggingface.alterations import families_of
from lowvram_init.integrations.huggingface.classes import named_class
from lowvram_init.integrations.huggingface.components import open_checkpoints, refuse_unread
from lowvram_init.integrations.huggingface.interception import refusing_remote_code
from lowvram_init.integrations.huggingface.markers import refuse_other_scheduler
from lowvram_init.integrations.huggingface.models import build_deferred
from lowvram_init.integrations.huggingface.pipeline_index import Part, PipelineIndex, is_modular
from lowvram_init.integrations.huggingface.single import role_of
from lowvram_init.integrations.libraries import Explained, require
from lowvram_init.model.assembly import BuildContext, Built, assemble
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Model
from lowvram_init.planning.options import Options
from lowvram_init.planning.request import Request
from lowvram_init.system.dtypes import parse_dtype
from lowvram_init.system.patching import patched


def component_classes(repository: Repository, trusted: bool = False) -> tuple[Any, dict[str, Any]]:
    """The pipeline's class, and the class of each model that it loads from its own folder, by subfolder."""
    index = PipelineIndex(repository, trusted)
    parts = [index.part(name) for name in index.names() if name not in _optional_components(index)]
    own = {part.subfolder: part.cls for part in parts if part.is_model and part.repository is repository}
    return index.pipeline_class, own


@Explained()
def build(
    repository: Repository,
    options: Options,
    dtype: object,
    variant: str | None,
    plan_only: bool = False,
    given: Mapping[str, Any] | None = None,
    pipeline_class: Any = None,
) -> tuple[Any, Model]:
    """`given` has the components that are objects already, or None."""
    patch_points.check_huggingface()
    for family in families_of(repository):
        if family.diffusers_layout:
            repository, components = family.diffusers_layout(repository, options.components)
            options = dataclasses.replace(options, components=components)
    index = PipelineIndex(repository, options.trust_remote_code, pipeline_class)
    extra = {name: entry for own in families_of(repository) for name, entry in own.extra_components.items()}
    index.values.update({name: list(extra[name]) for name in options.components if name in extra})
    optional = _optional_components(index)
    given = {name: value for name, value in (given or {}).items() if value is not None or name not in optional}
    named = {*options.components, *given}
    skipped = [name for name in optional if name not in named]
    left_out = [*skipped, *(name for name, value in given.items() if value is None and name in index.names())]
    empty = modular.empty_pipeline(index, left_out) if is_modular(index.pipeline_class) else None
    if empty is None:
        pipeline_class = _with_controlnet(index.pipeline_class) if "controlnet" in named else index.pipeline_class
        taken = inspect.signature(pipeline_class.__init__).parameters.keys() - {"self"}
    else:
        pipeline_class = index.pipeline_class
        taken = {*empty.component_names, *(name for name in empty.config if not name.startswith("_"))}
    _refuse_unknown(named - {*left_out}, taken, pipeline_class)
    parts = {name: index.part(name) for name in index.names() if name in taken and name not in (*given, *skipped)}
    models = {name: part for name, part in parts.items() if part.is_model}
    checkpoints = _open_checkpoints(repository, models, options, plan_only)
    models |= {name: _added(name, options) for name in options.components if name not in models}
    if not models and not _modules_among(given):
        raise CheckpointError(
            f"{index.path} lists no model that {pipeline_class.__name__} takes. "
            "Download that file again, or give the pipeline_class that it was written for."
        )
    refuse_other_scheduler(repository, given.get("scheduler"))
    dtypes = _dtypes(dtype, [*models, *given])
    chosen = _variants(variant, models, repository)
    modules: dict[str, nn.Module] = {}

    def construct(context: BuildContext) -> Built:
        with context.skeleton.building():
            for name, part in models.items():
                where = part.repository, part.subfolder
                modules[name] = build_deferred(context, part.cls, *where, dtypes[name], chosen[name])
        ready = _modules_among(given)
        return Built([(n, role_of(type(m)), m) for n, m in (modules | ready).items()], ready=frozenset(ready))

    with contextlib.nullcontext() if options.trust_remote_code else refusing_remote_code():
        model = annotated(assemble(checkpoints, construct, (*options.unused, *RECOMPUTED)))
        refuse_unread(checkpoints)
        try:
            if empty is None:
                pipeline = _standard_pipeline(pipeline_class, index, modules, dict.fromkeys(taken & {*skipped}) | given)
            else:
                pipeline = modular.fill(empty, parts, {**modules, **given}, options.trust_remote_code)
        except (ImportError, OSError, ValueError, TypeError, KeyError) as error:
            _require_libraries(parts.values())
            if isinstance(error, ImportError):
                raise
            raise CheckpointError(
                f"The scheduler or a tokenizer of {repository.folder} cannot be loaded ({first_line(error)}). "
                "Download its files again."
            ) from error
    # An export keeps the index, and so its pointers to encoders and VAEs in other repositories.
    elsewhere = [name for name, part in models.items() if part.repository is not repository]
    added = tuple(name for name in elsewhere if name in named or role_of(models[name].cls) is Role.DIT)
    notes = [f"{name} is left out. To use it, name its source in components." for name in skipped]
    return pipeline, dataclasses.replace(model, added=added).with_notes(*notes)


def _optional_components(index: PipelineIndex) -> tuple[str, ...]:
    family = families.of_pipeline(index.pipeline_class.__name__)
    return family.optional_components if family else ()


def _open_checkpoints(
    repository: Repository, models: Mapping[str, Part], options: Options, plan_only: bool
) -> CheckpointSet:
    replaced = [(models[name], sources) for name, sources in options.components.items() if name in models]
    own = {part.subfolder: sources for part, sources in replaced if part.repository is repository}
    checkpoints = open_checkpoints(repository, own, options.loras, plan_only)
    for part, sources in replaced:
        if part.repository is not repository:
            checkpoints.replaced.update(open_checkpoints(part.repository, {part.subfolder: sources}).replaced)
    return checkpoints


def _variants(variant: str | None, models: Mapping[str, Part], repository: Repository) -> dict[str, str | None]:
    having = [name for name, part in models.items() if variant in variants(part.repository.names(part.subfolder))]
    if variant is not None and not having:
        raise CheckpointError(f"No component of {repository.folder} has the variant {variant!r}. Leave it out.")
    chosen = {name: variant if name in having else part.variant for name, part in models.items()}
    # An export keeps its original's index, and none of its variants.
    there = {name: variants(part.repository.names(part.subfolder)) for name, part in models.items()}
    return {name: own if own in there[name] else None for name, own in chosen.items()}


def _standard_pipeline(
    cls: Any, index: PipelineIndex, modules: Mapping[str, nn.Module], given: Mapping[str, Any]
) -> Any:
    from diffusers.pipelines import pipeline_utils

    stock = pipeline_utils.maybe_raise_or_warn

    def check_class(*arguments: Any) -> None:
        """Our models are of the index's own classes, which diffusers cannot check unless they are in its top level."""
        if arguments[-2] not in modules:
            stock(*arguments)

    folder = str(index.repository.readable_folder)
    with _no_progress_bar(), patched(pipeline_utils, "maybe_raise_or_warn", check_class):
        return cls.from_pretrained(folder, local_files_only=True, trust_remote_code=index.trusted, **modules, **given)


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    """diffusers' bar would say that the components are loaded, when no weight has been read."""
    from diffusers.utils import logging

    with contextlib.ExitStack() as undo:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


def _require_libraries(parts: Iterable[Part]) -> None:
    """Those that the files of tokenizers and processors call for. transformers blames others where they are missing."""
    for part in parts:
        folder, names = part.repository.folder / part.subfolder, part.repository.names(part.subfolder)
        if any(name.endswith(".model") for name in names) and "tokenizer.json" not in names:
            require("sentencepiece", "protobuf", purpose=f"The tokenizer in {folder}")
        if any(name.endswith("processor_config.json") for name in names):
            require("torchvision", purpose=f"The processor in {folder}")


def _with_controlnet(cls: Any) -> Any:
    """The family's pipeline for those, as diffusers' auto pipelines choose it."""
    import diffusers

    if "controlnet" in inspect.signature(cls.__init__).parameters:
        return cls
    family, task = cls.__name__.removesuffix("Pipeline"), ""
    for known in ("Img2Img", "Inpaint"):
        family, task = (family.removesuffix(known), known) if family.endswith(known) else (family, task)
    return getattr(diffusers, f"{family}ControlNet{task}Pipeline", cls)


def _refuse_unknown(names: Collection[str], taken: Collection[str], cls: Any) -> None:
    if unknown := sorted(name for name in names if name not in taken):
        raise OptionError(
            f"{cls.__name__} has no component {unknown[0]!r}, and that is no option either. It has: "
            f"{', '.join(sorted(taken))}. For another pipeline, give pipeline_class."
        )


def _added(name: str, options: Options) -> Part:
    """A component that the base model lacks brings its own config."""
    sources = options.components[name]
    location = locate(sources[0], name)
    if len(sources) > 1 or "config.json" not in location.names:
        raise OptionError(
            f"The base model has no config for {name!r}, so give one folder or Hub id with a config.json."
        )
    refuse_endless(location.repository)
    cls = named_class(location.repository, location.subfolder, options.trust_remote_code)
    return Part(cls, location.repository, location.subfolder)


def _modules_among(given: Mapping[str, Any]) -> dict[str, nn.Module]:
    found = {}
    for name, value in given.items():
        several = enumerate(value) if isinstance(value, list | tuple) else ()
        for own, module in [(name, value), *((f"{name}_{index}", one) for index, one in several)]:
            if isinstance(module, nn.Module):
                if serving.is_placed(module):
                    raise OptionError(f"{own} belongs to another loaded pipeline. Use from_pipe to share its models.")
                found[own] = module
    return found


def _dtypes(dtype: object, names: list[str]) -> dict[str, torch.dtype | None]:
    if not isinstance(dtype, Mapping):
        return dict.fromkeys(names, parse_dtype(dtype))
    if unknown := sorted(dtype.keys() - {*names, "default"}):
        raise OptionError(f"dtype names {unknown[0]!r}, which is no component. Use default, or: {', '.join(names)}.")
    return {name: parse_dtype(dtype.get(name, dtype.get("default", torch.bfloat16))) for name in names}


@Explained()
def generate(pipeline: Any, prompt: str, size: Request, steps: int, seed: int) -> Any:
    wanted: dict[str, Any] = {"prompt": prompt, "width": size.width, "height": size.height, "num_frames": size.frames}
    wanted |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
    if not is_modular(type(pipeline)):
        taken = inspect.signature(pipeline.__call__).parameters
        return pipeline(**{key: value for key, value in wanted.items() if key in taken})[0]
    if size.frames == 1:  # MiniMax H3 makes nothing shorter than five seconds.
        del wanted["num_frames"]
    state = pipeline(**{key: value for key, value in wanted.items() if key in pipeline.default_call_parameters})
    return state.get("videos", state.get("images"))
