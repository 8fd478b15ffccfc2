"""Watch a language model load: name the tensor that fails, catch fused layers that lack a part, and sum up."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    UnquantizedLinearMethod,
)

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError, first_line
from lowvram_init.loading.report import ComponentReport, Report
from lowvram_init.model.audit import Audit, absent_sources
from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices
from lowvram_init.system.log import logger

_SHAPE_MISMATCH = re.compile(r"size of tensor|shape|exceeds dimension size|out of range|number of sizes", re.IGNORECASE)


def _is_shape_mismatch(error: RuntimeError) -> bool:
    """Layers are quantized as they complete, so a kernel can raise here too, through no fault of the files."""
    return _SHAPE_MISMATCH.search(first_line(error)) is not None and "cuda" not in str(error).lower()


class Watch:
    """Stands around one `load_weights`."""

    def __init__(self, model: nn.Module, model_config: Any) -> None:
        self._model, self._folder = model, Path(model_config.model)
        methods = (getattr(module, "quant_method", None) for module in model.modules())
        online = any(getattr(method, "uses_meta_device", False) for method in methods)
        in_config = bool(getattr(model_config.hf_config, "quantization_config", None))
        self.expects_quantized_checkpoint = in_config or (model_config.quantization is not None and not online)
        self._current: StoredTensor | None = None
        self._host_peak = 0
        self._parts: dict[str, dict[object, str]] = {}  # by fused parameter: the source of each shard

    def reading(self, tensor: StoredTensor | None) -> None:
        self._current = tensor
        self._host_peak = max(self._host_peak, host_memory.resident()[0])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        fused = {
            f"{path}.{name}": (parameter, parameter.weight_loader, _shard_count(layer))
            for path, layer in self._model.named_modules()
            for name, parameter in layer.named_parameters(recurse=False)
            if _shard_count(layer) and name in ("weight", "bias") and hasattr(parameter, "weight_loader")
        }
        for name, (parameter, stock, _) in fused.items():
            parameter.weight_loader = self._recording(name, stock)
        try:
            yield
        except (AssertionError, KeyError, ValueError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _is_shape_mismatch(error):
                raise
            tensor = self._current
            what = f"{tensor.path}: {tensor.name!r}, of shape {list(tensor.shape)}," if tensor else str(self._folder)
            raise CheckpointError(
                f"{what} does not fit the model ({first_line(error)}). "
                "Download the config and the weights again, from one revision."
            ) from error
        finally:
            for parameter, stock, _ in fused.values():
                parameter.weight_loader = stock
        audit, sources = Audit(), {name: list(parts.values()) for name, parts in self._parts.items()}
        for name, parts in self._parts.items():
            if None not in parts and len(parts) < fused[name][2]:
                for absent in absent_sources(name, sources) or [f"{name} (a part of it)"]:
                    audit.missing(self._folder, absent)
        audit.close()

    def _recording(self, name: str, stock: Any) -> Any:
        @functools.wraps(stock)
        def weight_loader(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
            shard = args[0] if args else kwargs.get("loaded_shard_id")
            for one in shard if isinstance(shard, tuple) else [shard]:
                self._parts.setdefault(name, {})[one] = self._current.name if self._current else name
            return stock(param, loaded_weight, *args, **kwargs)

        return weight_loader

    def summarize(self, seconds: float) -> None:
        layers = {name: layer for name, layer in self._model.named_modules() if isinstance(layer, LinearBase)}
        quantized = [
            name for name, layer in layers.items() if not isinstance(layer.quant_method, UnquantizedLinearMethod)
        ]
        methods = sorted({type(layers[name].quant_method).__name__ for name in quantized})
        real = [parameter for parameter in self._model.parameters() if not parameter.is_meta]
        on_card, on_host = (sum(p.nbytes for p in real if p.is_cpu is side) for side in (False, True))
        component = ComponentReport(
            "model", dict.fromkeys(quantized), len(layers) - len(quantized), methods, on_card, on_host, 0
        )
        peak = allocator.peak(devices.find_card() or devices.CPU)
        logger.info("%s", Report([component], peak, self._host_peak, seconds))


def _shard_count(layer: nn.Module) -> int:
    if isinstance(layer, QKVParallelLinear):
        return 3
    return len(layer.output_sizes) if isinstance(layer, MergedColumnParallelLinear) else 0
