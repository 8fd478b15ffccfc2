"""Call a DiT's blocks with one row of the batch at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from lowvram_init.offload.call_wrappers import outside_graphs
from lowvram_init.system.patching import shadowed


@contextlib.contextmanager
def row_by_row(dit: nn.Module, find_blocks: Callable[[], Sequence[nn.Module]]) -> Iterator[None]:
    with contextlib.ExitStack() as wrapped, dit.register_forward_pre_hook(outside_graphs(_wrap, find_blocks, wrapped)):
        yield


def _wrap(find: Callable[[], Sequence[nn.Module]], wrapped: contextlib.ExitStack, *call: object) -> None:
    """Anew for each pass: pipelines set processors that mix rows within their own call."""
    wrapped.close()
    for block in find():
        wrapped.enter_context(shadowed(block, "forward", _rowwise(block.forward)))


def _rowwise(whole: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(whole)
    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
        rows = len(tensors[0]) if tensors else 1
        # Any other object could hold a row for each image, out of our sight.
        if rows == 1 or not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            return whole(*args, **kwargs)
        outputs = []
        for row in range(rows):
            own = functools.partial(_row_of, row=row, rows=rows)
            outputs.append(whole(*map(own, args), **{name: own(value) for name, value in kwargs.items()}))
        return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *outputs)

    return forward


def _row_of(value: object, row: int, rows: int) -> object:
    """Tables of positions go to every row whole. They come in pairs, and may be as long as the batch by chance."""
    if isinstance(value, tuple | list) and all(isinstance(part, Tensor) and part.dim() == 2 for part in value):
        return value
    return tree_map(lambda x: x[row : row + 1] if isinstance(x, Tensor) and x.dim() and len(x) == rows else x, value)
