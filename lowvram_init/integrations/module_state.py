"""Which modules may remember something from one call to the next, so that calling them twice is not safe."""

import functools
from collections.abc import Iterable

from torch import nn

# The layers of these keep nothing but tables that they can compute again. Their step caches replace `forward`.
_LIBRARIES = ("torch", "torchao", "diffusers", "transformers", "peft", "vllm", "vllm_omni", "lowvram_init")


def is_from_a_library(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def keeps_state(module: nn.Module) -> bool:
    """Whether this module's own code is other than its library's. Its children are not looked at."""
    stock = type(module).forward
    if not is_from_a_library(stock):
        return True
    processor = vars(module).get("processor")
    if processor is not None and not is_from_a_library(type(processor)):
        return True
    forward = vars(module).get("forward", stock)
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    return getattr(forward, "__func__", forward) is not stock


def own_hooks(module: nn.Module) -> tuple[int, int]:
    """How many hooks of the user's it has before its call, and how many after it."""
    return _count_own(module._forward_pre_hooks.values()), _count_own(module._forward_hooks.values())


def has_own_hooks(module: nn.Module) -> bool:
    """Whether calling it runs a hook of the user's, be that on this module or on all."""
    everywhere = nn.modules.module
    hooks = [*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()]
    return any(own_hooks(module)) or _count_own(hooks) > 0


def _count_own(hooks: Iterable[object]) -> int:
    return sum(not is_from_a_library(hook.func if isinstance(hook, functools.partial) else hook) for hook in hooks)
