"""A tensor that is computed only when an operator needs its values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowvram_init.errors import UnsupportedError


class LazyTensor(Tensor):
    """It has no memory, so a write to it, or to a view of it, would be lost and is refused."""

    compute: Callable[[], Tensor]
    refusal: str
    compute_row: Callable[[int], Tensor] | None = None  # `self[index]`, where that costs less
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, meta: Tensor, device: torch.device, compute: Callable[[], Tensor], refusal: str) -> LazyTensor:
        lazy = Tensor._make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=device)
        lazy.compute, lazy.refusal = compute, refusal
        return lazy

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> NoReturn:
        raise UnsupportedError(self.refusal)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())

    def tolist(self) -> list[Any]:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                if lazy := [leaf for leaf in tree_leaves(written) if isinstance(leaf, cls)]:
                    raise UnsupportedError(lazy[0].refusal)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)  # in inference mode, `to` and `reshape` arrive whole
        if func.is_view and isinstance(args[0], cls):
            return args[0]._viewed(func, args[1:], kwargs)
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.compute(), (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        placeholder = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        views = func(placeholder, *args, **kwargs)
        if func is torch.ops.aten.select.int and args[0] == 0 and (row := self.compute_row):
            return self.like(views, self.device, lambda: row(args[1] % len(placeholder)), self.refusal)
        if isinstance(views, Tensor):
            return self.like(views, self.device, lambda: func(self.compute(), *args, **kwargs), self.refusal)

        def part(index: int) -> LazyTensor:
            return self.like(
                views[index], self.device, lambda: func(self.compute(), *args, **kwargs)[index], self.refusal
            )

        return [part(index) for index in range(len(views))]
