"""Sleep and wake. The weights live outside sleep mode's pool, which never returns what is freed inside it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lowvram_init.errors import UnsupportedError
from lowvram_init.offload.placeholders import Offloaded
from lowvram_init.quant.formats.torchao import plain_tensors
from lowvram_init.system import allocator


def attach(worker: Any) -> None:
    """Upstream tells the runner nothing about sleep, so the worker's two methods are wrapped."""
    owner, stock = weakref.proxy(worker), type(worker)
    asleep: list[Tensor] = []

    def sleep(level: int = 1) -> int:
        if level != 1:
            raise UnsupportedError("Sleep level 2 discards weights, and lowvram cannot reload them. Use level 1.")
        runner = owner.model_runner
        before = allocator.allocated(runner.device)
        residency = runner.loaded.requests.residency
        residency.offload(before)
        residency.end_phase()
        with torch.inference_mode(False):
            tables = [v for m in runner.pipeline.modules() for v in vars(m).values() if type(v) is Tensor]
            for whole in (*runner.pipeline.parameters(), *runner.pipeline.buffers(), *tables):
                for tensor in plain_tensors(whole):
                    if not tensor.is_cpu and tensor.numel() and not isinstance(tensor, Offloaded):
                        tensor.data = tensor.data.cpu()
                        asleep.append(tensor)
        return int(stock.sleep(owner, level)) + before - allocator.allocated(runner.device)

    def wake_up(tags: list[str] | None = None) -> bool:
        woken = bool(stock.wake_up(owner, tags))
        if tags is None or "weights" in tags:
            runner = owner.model_runner
            with torch.inference_mode(False):
                while asleep:
                    asleep[-1].data = asleep[-1].data.to(runner.device)
                    asleep.pop()
                runner.loaded.requests.residency.onload()
        return woken

    worker.sleep, worker.wake_up = sleep, wake_up
