import argparse
import contextlib
import dataclasses
import gc
import json
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.sources import exported
from lowvram_init.cli import backend
from lowvram_init.cli.commands.target import Target
from lowvram_init.cli.probes import images
from lowvram_init.cli.probes.layer_hooks import LayerLosses, NonFiniteCounter
from lowvram_init.errors import CheckpointError, OptionError
from lowvram_init.integrations.huggingface import pipelines, serving
from lowvram_init.integrations.omni import in_process
from lowvram_init.loading.model_loader import LoadResult
from lowvram_init.loading.report import ignore_line
from lowvram_init.planning.request import Request
from lowvram_init.system import allocator

_WORST = 10
Paint = Callable[[Request], Any]


@contextlib.contextmanager
def _painter(target: Target) -> Iterator[tuple[Any, LoadResult, Paint]]:
    args = target.args
    if target.uses_omni:
        backend.import_worker(target)
        config = backend.omni_config(target, stock=True)
        config["additional_config"] = {"lowvram": target.given_for_the_repository}
        config["enforce_eager"] = args.enforce_eager
        config |= {} if target.utilization is None else {"gpu_memory_utilization": target.utilization}
        with in_process.open_engine(target.repository, **config) as (runner, generate):
            yield runner.pipeline, runner.loaded, lambda size: generate(args.prompt, size, args.steps, args.seed)
        return
    with backend.prepared(target) as (pipeline, loader, planned):
        loaded = loader.execute(planned)
        serving.wrap_call(pipeline, planned.model, loaded)
        yield pipeline, loaded, lambda size: pipelines.generate(pipeline, args.prompt, size, args.steps, args.seed)


def _reference(target: Target) -> Target:
    """The same options on the unquantized model."""
    changes: dict[str, Any] = dict.fromkeys(("quantization", "ignore", "include", "kernel", "cache_dir"))
    changes["enforce_eager"] = True  # its layers are watched one by one
    repository, named = target.repository, target.args.reference
    if exported.MANIFEST in repository.names() and not target.file:
        manifest = exported.read_manifest(repository, repository.folder)
        changes |= {
            "model": named or str(manifest.get("source")),
            "revision": None if named else manifest.get("revision"),
        }
        changes |= _merged_flags(manifest, target.args)
    elif not target.options.quantization and target.options.components:
        changes["component"] = None  # a quantized file, against the base model's own weights
        if target.file:
            revision = repository.hub.commit if repository.hub else None
            changes |= {"model": repository.name, "revision": revision, "base": None, "models_dir": None}
    elif not target.options.quantization:
        raise OptionError("verify compares a quantization with the original. Add one, as in --quantization auto.")
    elif named:
        raise OptionError("--reference is for an export. This model is its own reference.")
    try:
        return Target(argparse.Namespace(**vars(target.args) | changes))
    except CheckpointError as error:
        raise CheckpointError(f"{error} It is the export's original: --reference says where it is now.") from error


def _merged_flags(manifest: Mapping[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """The original must get the files that went into its export, and then those that are given now."""
    components, loras = ([str(flag) for flag in manifest.get(key) or ()] for key in ("components", "loras"))
    replaced = {flag.partition("=")[0] for flag in args.component or ()}
    components = [flag for flag in components if flag.partition("=")[0] not in replaced]
    for source in [flag.partition("=")[2] for flag in components] + [flag.rpartition(":")[0] for flag in loras]:
        try:
            locate(source)
        except CheckpointError as error:
            raise CheckpointError(f"{error} It went into the export, so verify needs it in that place.") from error
    return {"component": components + (args.component or []) or None, "lora": loras + (args.lora or []) or None}


def _paint(target: Target, size: Request | None, losses: LayerLosses, is_reference: bool) -> tuple[Any, int, Request]:
    with _painter(target) as (pipeline, loaded, paint), torch.no_grad():
        parts = {
            c.name: operator.attrgetter(c.name)(pipeline) for c in loaded.report.components if hasattr(pipeline, c.name)
        }
        if not is_reference:
            losses.kernels = {
                (c.name, path): k for c in loaded.report.components for path, k in c.quantized.items() if k
            }
        size = size or dataclasses.replace(loaded.plan.request or Request(1024, 1024), frames=1)
        counter = NonFiniteCounter()
        loaded.watch.outputs = False  # a bad image is what this command is there to show
        with counter.watching(parts.values()), losses.watching(parts if is_reference else {}):
            image = images.first_picture(paint(size))
        loaded.cap.lift()
    return image, counter.count, size


def run(args: argparse.Namespace) -> tuple[str, int]:
    target = Target(args)
    if not target.is_pipeline:
        raise OptionError(f"{args.model} has no model_index.json, and verify needs a whole pipeline.")
    if args.steps < 1:
        raise OptionError(f"--steps {args.steps} must be 1 or more.")
    out, reference, losses = target.output_file(args.out), _reference(target), LayerLosses()
    quantized, non_finite, size = _paint(target, target.options.size, losses, is_reference=False)
    gc.collect()
    allocator.release_cache(backend.device(target))
    allocator.release_pinned_cache(backend.device(target))
    original, original_non_finite, _ = _paint(reference, size, losses, is_reference=True)
    images.side_by_side(original, quantized).save(out)
    result = images.compare(original, quantized, non_finite + original_non_finite)
    worst = losses.worst(_WORST)
    if args.json:
        extra = {"ok": not result.faults, "image": str(out), "layers": worst, "ignore": list(worst)}
        return json.dumps(dataclasses.asdict(result) | extra, indent=2), int(bool(result.faults))
    lines = [str(result), f"Original on the left, quantized on the right: {out}", ""]
    if result.faults and worst:
        lines += ["Layers that lose the most:", *(f"  {loss:6.1%}  {name}" for name, loss in worst.items())]
        lines += [f"To keep these as they are: {ignore_line(list(worst))}", ""]
    lines.append(f"BAD: {'; '.join(result.faults)}." if result.faults else "The quantized image is sound.")
    return "\n".join(lines), int(bool(result.faults))
