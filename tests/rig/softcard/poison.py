"""NaN out of one kind of module in a server, where a test orders it."""

import functools
import os
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves


@functools.cache
def install():
    torch.nn.modules.module.register_module_forward_hook(_spoil_if_ordered)


def _spoil_if_ordered(module, args, output):
    order = Path(os.environ["SOFTCARD_GAUGES"], f"poison-{type(module).__name__}")
    if order.exists():
        order.unlink()
        for leaf in tree_leaves(output):
            if type(leaf) is torch.Tensor and leaf.is_floating_point():
                leaf.fill_(torch.nan)
