"""An encoder's `lm_head`, left in its file until somebody reads the logits.

Image pipelines only take hidden states. The few that also generate text still get right answers, slowly.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowvram_init.checkpoint.header import StoredTensor
from lowvram_init.checkpoint.reader import Reader
from lowvram_init.model.model import Component, Model, Role
from lowvram_init.system.sizes import MIB

_CHUNK = 32 * MIB


class _Promise(Tensor):
    """A tensor that is computed when an operator first takes it."""

    compute: Callable[[], Tensor]
    value: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def kept(self) -> Tensor:
        if self.value is None:
            self.value = self.compute()
        return self.value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.kept, (args, kwargs or {}))
        return func(*args, **kwargs)


class LazyHead(nn.Module):
    def __init__(self, source: StoredTensor) -> None:
        super().__init__()
        self.source = source

    def forward(self, hidden: Tensor) -> Tensor:
        shape = (*hidden.shape[:-1], self.source.shape[0])
        logits = Tensor._make_wrapper_subclass(_Promise, shape, dtype=hidden.dtype, device=hidden.device)
        logits.compute = lambda: self._logits(hidden)
        return logits

    def _logits(self, hidden: Tensor) -> Tensor:
        rows, columns = self.source.shape
        row_bytes = self.source.nbytes // rows
        step, parts = max(1, _CHUNK // row_bytes), []
        with contextlib.closing(Reader()) as reader:
            for start in range(0, rows, step):
                offset, shape = self.source.offset + start * row_bytes, (min(step, rows - start), columns)
                chunk = reader.read(dataclasses.replace(self.source, offset=offset, shape=shape))
                parts.append(F.linear(hidden, chunk.to(hidden.device, hidden.dtype)))
        return torch.cat(parts, dim=-1)


def defer_heads(model: Model) -> None:
    for component in model.components:
        if model.is_pipeline and component.role is Role.ENCODER:
            _defer_head(model, component)


def _defer_head(model: Model, component: Component) -> None:
    head = getattr(component.module, "lm_head", None)
    if head is None or not model.linears.is_linear(head) or head.bias is not None:
        return
    weight = next((weight for weight in component.weights if weight.tensor is head.weight), None)
    if weight is None or [source.shape for source in weight.sources] != [tuple(weight.tensor.shape)]:
        return
    component.module.lm_head = LazyHead(weight.sources[0])
    del weight.owners["lm_head"]
    if not weight.owners:  # else the embedding shares it
        component.weights.remove(weight)
        model.notes.append(f"{component.name}.lm_head stays in its file unless its logits are read.")


def lazy_heads(model: Model) -> list[LazyHead]:
    heads = (getattr(component.module, "lm_head", None) for component in model.components)
    return [head for head in heads if isinstance(head, LazyHead)]
