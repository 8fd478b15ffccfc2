"""A diffusers pipeline."""

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.shards import variants
from lowvram_init.errors import CheckpointError, first_line
from lowvram_init.integrations.conventions import RECOMPUTED, annotated
from lowvram_init.integrations.huggingface.components import open_checkpoints, refuse_unread
from lowvram_init.integrations.huggingface.models import build_deferred, parse_dtype
from lowvram_init.integrations.huggingface.single import find_class, role_of
from lowvram_init.integrations.requests import read_request
from lowvram_init.loading.loader import LoadResult
from lowvram_init.model.assembly import BuildContext, Built, assemble
from lowvram_init.model.model import Model, Role
from lowvram_init.offload.requests import rewinder
from lowvram_init.planning.activations import Request
from lowvram_init.planning.options import Options


def component_classes(repository: Repository) -> tuple[Any, dict[str, Any]]:
    """The pipeline's class, and the class of each component that has weights."""
    import diffusers

    path = repository.folder / "model_index.json"
    if not path.exists() and path.with_name("config.json").exists():
        raise CheckpointError(f"{repository.folder} is one model, with no model_index.json. Use load for it.")
    index, classes = repository.read_json(path), {}
    pipeline = find_class("diffusers", index.get("_class_name"), path)
    for name, entry in index.items():
        if name.startswith("_") or not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)):
            continue
        library: str | None = entry[0]
        if library not in ("diffusers", "transformers"):
            library = f"diffusers.pipelines.{library}" if hasattr(diffusers.pipelines, entry[0]) else None
        if library is None or (repository.folder / name / f"{entry[0]}.py").exists():
            raise CheckpointError(
                f"{path} takes {name!r} from the model's own code ({entry[0]!r}), which lowvram never runs. "
                "Use a release of the model that diffusers supports by itself."
            )
        if issubclass(cls := find_class(library, entry[1], path), nn.Module):
            classes[name] = cls
    return pipeline, classes


def _role(name: str, cls: type) -> Role:
    expected = {Role.ENCODER: "encoder" in name or name == "mllm", Role.DIT: name.startswith(("transformer", "unet"))}
    return role_of(cls) if expected.get(role_of(cls), True) else Role.OTHER


def build(
    repository: Repository, options: Options, dtype: object, variant: str | None, plan_only: bool = False
) -> tuple[Any, Model]:
    wanted = parse_dtype(dtype)
    pipeline_class, classes = component_classes(repository)
    checkpoints = open_checkpoints(repository, options.components, plan_only)
    chosen = {name: variant if variant in variants(repository.names(name)) else None for name in classes}
    if variant is not None and not any(chosen.values()):
        raise CheckpointError(f"No component of {repository.folder} has the variant {variant!r}. Leave it out.")
    modules: dict[str, nn.Module] = {}

    def parts(context: BuildContext) -> Built:
        with context.skeleton.building():
            for name, cls in classes.items():
                modules[name] = build_deferred(context, cls, repository, name, wanted, chosen[name])
        return Built([(name, _role(name, classes[name]), module) for name, module in modules.items()])

    model = annotated(assemble(checkpoints, parts, (*options.unused, *RECOMPUTED)))
    refuse_unread(checkpoints)
    try:
        pipeline = pipeline_class.from_pretrained(str(repository.readable_folder), local_files_only=True, **modules)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"The scheduler or a tokenizer of {repository.folder} cannot be loaded ({first_line(error)}). "
            "Download its files again."
        ) from error
    return pipeline, model


def wrap_call(pipeline: Any, loaded: LoadResult) -> Any:
    """Make each call of the pipeline a request for which weights may be evicted."""
    requests, usual, base = loaded.requests, loaded.plan.request, type(pipeline)
    if requests is None or usual is None:
        return pipeline

    @functools.wraps(base.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(base.__call__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        rewind = rewinder(bound.arguments.get("generator") or torch.default_generator)
        request = read_request(bound.arguments, usual)
        return self._lowvram.requests.serve(request, lambda: base.__call__(self, *args, **kwargs), rewind)

    pipeline._lowvram = loaded  # on the instance: a class lives until the collector runs, and would keep the weights
    pipeline.__class__ = type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})
    weakref.finalize(pipeline, loaded.cap.lift).atexit = False
    return pipeline


def generate(pipeline: Any, prompt: str, size: Request, steps: int, seed: int) -> Any:
    wanted = {"prompt": prompt, "width": size.width, "height": size.height, "num_frames": size.frames}
    taken = {key: value for key, value in wanted.items() if key in inspect.signature(pipeline.__call__).parameters}
    return pipeline(num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), **taken)[0]
