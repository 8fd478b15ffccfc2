"""Build a diffusers pipeline."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from lowvram_init.checkpoint.configs import refuse_endless
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.shards import variants
from lowvram_init.errors import CheckpointError, OptionError, UnsupportedError, first_line
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.conventions import RECOMPUTED, annotated
from lowvram_init.integrations.huggingface import serving
from lowvram_init.integrations.huggingface.classes import find_class
from lowvram_init.integrations.huggingface.components import open_checkpoints, refuse_unread
from lowvram_init.integrations.huggingface.models import build_deferred
from lowvram_init.integrations.huggingface.single import named_class, role_of
from lowvram_init.integrations.libraries import Explained, require
from lowvram_init.model.assembly import BuildContext, Built, assemble
from lowvram_init.model.model import Model
from lowvram_init.planning.options import Options
from lowvram_init.planning.request import Request
from lowvram_init.system.dtypes import parse_dtype


class _Part(NamedTuple):
    """A component that is built from files."""

    cls: Any
    repository: Repository
    subfolder: str


def component_classes(repository: Repository, given: Mapping[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
    """The pipeline's class, and the class of each component that has weights and is not `given`."""
    import diffusers

    path = repository.folder / "model_index.json"
    if not path.exists() and path.with_name("config.json").exists():
        raise CheckpointError(f"{repository.folder} is one model, with no model_index.json. Use load for it.")
    index, classes = repository.read_json(path), {}
    pipeline = find_class("diffusers", index.get("_class_name"), path, index)
    if not issubclass(pipeline, diffusers.DiffusionPipeline):
        raise UnsupportedError(
            f"{path} names {pipeline.__name__}, a modular pipeline, which lowvram cannot build yet. "
            "Load its models one at a time, with load and its subfolder."
        )
    for name, entry in index.items():
        is_component = isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
        if name.startswith("_") or not is_component or name in (given or ()):
            continue
        library: str | None = entry[0]
        if library not in ("diffusers", "transformers"):
            library = f"diffusers.pipelines.{library}" if hasattr(diffusers.pipelines, entry[0]) else None
        if library is None or (repository.folder / name / f"{entry[0]}.py").exists():
            raise CheckpointError(
                f"{path} takes {name!r} from the model's own code ({entry[0]!r}), which lowvram never runs. "
                "Use a release of the model that diffusers supports by itself."
            )
        if issubclass(cls := find_class(library, entry[1], path, index), nn.Module):
            classes[name] = cls
    return pipeline, classes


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
    given = given or {}
    named, classes = component_classes(repository, given)
    pipeline_class = _class_that_takes({*options.components, *given}, pipeline_class or named)
    taken = inspect.signature(pipeline_class.__init__).parameters
    parts = {name: _Part(cls, repository, name) for name, cls in classes.items() if name in taken}
    added = {name: _added(name, sources) for name, sources in options.components.items() if name not in parts}
    replaced = {name: sources for name, sources in options.components.items() if name in parts}
    checkpoints = open_checkpoints(repository, replaced, options.loras, plan_only)
    parts |= added
    if not parts and not _modules_among(given):
        raise CheckpointError(
            f"{repository.folder / 'model_index.json'} lists no model that {pipeline_class.__name__} takes. "
            "Download that file again, or give the pipeline_class that it was written for."
        )
    dtypes = _dtypes(dtype, [*parts, *given])
    chosen = {
        name: variant if variant in variants(p.repository.names(p.subfolder)) else None for name, p in parts.items()
    }
    if variant is not None and not any(chosen.values()):
        raise CheckpointError(f"No component of {repository.folder} has the variant {variant!r}. Leave it out.")
    modules: dict[str, nn.Module] = {}

    def construct(context: BuildContext) -> Built:
        with context.skeleton.building():
            for name, part in parts.items():
                modules[name] = build_deferred(context, *part, dtypes[name], chosen[name])
        ready = _modules_among(given)
        return Built([(n, role_of(type(m)), m) for n, m in (modules | ready).items()], ready=frozenset(ready))

    model = annotated(assemble(checkpoints, construct, (*options.unused, *RECOMPUTED)))
    refuse_unread(checkpoints)
    try:
        with _no_progress_bar():
            pipeline = pipeline_class.from_pretrained(
                str(repository.readable_folder), local_files_only=True, **modules, **given
            )
    except (OSError, ValueError, TypeError, KeyError) as error:
        _require_sentencepiece(repository, given)
        raise CheckpointError(
            f"The scheduler or a tokenizer of {repository.folder} cannot be loaded ({first_line(error)}). "
            "Download its files again."
        ) from error
    return pipeline, dataclasses.replace(model, added=tuple(added))


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    """diffusers' bar would say that the components are loaded, when no weight has been read."""
    from diffusers.utils import logging

    with contextlib.ExitStack() as undo:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


def _require_sentencepiece(repository: Repository, given: Mapping[str, Any]) -> None:
    """Without it, transformers takes such a vocabulary for tiktoken's, and blames that."""
    for path in sorted(repository.folder.glob("*/*.model")):
        if path.parent.name not in given and not path.with_name("tokenizer.json").exists():
            require("sentencepiece", "protobuf", purpose=str(path))


def _class_that_takes(names: set[str], cls: Any) -> Any:
    """With a ControlNet, the family's pipeline for those, as diffusers' auto pipelines choose it."""
    import diffusers

    taken = inspect.signature(cls.__init__).parameters
    if "controlnet" in names and "controlnet" not in taken:
        family, task = cls.__name__.removesuffix("Pipeline"), ""
        for known in ("Img2Img", "Inpaint"):
            family, task = (family.removesuffix(known), known) if family.endswith(known) else (family, task)
        cls = getattr(diffusers, f"{family}ControlNet{task}Pipeline", cls)
        taken = inspect.signature(cls.__init__).parameters
    if unknown := sorted(names - taken.keys()):
        raise OptionError(
            f"{cls.__name__} has no component {unknown[0]!r}, and that is no option either. It has: "
            f"{', '.join(sorted(taken.keys() - {'self'}))}. For another pipeline, give pipeline_class."
        )
    return cls


def _added(name: str, sources: tuple[str, ...]) -> _Part:
    """A component that the base model lacks brings its own config."""
    location = locate(sources[0], name)
    if len(sources) > 1 or "config.json" not in location.names:
        raise OptionError(
            f"The base model has no config for {name!r}, so give one folder or Hub id with a config.json."
        )
    refuse_endless(location.repository)
    cls = named_class(location.repository, location.folder / "config.json")
    return _Part(cls, location.repository, location.subfolder)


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
    wanted = {"prompt": prompt, "width": size.width, "height": size.height, "num_frames": size.frames}
    taken = {key: value for key, value in wanted.items() if key in inspect.signature(pipeline.__call__).parameters}
    return pipeline(num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), **taken)[0]
