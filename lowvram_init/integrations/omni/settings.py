"""Read lowvram's options off a diffusion stage's config, and refuse the features that cannot work."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from vllm_omni.diffusion.distributed.parallel_state import get_world_group
from vllm_omni.diffusion.offloader.config import OffloadStrategy, resolve_offload

from lowvram_init.errors import CheckpointError, OptionError, UnsupportedError
from lowvram_init.integrations.omni.entry import UTILIZATION_KEY
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.loading.runtime import RuntimeConfig
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Options
from lowvram_init.planning.quantization import AUTO
from lowvram_init.quant.formats import FORMATS

_MODES = {
    OffloadStrategy.NONE: Mode.FIT,
    OffloadStrategy.MODEL_LEVEL: Mode.CPU_OFFLOAD,
    OffloadStrategy.LAYER_WISE: Mode.LAYERWISE_OFFLOAD,
}


def refuse_unsupported(config: Any) -> None:
    paged = getattr(config.diffusion_kv_mode, "value", config.diffusion_kv_mode) != "dense_legacy"
    features = {
        "HSDP (--use-hsdp)": config.parallel_config.use_hsdp,
        "Distributed layerwise offload": resolve_offload(config).strategy not in _MODES,
        "Weight reloading (weight_transfer_config)": config.weight_transfer_config is not None,
        "The host weight runtime (host_weight_runtime_mode)": config.host_weight_runtime_mode != "disabled",
        "The diffusers adapter (--diffusion-load-format diffusers)": config.diffusion_load_format == "diffusers",
        "A paged KV cache (diffusion_kv_mode)": paged,
        f"The engine backend {config.engine_backend!r}": config.engine_backend != "default",
    }
    for feature, used in features.items():
        if used:
            raise UnsupportedError(
                f"{feature} loads or places memory in its own way, so it cannot be used with --load-format lowvram. "
                "Leave out one of the two."
            )


def _spec(config: Any) -> Any:
    """An upstream quantization config, back in the form that the user wrote."""
    if config is None:
        return None
    name = config.get_name()
    if name == "component":
        return {key: _spec(one) for key, one in config.component_configs.items()} | {
            "default": _spec(config.default_config)
        }
    if any(value for key, value in vars(config).items() if key.startswith("is_checkpoint_")):
        raise CheckpointError(
            f"The quantization {name!r} is for a checkpoint that is already quantized. Use the original."
        )
    if name == "torchao":
        from torchao.core.config import config_from_dict

        given = config.torchao_config
        return config_from_dict(json.loads(given)) if isinstance(given, str) else given
    if name not in (*FORMATS, AUTO):
        known = ", ".join([AUTO, *sorted(FORMATS)])
        raise OptionError(f"--load-format lowvram does not make the quantization {name!r}. Use {known}.")
    return {"method": name, "ignored_layers": list(getattr(config, "ignored_layers", None) or [])}


def read_options(config: Any) -> Options:
    # One that was detected in the checkpoint is refused there, by its file's name.
    quantization = None if config.quantization_config_is_auto_detected else _spec(config.quantization_config)
    extra = config.additional_config
    options = Options.parse(extra.get(LOAD_FORMAT), quantization, extra.get(UTILIZATION_KEY))
    return dataclasses.replace(options, trust_remote_code=bool(config.trust_remote_code))


def _first_ranks(formats: Mapping[str, str]) -> Mapping[str, str]:
    agreed: Mapping[str, str] = get_world_group().broadcast_object(dict(formats), src=0)
    return agreed


def take_over_offloading(config: Any) -> Mode:
    """The preset that the flags ask for. They are turned off, so that upstream starts no offloader of its own."""
    mode = _MODES[resolve_offload(config).strategy]
    config.enable_cpu_offload = config.enable_layerwise_offload = False
    config.diffusion_offload_config = config._resolved_diffusion_offload = None
    return mode


def read_runtime(config: Any, device: torch.device, mode: Mode) -> RuntimeConfig:
    compiles_whole = config.diffusion_compile_granularity == "full" and not config.enforce_eager
    is_parallel = (config.num_gpus or 1) > 1
    return RuntimeConfig(
        device,
        Mode.WHOLE if compiles_whole and mode is Mode.FIT else mode,
        ranks=1 if config.distributed_executor_backend == "ray" else config.num_gpus or 1,
        is_parallel=is_parallel,
        agree=_first_ranks if is_parallel else dict,
        first_blocks_stay=config.cache_backend not in (None, "none", "cache_dit"),
        # Sleep mode's pool and a KV connector's registered memory both need ordinary segments.
        expandable_segments=not config.enable_sleep_mode and config.kv_transfer_config is None,
    )
