"""An encoder's output layer, left in its file until somebody reads the logits.

Image pipelines only take hidden states. The few that also generate text still get right answers, slowly.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.model import Component, Model
from lowvram_init.system.lazy_tensor import LazyTensor

_CHUNK = 1 << 23  # weights


class _Logits(Tensor):
    """Computed once, when an operator first takes them."""

    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)


class LazyHead(nn.Module):
    """Stands in for the layer, and gives logits that are computed when they are first used."""

    def __init__(self, source: StoredTensor, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self._device, self._dtype = source, device, dtype

    def forward(self, hidden: Tensor) -> Tensor:
        shape = (*hidden.shape[:-1], self.source.shape[0])
        logits = Tensor._make_wrapper_subclass(_Logits, shape, dtype=hidden.dtype, device=hidden.device)
        logits.compute = functools.cache(lambda: self._logits(hidden))
        return logits

    @property
    def weight(self) -> Tensor:
        like = torch.empty(self.source.shape, dtype=self._dtype, device="meta")
        refusal = "This layer stays in its file, so it cannot be changed. Put a new layer in its place."
        return LazyTensor.like(like, self._device, lambda: self.source.read().to(self._device, self._dtype), refusal)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Or a saved model would lack it."""
        if not self.source.is_absent:
            destination[prefix + "weight"] = self.source.map() if self.source.is_plain else self.source.read()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        given = state.get(prefix + "weight")
        if given is not None and not torch.equal(given.cpu(), self.source.read().to(given.dtype)):
            self.weight.copy_(given)  # which refuses

    def _logits(self, hidden: Tensor) -> Tensor:
        rows, columns = self.source.shape
        step = max(1, _CHUNK // columns)
        chunks = (self.source.read_rows(start, min(step, rows - start)) for start in range(0, rows, step))
        logits = torch.cat([F.linear(hidden, chunk.to(hidden.device, hidden.dtype)) for chunk in chunks], dim=-1)
        for file in self.source.files():
            file.check_unchanged()
        return logits


def defer_heads(model: Model) -> Model:
    """The model without its heads' weights. `install_heads` then changes the modules to match."""
    components = [_without_head(model, component) for component in model.components]
    notes = [
        f"{new.name}.{new.traits.head} stays in its file unless its logits are read."
        for old, new in zip(model.components, components, strict=True)
        if len(new.weights) < len(old.weights)
    ]
    return dataclasses.replace(model, components=components).with_notes(*notes)


def _without_head(model: Model, component: Component) -> Component:
    name = component.traits.head
    head = getattr(component.module, name) if name else None
    if head is None or not model.linears.is_linear(head) or head.bias is not None:
        return component
    weight = next((weight for weight in component.weights if weight.tensor is head.weight), None)
    if weight is None or weight.deltas or [source.shape for source in weight.sources] != [tuple(weight.like.shape)]:
        return component
    others = {path: owner for path, owner in weight.owners.items() if path != name}  # the embedding may share it
    weights = [dataclasses.replace(w, owners=others) if w is weight else w for w in component.weights]
    return dataclasses.replace(component, weights=[w for w in weights if w.owners], deferred_head=weight.sources[0])


def install_heads(model: Model, device: torch.device) -> None:
    for component in model.components:
        if component.deferred_head and component.traits.head:
            for file in component.deferred_head.files():
                file.hold()
            dtype = next(weight.like.dtype for weight in component.weights if weight.like.is_floating_point())
            setattr(component.module, component.traits.head, LazyHead(component.deferred_head, device, dtype))
