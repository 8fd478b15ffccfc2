"""The fresh process of `lowvram measure`."""

import argparse
import contextlib
import gc
import json
from typing import Any

from torch import nn

from lowvram_init.cli import backend
from lowvram_init.cli.commands.target import Target
from lowvram_init.cli.probes import baseline
from lowvram_init.cli.probes.probe import Probe
from lowvram_init.errors import LowVramError, first_line
from lowvram_init.integrations.libraries import Explained
from lowvram_init.integrations.omni import in_process
from lowvram_init.loading.model_loader import LoadResult
from lowvram_init.quant.formats.torchao import plain_tensors
from lowvram_init.system import allocator, phases
from lowvram_init.system import device as devices
from lowvram_init.system.out_of_memory import is_out_of_memory

Sizes = dict[str, dict[str, int]]


def _reported(loaded: LoadResult) -> Sizes:
    keys = ("device_bytes", "host_bytes", "file_bytes")
    components = loaded.report.components
    return {c.name: {key: getattr(c, key) for key in keys} | {"quantized_layers": len(c.quantized)} for c in components}


def _counted(modules: dict[str, nn.Module]) -> Sizes:
    sizes = {}
    for name, module in modules.items():
        tensors = [inner for tensor in (*module.parameters(), *module.buffers()) for inner in plain_tensors(tensor)]
        on_card, on_host = (sum(t.nbytes for t in tensors if t.is_cpu is side) for side in (False, True))
        sizes[name] = {"device_bytes": on_card, "host_bytes": on_host, "file_bytes": 0}
    return sizes


def _load(target: Target, is_stock: bool, held: contextlib.ExitStack) -> tuple[Any, Sizes]:
    device = backend.device(target)
    if is_stock and device != devices.CPU:  # the same budget for both
        total = allocator.total(device)
        allocator.Cap(device).set(min(target.options.vram or total, int(total * (target.utilization or 1))))
    if target.uses_omni:
        config = backend.omni_config(target, is_stock)
        worker = held.enter_context(in_process.open_worker(target.repository, is_stock, **config))
        worker.load_model()
        runner = worker.model_runner
        return worker, _counted(dict(runner.pipeline.named_children())) if is_stock else _reported(runner.loaded)
    if is_stock:
        modules = baseline.load(target)
        return modules, _counted(modules)
    built, loader, planned = held.enter_context(backend.prepared(target))
    loaded = loader.execute(planned)
    return (built, loaded), _reported(loaded)


def main(job_text: str) -> None:
    job = json.loads(job_text)
    with open(job["journal"], "a") as journal, contextlib.ExitStack() as held:
        end: dict[str, Any] = {"event": "end", "outcome": "loaded", "error": None}
        try:
            with Explained():
                target = Target(argparse.Namespace(**job["args"]))
                device = backend.device(target)
                if not target.uses_omni:
                    baseline.classes(target)  # imports are not the load's
                end["device"] = devices.name(device)
                probe = Probe(journal, device)
                phases.listener.set(probe.phase)
                with probe.sampling():
                    _kept, end["components"] = _load(target, job["stock"], held)
        except LowVramError as error:
            end |= {"outcome": "failed", "error": str(error)}
        except Exception as error:
            if is_out_of_memory(error):
                end["outcome"] = "out of card memory"
            elif job["stock"]:  # the stock loader's failure is a result
                end |= {"outcome": "failed", "error": first_line(error)}
            else:
                raise
        journal.write(json.dumps(end) + "\n")
        journal.flush()
    gc.freeze()  # The process ends now, and need not walk all that torch has made.
