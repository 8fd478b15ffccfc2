"""Call a layer whose weight stays on the host."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lowvram_init.offload.state import OffloadGroup
from lowvram_init.system.patching import shadowed
from lowvram_init.system.sizes import MIB

_PIECE = 64 * MIB
_ROWS = 64  # A matmul is fastest where its sides are multiples of this.


def call_from_host(group: OffloadGroup, call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    """An embedding is looked up there. A matmul would be slow there, so its weight comes to the card in pieces."""
    if isinstance(group.modules[0], nn.Linear):
        with _InPieces():
            return call(*args, **kwargs)
    with contextlib.ExitStack() as undo:
        for module in group.modules:  # Some embeddings have a scale, which never leaves the card.
            for name, buffer in module.named_buffers(recurse=False):
                undo.enter_context(shadowed(module, name, buffer.cpu()))
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        return call(*args, **kwargs).to(group.device)


class _InPieces(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is F.linear and args[1].is_cpu:
            return _linear(*args)
        return func(*args, **kwargs or {})


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, step = [], max(1, _PIECE // weight[0].nbytes // _ROWS) * _ROWS
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        outputs.append(F.linear(x, weight[rows].to(x.device), None if bias is None else bias[rows].to(x.device)))
    return torch.cat(outputs, dim=-1)
