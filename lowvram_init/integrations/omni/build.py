"""Build a vLLM-Omni pipeline with its own constructor, and route its checkpoints with its own `load_weights`."""

import contextlib
import dataclasses
import fnmatch
import functools
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm_omni.diffusion import registry
from vllm_omni.diffusion.offloader.module_collector import ModuleDiscovery

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError
from lowvram_init.integrations import families
from lowvram_init.integrations.conventions import RECOMPUTED, annotated
from lowvram_init.integrations.huggingface.alterations import alter
from lowvram_init.integrations.huggingface.components import refuse_unread
from lowvram_init.integrations.huggingface.interception import deferring_from_pretrained, refusing_remote_code
from lowvram_init.integrations.omni.linears import VllmLinears, sensitive_layers
from lowvram_init.model.assembly import BuildContext, Built, assemble
from lowvram_init.model.audit import absent_sources
from lowvram_init.model.checkpoints import CheckpointSet, read_whole
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Model
from lowvram_init.model.tracing import Routes, area, trace_load_weights
from lowvram_init.planning.options import Options
from lowvram_init.system.device import CPU
from lowvram_init.system.dtypes import default_dtype
from lowvram_init.system.patching import patched

_RUN_ALONE = ("vocoder", "latent_upsampler")  # vLLM-Omni keeps these on the card, but each runs once, as a VAE does.


def build(
    loader: Any, checkpoints: CheckpointSet, options: Options, load_format: str, custom: str | None
) -> tuple[Any, Model]:
    """`loader` is upstream's. `custom` names a pipeline class outside the registry."""
    built: list[Any] = []
    construct = functools.partial(loader._init_from_load_format, load_format, CPU, custom)
    family = families.of_pipeline(str(loader.od_config.model_class_name))
    own_builder = family.omni_builder if family else None

    def parts(context: BuildContext) -> Built:
        built.clear()
        with default_dtype(loader.od_config.dtype):
            # Wan's fast path tests its kernels where the VAE is, so the runner installs it after the load.
            fast_path_later = patched(registry, "_apply_wan_vae_fastpath_if_enabled", lambda *args: None)
            with context.skeleton.building(), deferring_from_pretrained(context), fast_path_later:
                built.append(own_builder(context, loader.od_config, construct) if own_builder else construct())
            routes = _Router(context, built[0], loader.od_config.parallel_config).run()
        found = ModuleDiscovery.discover(built[0])
        dit_names, dits = found.outermost_dits()
        alone = {name: module for name, module in built[0].named_children() if name in _RUN_ALONE}
        components = [
            *((name, Role.ENCODER, module) for name, module in zip(found.encoder_names, found.encoders, strict=True)),
            *((name, Role.VAE, module) for name, module in zip(found.vae_names, found.vaes, strict=True)),
            *((name, Role.VAE, module) for name, module in alone.items()),
            *((name, Role.DIT, module) for name, module in zip(dit_names, dits, strict=True)),
            ("other", Role.OTHER, built[0]),
        ]
        return Built(components, frozenset(routes.real_targets), frozenset(routes.whole_sources))

    unused = (*options.unused, *RECOMPUTED)
    with contextlib.nullcontext() if loader.od_config.trust_remote_code else refusing_remote_code():
        try:
            model = assemble(checkpoints, parts, unused)
        except CheckpointError as error:
            # A constructor that opens files by itself does not say which, so it gets them all.
            may_lack_a_file = isinstance(error.__cause__, OSError | ValueError) and not checkpoints.plan_only
            if not (may_lack_a_file and checkpoints.fetch_everything()):
                raise
            model = assemble(checkpoints, parts, unused)
    refuse_unread(checkpoints)
    sensitive = frozenset(m for c in model.components if c.role is Role.DIT for m in sensitive_layers(c.module))
    return built[0], annotated(dataclasses.replace(model, linears=VllmLinears(), in_vllm=True), sensitive)


