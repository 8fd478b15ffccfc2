"""Learn where a model's own `load_weights` puts each tensor, by running it on meta tensors."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowvram_init.checkpoint.stored import StoredTensor, as_rows
from lowvram_init.errors import LowVramError, first_line
from lowvram_init.model.model import Box, WeightSlice
from lowvram_init.model.skeleton import needs_real_tensors

LoadWeights = Callable[[Iterable[tuple[str, Tensor]]], Iterable[str] | None]
aten = torch.ops.aten


@dataclass
class Routes:
    """What a traced `load_weights` did."""

    slices: dict[Tensor, dict[Box, WeightSlice]] = field(default_factory=dict)
    written: dict[Tensor, dict[Box, None]] = field(default_factory=dict)  # slices, padding and real writes
    reported: set[str] | None = None  # the names that `load_weights` says it loaded
    rejected: dict[str, str] = field(default_factory=dict)  # source name -> why
    failure: Exception | None = None  # one that no source can be blamed for
    # What cannot be deferred. The model must then be built again with these in memory.
    whole_sources: set[str] = field(default_factory=set)
    real_targets: set[Tensor] = field(default_factory=set)


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _box(view: Tensor, shape: Sequence[int]) -> Box | None:
    """The rectangle that `view` covers in a contiguous tensor of `shape`, if it is one."""
    length = as_rows(shape)[1]
    row, column = divmod(int(view.storage_offset()), length)
    if view.is_contiguous() and not column and not view.numel() % length:
        return Box(row, 0, view.numel() // length, length)
    if view.dim() > 1 and view.stride(0) == length and view[0].is_contiguous():
        return Box(row, column, view.shape[0], view[0].numel())
    return None


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.routes = Routes()
        self.targets = {_key(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self.sources: dict[int, tuple[str, StoredTensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        target = self.targets.get(_key(args[0])) if args and isinstance(args[0], Tensor) else None
        if target is not None and self._record_write(func, target, args):
            return args[0]
        if func is aten._to_copy.default and _key(args[0]) in self.sources and _keeps_values(args[0], kwargs):
            name, stored, _ = self.sources[_key(args[0])]
            converted = torch.empty_like(args[0], dtype=kwargs.get("dtype"))
            if converted.numel() == stored.numel:
                self.sources[_key(converted)] = (name, stored, converted)
                return converted
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and leaf.is_meta:
                self.needs_values(leaf)
        return func(*args, **kwargs)

    def needs_values(self, tensor: Tensor) -> None:
        if _key(tensor) in self.sources:
            self.routes.whole_sources.add(self.sources[_key(tensor)][0])
        elif _key(tensor) in self.targets:
            self.routes.real_targets.add(self.targets[_key(tensor)])

    def _record_write(self, func: Any, target: Tensor, args: Sequence[Any]) -> bool:
        """Whether the write is now recorded in place of being done."""
        view = args[0]
        zeroing = func is aten.zero_.default or (func is aten.fill_.Scalar and args[1] == 0)
        if not zeroing and func is not aten.copy_.default:
            return False
        if not view.numel():
            return True
        entire = view.shape == target.shape and view.stride() == target.stride()
        box = Box(0, 0, *as_rows(target.shape)) if entire else _box(view, target.shape)
        if box is None:
            return False
        self.routes.written.setdefault(target, {})[box] = None
        if zeroing or not (target.is_meta or args[1].is_meta):
            return target.is_meta
        if (found := self._slice(args[1].expand(view.shape), box)) is not None:
            self.routes.slices.setdefault(target, {})[box] = found
        else:
            self.needs_values(args[1])
        return True

    def _slice(self, values: Tensor, box: Box) -> WeightSlice | None:
        if not values.is_meta:
            return WeightSlice(values.cpu().reshape(box.rows, box.columns), box)
        if _key(values) not in self.sources:
            return None
        stored = self.sources[_key(values)][1]
        found = _box(values, stored.shape)
        if found and (found.rows, found.columns) == (box.rows, box.columns):
            return WeightSlice(stored, box, found.row, found.column)
        if values.is_contiguous() and values.numel() == stored.numel:  # only reshaped
            return WeightSlice(stored.viewed((box.rows, box.columns)), box)
        return None


def _keeps_values(tensor: Tensor, cast: Mapping[str, Any]) -> bool:
    """A move, or a cast that the copy into the parameter would make anyway."""
    return tensor.is_contiguous() and cast.get("dtype") in (None, tensor.dtype, torch.get_default_dtype())


def trace_load_weights(
    model: nn.Module,
    load_weights: LoadWeights,
    sources: Mapping[str, StoredTensor],
    whole: Container[str],
    read: Callable[[StoredTensor], Tensor],
) -> Routes:
    """Sources named in `whole` are `read` and passed with their values."""
    recorder = _Recorder(model)
    routes = recorder.routes
    waiting = iter(sources.items())
    current: list[str] = []

    def feed() -> Iterator[tuple[str, Tensor]]:
        for name, stored in waiting:
            current[:] = [name]
            if name in whole:
                yield name, read(stored)
                continue
            dtype = torch.get_default_dtype() if stored.is_quantized else stored.dtype
            placeholder = torch.empty(stored.shape, dtype=dtype, device="meta")
            recorder.sources[_key(placeholder)] = (name, stored, placeholder)
            yield name, placeholder
        current.clear()

    while True:  # after a source that raises, go on with the next, so that one message lists them all
        current.clear()
        try:
            with torch.no_grad(), recorder:
                reported = load_weights(feed())
                routes.reported = None if reported is None else set(reported)
            break
        except LowVramError:
            raise
        except Exception as error:  # the model's own code: asserts, KeyError, ValueError and others
            if not current or needs_real_tensors(error):
                routes.failure = error
                break
            routes.rejected[current[0]] = first_line(error)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_meta and _key(tensor) in recorder.sources:  # assigned, not copied
            recorder.needs_values(tensor)
            routes.real_targets.add(tensor)
    for target, boxes in routes.slices.items():
        if target in routes.real_targets or area(boxes) > target.numel():  # overlapping writes need their order
            routes.real_targets.add(target)
            used = {part.source.identity for part in boxes.values() if isinstance(part.source, StoredTensor)}
            routes.whole_sources.update(name for name, stored in sources.items() if stored.identity in used)
    return routes


def area(boxes: Iterable[Box]) -> int:
    return sum(box.area for box in boxes)
