"""Remember what a pipeline's `encode_prompt` gave, so that a repeated prompt needs no encoder."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from lowvram_init.errors import CheckpointError, NonFiniteError
from lowvram_init.integrations import fingerprints
from lowvram_init.integrations.fingerprints import PLAIN, UnknownError
from lowvram_init.integrations.module_state import is_from_a_library
from lowvram_init.loading.model_loader import LoadResult
from lowvram_init.model.kinds import Role
from lowvram_init.system.device import CPU
from lowvram_init.system.out_of_memory import suppress_out_of_memory
from lowvram_init.system.patching import shadowed
from lowvram_init.system.sizes import MIB

MOST_BYTES = 128 * MIB
MOST_ENTRIES = 64
# No embedding depends on an attribute whose name starts so.
_IRRELEVANT = ("__", "_modules", "_parameters", "_buffers", "_lowvram", "_prompt_embedding_cache", "encode_prompt")


class _Saved(NamedTuple):
    """A tensor's memory, on the host. Its strides are kept, since a kernel may round by them."""

    data: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Saved":
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        data = tensor.as_strided([last + 1 if tensor.numel() else 0], [1]).to(CPU, copy=True)
        return cls(data, tensor.shape, tensor.stride(), tensor.device)

    def restored(self) -> Tensor:
        return self.data.to(self.device, copy=True).as_strided(self.shape, self.strides)


class _Entry(NamedTuple):
    reads: Mapping[str, object]  # the fingerprint of each of the pipeline's attributes that the call read
    writes: Mapping[str, object]
    leaves: Sequence[object]
    structure: TreeSpec

    @property
    def nbytes(self) -> int:
        return sum(leaf.data.nbytes for leaf in self.leaves if isinstance(leaf, _Saved))


@dataclass
class _Trace:
    """What one call of `encode_prompt` touched."""

    reads: set[str] = field(default_factory=set)
    writes: dict[str, object] = field(default_factory=dict)
    called: set[nn.Module] = field(default_factory=set)


_trace: ContextVar[_Trace | None] = ContextVar("lowvram_prompt_trace", default=None)


