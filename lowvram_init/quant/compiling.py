"""Compile the small functions around a matmul by themselves, for a pipeline that runs eagerly."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowvram_init.quant.formats import Format


@functools.cache
def compiled(function: Callable[..., Any], format: Format) -> Callable[..., Any]:
    """`function`, for one format. It is compiled again for a second shape, and then takes any."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    # Dynamo keeps eight graphs for each code object, and a GGUF alone can have ten formats.
    call.__code__ = call.__code__.replace(co_name=f"{function.__name__} {format!r}")
    return torch.compile(call)
