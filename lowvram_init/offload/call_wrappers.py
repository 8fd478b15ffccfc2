"""Put a function around a module's whole call.

A pair of hooks cannot hold a lock or repeat a call: PyTorch skips the second hook after a KeyboardInterrupt. Wrapping
`forward` is no better, since that is what vLLM-Omni compiles and what step caches replace. So the wrappers take the
place that `Module.compile` uses, which `Module.__call__` tries first, and which is left out of copies and pickles.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

Wrapper = Callable[..., Any]  # It takes the call that it wraps, and then that call's arguments.


class _WrappedCall:
    """One module's wrappers. The streaming one may come or go while an outer one repeats the call.

    The inner ones run beneath it, and so find the module's weights on the card.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.compiled: Callable[..., Any] | None = module._compiled_call_impl
        self.streaming: Wrapper | None = None
        self.outer: list[Wrapper] = []
        self.inner: list[Wrapper] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = self._inner
        for wrapper in self.outer:
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)

    def _inner(self, *args: Any, **kwargs: Any) -> Any:
        call = self.compiled or self.module._call_impl
        for wrapper in self.inner:
            call = functools.partial(wrapper, call)
        if self.streaming is None:
            return call(*args, **kwargs)
        return self.streaming(call, *args, **kwargs)

    def remove_if_empty(self) -> None:
        if self.streaming is None and not self.outer and not self.inner:
            vars(self.module)["_compiled_call_impl"] = self.compiled
            del vars(self.module)["compile"]


def _wrapped_call(module: nn.Module) -> _WrappedCall:
    if isinstance(module._compiled_call_impl, _WrappedCall):
        return module._compiled_call_impl
    wrapped = _WrappedCall(module)

    def compile_beneath(*args: Any, **kwargs: Any) -> None:
        wrapped.compiled = torch.compile(types.MethodType(type(module)._call_impl, module), *args, **kwargs)

    vars(module).update(_compiled_call_impl=wrapped, compile=compile_beneath)
    return wrapped


@contextlib.contextmanager
def wrapping(module: nn.Module, wrapper: Wrapper, is_inner: bool = False) -> Iterator[None]:
    """A compiled caller may skip this wrapper, or trace it."""
    wrapped = _wrapped_call(module)
    wrappers = wrapped.inner if is_inner else wrapped.outer
    wrappers.append(wrapper)
    try:
        yield
    finally:
        wrappers.remove(wrapper)
        wrapped.remove_if_empty()


def set_streaming_wrapper(module: nn.Module, wrapper: Wrapper) -> None:
    """This wrapper always runs, and is never traced."""
    _wrapped_call(module).streaming = torch.compiler.disable(wrapper)
    # Dynamo goes straight to `forward` unless it finds that the call has been replaced.
    vars(module)["_call_impl"] = functools.partial(type(module)._call_impl, module)


def remove_streaming_wrapper(module: nn.Module) -> None:
    vars(module).pop("_call_impl", None)
    wrapped = _wrapped_call(module)
    wrapped.streaming = None
    wrapped.remove_if_empty()


def outside_graphs(hook: Callable[..., Any], *first: object) -> Any:
    """`hook` with its first arguments bound, which the compiler does not trace."""
    return torch.compiler.disable(lambda *args: hook(*first, *args))
