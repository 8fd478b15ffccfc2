"""What happens around a loaded model: each call of a pipeline is a request, and nothing misleading gets saved."""

import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lowvram_init.errors import UnsupportedError
from lowvram_init.integrations.attention import fused_attention
from lowvram_init.integrations.huggingface import modular, peft_fusion
from lowvram_init.integrations.huggingface.pipeline_state import PipelineState
from lowvram_init.integrations.libraries import Explained, require
from lowvram_init.integrations.module_state import is_from_a_library, keeps_state, own_hooks
from lowvram_init.integrations.prompt_cache import PromptCache
from lowvram_init.integrations.request_sizes import read_request
from lowvram_init.integrations.saver_traits import added_component
from lowvram_init.loading.model_loader import LoadResult
from lowvram_init.loading.recompiles import raised_recompile_limit
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model
from lowvram_init.offload import loaded_models
from lowvram_init.offload.request_runner import Job
from lowvram_init.offload.snapshot import CallSnapshot
from lowvram_init.planning.request import Request
from lowvram_init.quant.linear import QuantizedLayer
from lowvram_init.system.sizes import GIB

_ADAPTER_BYTES = 2 * GIB  # The size of one on the Hub shows only once diffusers has read it.
_keeps_dtypes: ContextVar[bool] = ContextVar("lowvram_keeps_dtypes", default=False)


class _Membership:
    """On each component, so that any pipeline that is made of them finds its load. A copy is no member."""

    def __init__(self, loaded: LoadResult | None = None) -> None:
        self.loaded = loaded

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Membership, ()


def _load_of(module: object) -> LoadResult | None:
    return vars(module).get("_lowvram", _Membership()).loaded if isinstance(module, nn.Module) else None


def is_placed(module: object) -> bool:
    """Whether a pipeline already manages its memory."""
    return (loaded := _load_of(module)) is not None and loaded.requests is not None


def look_after(model: Model, loaded: LoadResult) -> None:
    peft_fusion.install()
    for component in model.components:
        if _is_quantized(component.module):
            vars(component.module)["save_pretrained"] = _refuse_saving
        if component.role is not Role.VAE or not model.is_pipeline:  # a VAE that is kept must not keep the others
            vars(component.module)["_lowvram"] = _Membership(loaded)
        if loaded.watch.files and not model.is_pipeline:  # it may compute straight on its file's pages
            component.module.register_forward_pre_hook(_check_files)
            component.module.register_forward_hook(_check_files)


def _check_files(module: nn.Module, *call: object) -> None:
    if not torch.compiler.is_compiling() and (loaded := _load_of(module)):
        loaded.watch.check_files()


def wrap_call(pipeline: Any, model: Model, loaded: LoadResult) -> Any:
    look_after(model, loaded)
    _adopt_pipelines_of_our_components()
    _adopt(pipeline, loaded)
    return pipeline


def _is_quantized(module: object) -> bool:
    return isinstance(module, nn.Module) and any(isinstance(layer, QuantizedLayer) for layer in module.modules())


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "save_pretrained would write quantized codes where other loaders expect weights. Use `lowvram export`, or load "
        "the model with no quantization to save it."
    )


def _adopt(pipeline: Any, loaded: LoadResult) -> None:
    pipeline._lowvram = loaded  # on the instance: a class lives until the collector runs, and would keep the weights
    pipeline._lowvram_prompts = PromptCache(loaded)
    if not isinstance(pipeline, _Served):
        pipeline.__class__ = _served_class(pipeline.__class__)


class _Served:
    """Marks the classes that `_served_class` makes."""


