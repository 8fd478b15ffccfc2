"""Hooks that look at a running pipeline's real activations."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lowvram_init.quant.kernels.base import Kernel

_SAMPLE = 256  # tokens, and rows of the weight
_CALLS = 3


class NonFiniteCounter:
    """Counted before the pixels are made, since a cast to 8 bits hides NaN."""

    count = 0

    @contextlib.contextmanager
    def watching(self, components: Iterable[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for component in components:
                hooks.enter_context(getattr(component, "decoder", component).register_forward_hook(self._look))
            yield

    def _look(self, module: nn.Module, args: Any, output: Any) -> None:
        for leaf in tree_leaves(output):
            if type(leaf) is Tensor and leaf.is_floating_point():  # not logits that nobody has asked for
                self.count += int((~leaf.isfinite()).sum())


class LayerLosses:
    """What each layer would lose under its kernel, on the unquantized pipeline's own inputs.

    `kernels` is filled from the quantized run. In the unquantized run, a hook before each of those layers quantizes a
    sample of its rows, and compares the kernel's product with the exact one on a sample of the tokens.
    """

    def __init__(self) -> None:
        self.kernels: dict[tuple[str, str], Kernel] = {}  # by component and path
        self._losses: dict[str, list[float]] = {}

    @contextlib.contextmanager
    def watching(self, components: Mapping[str, nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for (name, path), kernel in self.kernels.items():
                if name in components and kernel.format.can_encode:
                    look = functools.partial(self._look, f"{name}.{path}", kernel)
                    hooks.enter_context(components[name].get_submodule(path).register_forward_pre_hook(look))
            yield

    def _look(self, name: str, kernel: Kernel, layer: Any, args: tuple[Tensor, ...]) -> None:
        losses = self._losses.setdefault(name, [])
        is_quantized = not layer.weight.is_floating_point() or hasattr(layer, "quantized")  # stored so, in both runs
        if len(losses) >= _CALLS or is_quantized or not args or not args[0].numel() or not args[0].is_floating_point():
            return
        x, weight = _sample(args[0].reshape(-1, args[0].shape[-1])), _sample(layer.weight.detach())
        exact = F.linear(x.float(), weight.float())
        miss = kernel.run(x, kernel.format.quantize(weight), None).float() - exact
        loss = float(miss.norm() / exact.norm().clamp_min(1e-30))
        losses.append(loss if math.isfinite(loss) else 1.0)

    def worst(self, count: int) -> dict[str, float]:
        ranked = sorted(((max(losses), name) for name, losses in self._losses.items() if losses), reverse=True)
        return {name: loss for loss, name in ranked[:count]}


def _sample(rows: Tensor) -> Tensor:
    return rows[:: max(1, len(rows) // _SAMPLE)][:_SAMPLE].contiguous()