class _Router:
    def __init__(self, context: BuildContext, pipeline: Any, parallel: Any) -> None:
        self.context, self.pipeline, self.parallel = context, pipeline, parallel
        self.sources: dict[str, StoredTensor] = {}  # under the names that `load_weights` sees
        self.folders: dict[str, Path] = {}  # by prefix
        for source in getattr(pipeline, "weights_sources", ()):
            repository, subfolder = context.checkpoints.locate(source.model_or_path, source.subfolder, source.revision)
            self.folders[source.prefix] = repository.folder / subfolder
            checkpoint = context.checkpoints.open(repository, subfolder, None, source.allow_patterns_overrides)
            if (module := dict(pipeline.named_children()).get(source.prefix.removesuffix("."))) is not None:
                with context.skeleton.building():
                    alter(module, checkpoint, repository)
            for name, stored in checkpoint.items():
                if any(fnmatch.fnmatchcase(name, pattern) for pattern in source.weight_name_patterns or ["*"]):
                    self.sources[source.prefix + name] = stored

    def run(self) -> Routes:
        pipeline, context = self.pipeline, self.context
        routes = trace_load_weights(pipeline, pipeline.load_weights, self.sources, context.whole_sources, read_whole)
        for tensor, slices in routes.slices.items():
            context.skeleton.slices[tensor] = list(slices.values())
        if routes.whole_sources or routes.real_targets:
            return routes  # this construction will be thrown away
        self._audit_sources(routes)
        self._audit_parameters(routes)
        if routes.failure is not None:
            raise routes.failure
        return routes

    def _prefix(self, name: str) -> str | None:
        return max((prefix for prefix in self.folders if name.startswith(prefix)), key=len, default=None)

    def _audit_sources(self, routes: Routes) -> None:
        audit, ranks = self.context.audit, self.parallel.tensor_parallel_size
        sliced = {layer.weight for layer in self.pipeline.modules() if isinstance(layer, LinearBase)}
        used: dict[object, dict[tuple[int, int], int]] = {}  # by source: the area taken at each corner
        exact: set[object] = set()
        for tensor, slices in routes.slices.items():
            for part in slices.values():
                if isinstance(part.source, StoredTensor):
                    used.setdefault(part.source.identity, {})[part.source_row, part.source_column] = part.box.area
                    exact.update([part.source.identity] if ranks == 1 or tensor in sliced else [])
        for name, stored in self.sources.items():
            prefix, why = self._prefix(name) or "", routes.rejected.get(name)
            if why is not None and not _is_unknown_name(why):
                audit.misfit(stored, f"which the model refuses ({why})")
            elif stored.identity in exact:
                # vLLM's loaders cut what they need from a tensor that is too large, and say nothing.
                shares, rest = divmod(stored.numel, sum(used[stored.identity].values()))
                if rest or ranks % shares:
                    audit.misfit(stored, "which is larger than the layer that it goes to")
            elif stored.identity not in used and (why or not self._may_drop(name, prefix, routes)):
                audit.surplus(stored, prefix.rstrip("."))

    def _may_drop(self, name: str, prefix: str, routes: Routes) -> bool:
        # A checkpoint at the root holds several models, and a pipeline stage only some blocks.
        shared = not prefix or self.parallel.pipeline_parallel_size > 1
        return shared or name in self.context.whole_sources or routes.failure is not None

    def _audit_parameters(self, routes: Routes) -> None:
        context = self.context
        parameters: dict[str, Tensor] = dict(self.pipeline.named_parameters())
        names = {stored.identity: name for name, stored in self.sources.items()}
        sources = {
            name: [
                names[p.source.identity]
                for p in routes.slices.get(tensor, {}).values()
                if isinstance(p.source, StoredTensor)
            ]
            for name, tensor in parameters.items()
        }
        for name, tensor in parameters.items():
            prefix, covered = self._prefix(name), area(routes.written.get(tensor, ()))
            if (
                prefix is None
                or covered >= tensor.numel()
                or (not covered and self._has_other_values(name, tensor, routes))
            ):
                continue
            context.audit.blamed.add(tensor)
            for absent in absent_sources(name, sources) or [f"{name} (a part of it)" if covered else name]:
                if absent not in routes.rejected:
                    context.audit.missing(self.folders[prefix], absent.removeprefix(prefix))

    def _has_other_values(self, name: str, tensor: Tensor, routes: Routes) -> bool:
        skeleton = self.context.skeleton
        if tensor in skeleton.slices or getattr(tensor, "is_checkpoint_optional", False):
            return True
        if tensor.is_meta:
            return skeleton.number_of(tensor) in skeleton.written
        return routes.reported is None or name in routes.reported or skeleton.number_of(tensor) is None


def _is_unknown_name(rejection: str) -> bool:
    """A lookup in a dict of parameters, or vLLM's `AutoWeightsLoader`."""
    return rejection.startswith(("KeyError", "ValueError: There is no"))


def move_tables(pipeline: nn.Module, device: Any) -> None:
    """Upstream builds under `with device:`, so tensors that are plain attributes expect to be there."""
    for module in pipeline.modules():
        for name, value in vars(module).items():
            if type(value) is Tensor and value.is_cpu and value.dim():
                vars(module)[name] = value.to(device)
