"""Adapters that change a loaded model for one request, and never write to its weights."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.adapters.algorithms.lora import Lora
from lowvram_init.checkpoint.stored import as_rows
from lowvram_init.errors import UnsupportedError
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.model import branches
from lowvram_init.model.branches import Part
from lowvram_init.model.groups import WeightGroup, block_of, blocks
from lowvram_init.model.kinds import Kind, Role
from lowvram_init.model.model import Weight
from lowvram_init.offload.call_wrappers import wrapping
from lowvram_init.offload.segments import flat_layout
from lowvram_init.planning.request import PhaseBytes
from lowvram_init.quant.linear import BRANCH, SideAdapter, side_adapters, with_adapters
from lowvram_init.system import allocator
from lowvram_init.system.device import CPU
from lowvram_init.system.lazy_tensor import LazyTensor
from lowvram_init.system.patching import entries_replaced, shadowed

Factors = Mapping[str, Tensor]
_RANK_MULTIPLE = 16  # A compiled block needs a graph for each rank, so the ranks are rounded up.
_LOADS_BRANCH = ("load_up", "load_down")
_MERGE_TEMPORARIES = 3  # of one layer's size
_READ_ONLY = "A weight cannot be changed while a request's LoRA is on it."


class RequestAdapters:
    """One set of adapters, ready to be put on a loaded model.

    Their factors stay on the host, and go to the card for one call of the block or layer that they change. A quantized
    layer runs them beside its weight, as it runs those of the `loras` option. Any other weight is replaced, for that
    call, by a merged copy. Between calls the layers hold lazy tensors with the same values, so code that uses a weight
    outside its block's call gets the adapters too.
    """

    def __init__(self, planned: LoadPlan, parts: Mapping[tuple[str, str], Sequence[Part]], host: int) -> None:
        """`parts` are by the names of a component and its weight. Factors past `host` bytes are read for each call."""
        self._calls: dict[tuple[nn.Module, ...], _Call] = {}
        for group in planned.sizes:
            stacked = blocks(group.component.module) if group.kind in (Kind.FIXED, Kind.NON_BLOCK) else {}
            for weight in group.weights:
                if own := parts.get((group.component.name, weight.name)):
                    modules = _called_for(weight, group, stacked)
                    call = self._calls.setdefault(modules, _Call(group.component.role))
                    call.changes.append(_Change(weight, own))
        self.host_bytes = 0
        for call in sorted(self._calls.values(), key=lambda call: call.role is not Role.DIT):
            self.host_bytes += call.keep_factors(host - self.host_bytes)

    @property
    def roles(self) -> set[Role]:
        """Of the components that they change."""
        return {call.role for call in self._calls.values()}

    @property
    def card_bytes(self) -> PhaseBytes:
        def most(role: Role) -> int:
            sizes = (call.card_bytes for call in self._calls.values() if call.role in (role, Role.OTHER))
            return max(sizes, default=0)

        return PhaseBytes(most(Role.ENCODER), most(Role.DIT), most(Role.VAE))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for modules, call in self._calls.items():
                for change in call.changes:
                    undo.enter_context(change.applied(functools.partial(call.factors_of, change)))
                for module in modules:
                    undo.enter_context(wrapping(module, torch.compiler.disable(call.run), is_inner=True))
            yield


def _called_for(weight: Weight, group: WeightGroup, stacked: dict[str, nn.Module]) -> tuple[nn.Module, ...]:
    """A block counts as one, since it may be compiled, and its kernels may read its layers' weights."""
    if group.kind not in (Kind.FIXED, Kind.NON_BLOCK):
        return tuple(group.modules)
    enclosing = (stacked.get(block_of(path, stacked) or "", owner) for path, owner in weight.owners.items())
    return tuple(dict.fromkeys(enclosing))