class PromptCache:
    """The latest results of `encode_prompt`, on the host.

    A result is found by the call's arguments, and is used only if all that the call read of the pipeline is still as it
    was: its templates, its tokenizers, and its encoders with their adapters and weights. A call is not remembered if
    it ran the user's own code, drew random numbers, ran a part of the denoiser or the VAE, or gave NaN.
    """

    def __init__(self, loaded: LoadResult) -> None:
        self._device, self._watch, self._is_on = loaded.device, loaded.watch, loaded.options.prompt_cache
        self._groups = loaded.requests.residency.groups if loaded.requests else ()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._weights: dict[nn.Module, str | None] = {}  # of the running request; None for a denoiser or a VAE

    @contextlib.contextmanager
    def request(self, pipeline: Any, adapters: Hashable = ()) -> Iterator[None]:
        """Enter it before any weight moves. `adapters` tells those that the request puts on an encoder from others."""
        stock = getattr(pipeline, "encode_prompt", None)
        with contextlib.ExitStack() as undo:
            if self._is_on and callable(stock) and is_from_a_library(stock):
                undo.callback(self._weights.clear)
                self._read_weights(pipeline)
                cached = functools.partial(self._encode, pipeline, stock, adapters)
                undo.enter_context(shadowed(pipeline, "encode_prompt", functools.update_wrapper(cached, stock)))
            try:
                yield
            except (CheckpointError, NonFiniteError):  # An encoder may have been the cause.
                self.clear()
                raise

    def clear(self) -> None:
        self._entries.clear()

    def _read_weights(self, pipeline: Any) -> None:
        unrelated = self._watch.modules((Role.DIT, Role.VAE))
        for value in _attributes(pipeline).values():
            if not isinstance(value, nn.Module):
                continue
            if not unrelated.isdisjoint((value, *value.children())):  # A compiled model is its wrapper's child.
                self._weights[value] = None
            else:
                with contextlib.suppress(UnknownError), suppress_out_of_memory():
                    self._weights[value] = fingerprints.of_weights(value, self._groups)

    def _encode(
        self, pipeline: Any, stock: Callable[..., Any], adapters: Hashable, /, *args: Any, **kwargs: Any
    ) -> Any:
        key = self._key(type(pipeline), adapters, (args, kwargs))
        if key is None:
            return stock(*args, **kwargs)
        entry = self._entries.get(key)
        if entry is not None and entry.reads == self._fingerprints(pipeline, entry.reads):
            self._entries.move_to_end(key)
            vars(pipeline).update(entry.writes)
            leaves = [leaf.restored() if isinstance(leaf, _Saved) else leaf for leaf in entry.leaves]
            return tree_unflatten(leaves, entry.structure)
        generators, before = self._generator_states(), _attributes(pipeline)
        with _traced(pipeline) as trace:
            output = stock(*args, **kwargs)
        # What was read and then changed would give another result next time.
        is_steady = all(value is before.get(name) for name, value in trace.writes.items() if name in trace.reads)
        if is_steady and all(map(torch.equal, generators, self._generator_states())):
            self._remember(key, pipeline, trace, output)
        return output

    def _key(self, cls: type, adapters: Hashable, arguments: object) -> Hashable:
        if torch.is_grad_enabled() or _trace.get() is not None:
            return None
        kind = self._device.type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        modes = torch.get_default_dtype(), is_cast and torch.get_autocast_dtype(kind)
        try:
            return cls, adapters, modes, fingerprints.of_arguments(arguments)
        except UnknownError:
            return None

    def _fingerprints(self, pipeline: Any, names: Collection[str]) -> dict[str, object] | None:
        own = _attributes(pipeline)
        try:
            return {name: self._fingerprint(own.get(name, getattr(type(pipeline), name, None))) for name in names}
        except UnknownError:
            return None

    def _fingerprint(self, value: object) -> object:
        if not isinstance(value, nn.Module):
            return fingerprints.of_attribute(value)
        if value not in self._weights:
            raise UnknownError
        if self._weights[value] is None:
            return type(value), getattr(value, "dtype", None), fingerprints.of_attribute(getattr(value, "config", None))
        return self._weights[value], fingerprints.of_structure(value)

    def _remember(self, key: Hashable, pipeline: Any, trace: _Trace, output: object) -> None:
        leaves, structure = tree_flatten(output)
        own = _attributes(pipeline)
        encoders = [own[name] for name in trace.reads if isinstance(own.get(name), nn.Module)]
        layers = {layer for encoder in encoders if self._weights.get(encoder) for layer in encoder.modules()}
        if not trace.called or not trace.called <= layers:
            return
        if not all(type(leaf) is Tensor or isinstance(leaf, PLAIN) for leaf in leaves):
            return
        reads = self._fingerprints(pipeline, trace.reads)
        if reads is None or not all(isinstance(value, PLAIN) for value in trace.writes.values()):
            return
        saved = [_Saved.of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        entry = _Entry(reads, trace.writes, saved, structure)
        is_finite = all(leaf.data.isfinite().all() for leaf in saved if isinstance(leaf, _Saved))
        if not is_finite or entry.nbytes > MOST_BYTES:
            return
        self._entries[key] = entry
        self._entries.move_to_end(key)
        while len(self._entries) > MOST_ENTRIES or sum(kept.nbytes for kept in self._entries.values()) > MOST_BYTES:
            self._entries.popitem(last=False)

    def _generator_states(self) -> list[Tensor]:
        on_card = [] if self._device == CPU else [torch.get_device_module(self._device).get_rng_state(self._device)]
        return [torch.get_rng_state(), *on_card]


def _attributes(pipeline: Any) -> dict[str, Any]:
    """vLLM-Omni's pipelines are modules, which keep their parts apart from their other attributes."""
    own = vars(pipeline)
    return {**own.get("_modules", {}), **own.get("_parameters", {}), **own.get("_buffers", {}), **own}


def _is_relevant(name: str) -> bool:
    """A scheduler is read only because a pipeline's `components` and `device` go through all its parts."""
    return not name.startswith(_IRRELEVANT) and "scheduler" not in name


@contextlib.contextmanager
def _traced(pipeline: Any) -> Iterator[_Trace]:
    cls: Any = type(pipeline)
    trace = _Trace()
    token = _trace.set(trace)
    try:
        object.__setattr__(pipeline, "__class__", _tracing_class(cls))
        with nn.modules.module.register_module_forward_pre_hook(_note_call):
            yield trace
    finally:
        object.__setattr__(pipeline, "__class__", cls)
        _trace.reset(token)


def _note_call(module: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling() and (trace := _trace.get()) is not None:
        trace.called.add(module)


@functools.cache
def _tracing_class(base: Any) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        trace = _trace.get()
        if trace is not None and _is_relevant(name) and name not in trace.writes:
            trace.reads.add(name)
        return base.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: object) -> None:
        trace, token = _trace.get(), _trace.set(None)  # diffusers reads an attribute in order to set it.
        try:
            base.__setattr__(self, name, value)
        finally:
            _trace.reset(token)
        if trace is not None and _is_relevant(name):
            trace.writes[name] = value

    members = {"__getattribute__": __getattribute__, "__setattr__": __setattr__, "__module__": base.__module__}
    return type(base.__name__, (base,), members)
