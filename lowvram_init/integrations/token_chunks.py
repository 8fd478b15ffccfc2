"""Run a DiT's blocks, with their own code, on a few tokens at a time."""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowvram_init.integrations.module_state import keeps_state
from lowvram_init.model.activation_traits import BlockTokens
from lowvram_init.model.groups import blocks
from lowvram_init.system.patching import patched, shadowed

# Sparse and hybrid attention hand their kernels more tensors with a row for each token.
_UNUSUAL_ATTENTION = ("to_gate_compress", "vdn")
_TOKENS = 1  # Both libraries give their kernels [batch, tokens, heads, width].
_signature = functools.cache(inspect.signature)


class _Gathered(Exception):
    """Ends a block's call at its attention kernel."""


class _KernelNotSeenError(Exception):
    """An attention layer has returned without calling the kernel that we had diverted."""


def find_blocks(dit: nn.Module, known: Mapping[str, BlockTokens]) -> list[nn.Module]:
    return [block for block in blocks(dit).values() if type(block).__name__ in known]


@contextlib.contextmanager
def in_chunks(dit: nn.Module, known: Mapping[str, BlockTokens], size: int) -> Iterator[None]:
    """`known` is by the name of a block's class. A block with a step cache or a user's processor stays whole."""
    found = find_blocks(dit, known)
    plain = [block for block in found if _is_plain(block)]
    tables: dict[str, Tensor] = {}
    with contextlib.ExitStack() as undo:
        if len(plain) == len(found) and not keeps_state(dit):  # Nobody else then reads the modulation.
            for argument, path in known[type(found[0]).__name__].modulations.items():
                layer = dit.get_submodule(path)
                indexed = functools.partial(_as_indices, layer.forward, tables, argument, size)
                undo.enter_context(shadowed(layer, "forward", torch.compiler.disable(indexed)))
        for block in plain:
            chunked = functools.partial(_call, block, block.forward, known[type(block).__name__], tables, size)
            undo.enter_context(shadowed(block, "forward", torch.compiler.disable(chunked)))
        yield


def _is_plain(block: nn.Module) -> bool:
    for layer in block.modules():
        if keeps_state(layer) or any(getattr(layer, name, None) is not None for name in _UNUSUAL_ATTENTION):
            return False
    return True


def _as_indices(
    forward: Callable[..., tuple[Tensor, Tensor]],
    tables: dict[str, Tensor],
    argument: str,
    size: int,
    timesteps: Tensor,
    **others: object,
) -> tuple[Tensor, Tensor]:
    """Tokens share a few timesteps, so each gets the number of its row in a table, in place of a row of its own."""
    if len(timesteps) <= size:
        return forward(timesteps, **others)
    distinct, rows = timesteps.unique(return_inverse=True)
    tables[argument], embedded = forward(distinct, **others)
    return rows.cpu().unsqueeze(-1), embedded[rows]  # On the host, comparing them never waits for the card.


def _looked_up(arguments: Mapping[str, Any], tables: Mapping[str, Tensor]) -> dict[str, Any]:
    found = dict(arguments)
    for name, table in tables.items():
        if not found[name].is_floating_point():
            rows = found[name].squeeze(-1)
            # Most chunks have one timestep, and the block then broadcasts its one row.
            found[name] = table[rows[:, :1] if (rows == rows[:, :1]).all() else rows]
    return found