@functools.cache
def _served_class(base: Any) -> type:
    @functools.wraps(base.__call__)
    @Explained()
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(base.__call__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        loaded: LoadResult = self._lowvram
        arguments = modular.call_arguments(self, bound.arguments)
        request = read_request(arguments, loaded.plan.request or Request(1024, 1024), self)

        with loaded_models.LOCK:  # The scheduler is shared, and so may the generator be, whose state is taken next.
            added = _place_added(self)
            state = PipelineState(self)
            snapshot = CallSnapshot(dict(bound.arguments, self=None), loaded.device)

            def attempt() -> Any:
                own_kwargs = {name: _own(value) for name, value in kwargs.items()}
                try:
                    with loaded.watch.request(added), raised_recompile_limit(), fused_attention(loaded.device):
                        return base.__call__(self, *map(_own, args), **own_kwargs)
                except BaseException:
                    state.restore()
                    raise

            def rewind() -> bool:
                snapshot.rewind()
                has_callback = any(map(callable, tree_leaves((args, kwargs))))
                return is_from_a_library(base.__call__) and not has_callback and snapshot.is_unchanged()

            with self._lowvram_prompts.request(self):
                if loaded.requests is None:
                    return attempt()
                return loaded.requests.serve(Job(request, keeps_state, own_hooks, added), attempt, rewind)

    @functools.wraps(base.to)
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _keeps_dtypes.get():
            return self
        if self._lowvram.requests is None:
            return base.to(self, *args, **kwargs)
        wanted = {key: value for key, value in kwargs.items() if key in ("device", "dtype") and value is not None}
        main: Any = next(part for part in self.components.values() if is_placed(part))
        probe = torch.empty(0, dtype=main.dtype, device=main.device)
        moved = probe.to(*args, **wanted) if args or wanted else probe
        if (moved.device, moved.dtype) != (probe.device, probe.dtype):
            raise UnsupportedError(
                f"This pipeline was planned for {probe.dtype} on {probe.device}, so it cannot be moved or cast. "
                "Give load_pipeline the device and the dtype."
            )
        _place_added(self)
        return self

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_quantized, self.components.values())):  # before any component is written
            _refuse_saving()
        return base.save_pretrained(self, *args, **kwargs)

    members = {"__call__": call, "to": to, "save_pretrained": save_pretrained, "__module__": base.__module__}
    for name in ("load_lora_weights", "load_ip_adapter"):
        if hasattr(base, name):
            members[name] = _adding_an_adapter(getattr(base, name))
    return type(base.__name__, (base, _Served), members)


def _own(argument: object) -> object:
    """Z-Image writes its chat template into the list of prompts, and a second attempt would add it again."""
    return argument.copy() if type(argument) is list else argument


def _place_added(pipeline: Any) -> list[Component]:
    """The components that came after the load. They are moved to the card, and stay there within the budget."""
    loaded: LoadResult = pipeline._lowvram
    own = loaded.watch.modules()
    added = []
    for name in pipeline.config:
        module = vars(pipeline).get(name)
        if not isinstance(module, nn.Module) or module in own or not own.isdisjoint(module.children()):
            continue
        added.append(added_component(name, module))
        size = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()) if tensor.is_cpu)
        if size and loaded.requests is not None and not keeps_state(module):  # Its own offloading hooks may move it.
            with loaded.requests.adding(size, name), contextlib.ExitStack() as on_failure:
                on_failure.callback(module.cpu)
                module.to(loaded.device)
                on_failure.pop_all()
    return added


def _adding_an_adapter(method: Any) -> Any:
    @functools.wraps(method)
    @Explained()
    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        if method.__name__ == "load_lora_weights":
            require("peft", purpose=method.__name__)
        requests = self._lowvram.requests
        if requests is None:
            return method(self, *args, **kwargs)
        with requests.adding(_ADAPTER_BYTES + _known_bytes(args, kwargs), "The adapter"):
            return method(self, *args, **kwargs)

    return load_adapter


def _known_bytes(args: Sequence[object], kwargs: Mapping[str, object]) -> int:
    """Of the tensors and the local file that a loading method was given."""
    leaves = tree_leaves((args, kwargs))
    size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
    source = leaves[0] if leaves else None
    if isinstance(source, str | Path):
        parts = [part for part in (kwargs.get("subfolder"), kwargs.get("weight_name")) if isinstance(part, str)]
        file = Path(source, *parts)
        size += file.stat().st_size if file.is_file() else 0
    return size


@functools.cache
def _adopt_pipelines_of_our_components() -> None:
    """For `from_pipe`, and for `Pipeline(**pipe.components)`. Other pipelines are left as they are."""
    from diffusers import DiffusionPipeline

    stock_register, stock_from_pipe = DiffusionPipeline.register_modules, DiffusionPipeline.from_pipe.__func__

    @functools.wraps(stock_register)
    def register_modules(self: Any, **modules: Any) -> None:
        stock_register(self, **modules)
        loads = [_load_of(module) for module in modules.values() if is_placed(module)]
        if loads and loads[0] and not isinstance(self, _Served):
            _adopt(self, loads[0])

    @functools.wraps(stock_from_pipe)
    def from_pipe(cls: Any, pipeline: Any, **kwargs: Any) -> Any:
        """With no dtype, diffusers casts the shared models to float32, which no plan allows for."""
        is_ours = isinstance(pipeline, _Served) and pipeline._lowvram.requests is not None  # type: ignore[attr-defined]
        with contextlib.ExitStack() as undo:
            if is_ours and not (kwargs.get("dtype") or kwargs.get("torch_dtype")):
                undo.callback(_keeps_dtypes.reset, _keeps_dtypes.set(True))
            return stock_from_pipe(cls, pipeline, **kwargs)

    DiffusionPipeline.register_modules = register_modules
    DiffusionPipeline.from_pipe = classmethod(from_pipe)