class _Change:
    """All that the adapters do to one weight."""

    def __init__(self, weight: Weight, parts: Sequence[Part]) -> None:
        self.like, self._format = weight.like, weight.format
        self._owners = list(dict.fromkeys(weight.owners.values()))
        self.is_beside = weight.format is not None and not weight.format.needs_whole_layer
        leaf = weight.name.rpartition(".")[2]
        self.base: Any = {**weight.layer._buffers, **weight.layer._parameters}.get(leaf)
        if self.is_beside:
            branches.refuse_unless_a_layers_matrix(weight)
        is_as_loaded = self.base is not None and (self.is_beside or self.base.shape == self.like.shape)
        if weight.is_transposed or not is_as_loaded:
            raise UnsupportedError(
                f"A LoRA changes {weight.name}, which is held in another shape. Give it in the loras option."
            )
        self.factors, self._adapters = branches.lay_out(as_rows(self.like.shape), parts, "request", _RANK_MULTIPLE)
        self.makes_whole_matrices = bool(self._adapters) or not self.is_beside

    @contextlib.contextmanager
    def applied(self, read: Callable[[], Factors]) -> Iterator[None]:
        """The layers get lazy tensors. `read` gives the factors, on the weight's device."""

        def lazy(like: Tensor, name: str) -> Tensor:
            return LazyTensor.like(like, self.base.device, lambda: self.values(read())[name], _READ_ONLY)

        with contextlib.ExitStack() as undo:
            if self.is_beside:
                for owner in self._owners:
                    undo.enter_context(self._after_the_loads_adapters(owner))
                stand_ins = {name: lazy(self.like.new_empty(own.shape), name) for name, own in self.factors.items()}
                self._places = [(owner._parameters, name, name) for owner in self._owners for name in stand_ins]
            else:
                stand_ins = {"": lazy(self.like.contiguous(), "")}
                tables: list[Any] = [table for owner in self._owners for table in (owner._parameters, owner._buffers)]
                self._places = [(table, name, "") for table in tables for name in table if table[name] is self.base]
            undo.enter_context(self.holding(stand_ins))
            yield

    @contextlib.contextmanager
    def holding(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for table, name, key in self._places:
                undo.enter_context(entries_replaced(table, {name: values[key]}))
            yield

    def values(self, factors: Factors) -> Mapping[str, Tensor]:
        """The factors themselves, or else the merged weight under an empty name."""
        if self.is_beside:
            return factors
        base = self._format.decode([self.base], self.like.dtype) if self._format else self.base.detach()
        merged = with_adapters(base.reshape(as_rows(base.shape)), self._adapters, factors)
        return {"": nn.Parameter(merged.reshape(base.shape), requires_grad=False)}

    @contextlib.contextmanager
    def _after_the_loads_adapters(self, layer: nn.Module) -> Iterator[None]:
        """The load's branch becomes an adapter like the others, so that a request's DoRA multiplies it too."""
        earlier = side_adapters(layer)
        parameters: MutableMapping[str, Any] = layer._parameters
        moved: dict[str, Any] = {}
        if (down := parameters.get(BRANCH[0])) is not None:
            moved = dict(zip(_LOADS_BRANCH, (parameters[BRANCH[1]], down), strict=True)) | dict.fromkeys(BRANCH)
            height, width = self.like.shape
            earlier = (*earlier, SideAdapter(Lora.arithmetic, _LOADS_BRANCH, 0, (0, height), (0, width)))
        with entries_replaced(parameters, moved), shadowed(layer, "side_adapters", (*earlier, *self._adapters)):
            yield


class _Call:
    """The changes that one call of a block or a layer needs. Their factors lie in one buffer, and go up in one copy."""

    def __init__(self, role: Role) -> None:
        self.role = role
        self.changes: list[_Change] = []
        self._buffer: Tensor | None = None

    @functools.cached_property
    def _layout(self) -> tuple[dict[tuple[_Change, str], slice], int]:
        sizes = {
            (change, name): math.prod(factor.shape) * change.like.element_size()
            for change in self.changes
            for name, factor in change.factors.items()
        }
        offsets, total = flat_layout(sizes.values())
        return {key: slice(start, start + sizes[key]) for key, start in zip(sizes, offsets, strict=True)}, total

    @property
    def card_bytes(self) -> int:
        merged = sum(change.like.nbytes for change in self.changes if not change.is_beside)
        largest = max((change.like.nbytes for change in self.changes if change.makes_whole_matrices), default=0)
        return self._layout[1] + merged + _MERGE_TEMPORARIES * largest

    def keep_factors(self, host: int) -> int:
        """If they fit `host` bytes. Gives the bytes that this takes."""
        size = self._layout[1]
        if size > host:
            return 0
        rounded = 1 << (size - 1).bit_length()  # as the allocator of pinned memory rounds it
        may_pin = rounded <= host and self.changes[0].base.device != CPU and allocator.may_pin_weights()
        pinned = allocator.pinned_bytes(size) if may_pin else None
        self._buffer = self._read_factors(pinned)
        return size if pinned is None else rounded

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            with torch.inference_mode(False), torch.no_grad():
                buffer = self._on_host().to(self.changes[0].base.device, non_blocking=True)
                for change in self.changes:
                    undo.enter_context(change.holding(change.values(self._views(buffer, change))))
            return call(*args, **kwargs)

    def factors_of(self, change: _Change) -> Factors:
        return {name: view.to(change.base.device) for name, view in self._views(self._on_host(), change).items()}

    def _on_host(self) -> Tensor:
        return self._read_factors(None) if self._buffer is None else self._buffer

    def _read_factors(self, buffer: Tensor | None) -> Tensor:
        if buffer is None:
            buffer = torch.empty(self._layout[1], dtype=torch.uint8, device=CPU)
        for change in self.changes:
            for name, view in self._views(buffer, change).items():
                view.copy_(change.factors[name].compute())
        return buffer

    def _views(self, buffer: Tensor, change: _Change) -> Factors:
        return {
            name: buffer[self._layout[0][change, name]].view(change.like.dtype).view(tuple(factor.shape))
            for name, factor in change.factors.items()
        }