def _call(
    block: nn.Module,
    whole: Callable[..., Any],
    layout: BlockTokens,
    tables: Mapping[str, Tensor],
    size: int,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    _, *named = _signature(type(block).forward).bind(block, *args, **kwargs).arguments.items()
    arguments = dict(named)
    call = _ChunkedCall(block, layout, arguments, tables)
    if call.tokens > size and all(arguments.get(name) is None for name in layout.pair_masks):
        with contextlib.suppress(_KernelNotSeenError):
            return call.run(size)
    return whole(**_looked_up(arguments, tables))


class _ChunkedCall:
    """One call of a block, which is made twice for each chunk of its tokens.

    Only an attention kernel looks across tokens. The first calls end at the self-attention's kernel, where their
    queries, keys and values are gathered. The kernel then runs once, on the tensors that it would have had anyway. The
    second calls each get their part of its result, and run to the end. So the work before the kernel is done twice.

    Where another stream, such as sound, attends to the tokens, the second calls gather those keys and values too. That
    stream's output is right in the last call, which has them all.
    """

    def __init__(
        self, block: nn.Module, layout: BlockTokens, arguments: Mapping[str, Any], tables: Mapping[str, Tensor]
    ) -> None:
        self._block, self._layout, self._arguments, self._tables = block, layout, arguments, tables
        first, self._axis = next(iter(layout.axes.items()))
        self.tokens: int = arguments[first].shape[self._axis]
        self._start = self._end = 0
        self._gathered: list[Tensor] = []
        self._attended: Tensor | None = None

    def run(self, size: int) -> Any:
        count = -(-self.tokens // size)
        # All of one size: a matmul with a few rows left over would get another kernel, with other rounding.
        spans = list(itertools.pairwise(index * self.tokens // count for index in range(count + 1)))
        attention = self._block.get_submodule(self._layout.attention)
        with _diverted(attention, self._gather_all):
            for span in spans:
                with contextlib.suppress(_Gathered):
                    self._forward(*span)
                    break  # This call skips the attention.
        with contextlib.ExitStack() as undo:
            undo.enter_context(_diverted(attention, self._part_of_the_result))
            if self._layout.other_attention:
                other = self._block.get_submodule(self._layout.other_attention)
                undo.enter_context(_diverted(other, self._gather_keys))
            return self._joined_outputs(spans)

    def _joined_outputs(self, spans: list[tuple[int, int]]) -> Any:
        joined = None
        for start, end in spans:
            output = self._forward(start, end)
            part = output[0] if isinstance(output, tuple) else output
            if joined is None:
                joined = self._room_for(part, self._axis)
            joined.narrow(self._axis, start, end - start).copy_(part)
        return (joined, *output[1:]) if isinstance(output, tuple) else joined

    def _forward(self, start: int, end: int) -> Any:
        self._start, self._end = start, end
        arguments = dict(self._arguments)
        for name, axis in self._layout.axes.items():
            if name in arguments:
                arguments[name] = tree_map_only(Tensor, functools.partial(self._chunk, axis), arguments[name])
        # The instance's own `forward` may be compiled, and a graph cannot be left half-way.
        return type(self._block).forward(self._block, **_looked_up(arguments, self._tables))

    def _chunk(self, axis: int, tensor: Tensor) -> Tensor:
        if tensor.shape[axis] != self.tokens:  # All the tokens share it.
            return tensor
        return tensor.narrow(axis, self._start, self._end - self._start).contiguous()

    def _room_for(self, part: Tensor, axis: int) -> Tensor:
        shape = list(part.shape)
        shape[axis] = self.tokens
        return part.new_empty(shape)

    def _gather(self, *parts: Tensor) -> None:
        if self._start == 0:
            self._gathered = [self._room_for(part, _TOKENS) for part in parts]
        for whole, part in zip(self._gathered, parts, strict=True):
            whole[:, self._start : self._end] = part

    def _gather_all(
        self, kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._gather(query, key, value)
        if self._end == self.tokens:
            self._attended = kernel(*self._gathered, *args, **kwargs)
            self._gathered = []
        raise _Gathered

    def _part_of_the_result(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if self._attended is None else self._attended[:, self._start : self._end]

    def _gather_keys(
        self, kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._gather(key, value)
        if self._end < self.tokens:
            return torch.zeros_like(query)
        return kernel(query, *self._gathered, *args, **kwargs)


def _diverted(attention: nn.Module, divert: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """While this layer runs, calls of its kernel go to `divert`, which also gets the kernel."""
    stock, thread = attention.forward, threading.get_ident()
    is_seen = False

    def in_place_of(kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_seen
        if threading.get_ident() != thread:
            return kernel(*args, **kwargs)
        is_seen = True
        return divert(kernel, *args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _kernel_replaced(attention, in_place_of):
            output = stock(*args, **kwargs)
        if not is_seen and not kwargs.get("all_perturbed"):  # With that, diffusers' LTX gives the values as they are.
            raise _KernelNotSeenError
        return output

    return shadowed(attention, "forward", forward)


def _kernel_replaced(attention: nn.Module, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """In vLLM-Omni the kernel is a layer, and in diffusers a function that the model's file has imported."""
    for layer in attention.children():
        if hasattr(layer, "attn_backend"):
            return shadowed(layer, "forward", functools.partial(replacement, layer.forward))
    file = sys.modules[type(attention).__module__]
    if not hasattr(file, "dispatch_attention_fn"):
        raise _KernelNotSeenError
    return patched(file, "dispatch_attention_fn", functools.partial(replacement, file.dispatch_attention_fn))
