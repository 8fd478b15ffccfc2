"""Keep pipelines from capturing CUDA graphs. A replay reads the addresses that weights had, and ours move."""

import os
from collections.abc import Callable
from typing import Any

from vllm_omni.diffusion import registry

from lowvram_init.system.log import logger


def _run_eagerly(config: Any) -> None:
    config.enforce_eager = True


def _no_decode_graph(config: Any) -> None:
    config.enable_cuda_graph_decode = False


def _no_paged_decode(config: Any) -> None:
    os.environ["VLLM_OMNI_SENSENOVA_PAGED_DECODE"] = "0"


def _no_teacher_graphs(config: Any) -> None:
    switches = ("taomate_h3_teacher_cuda_graph", "taomate_h3_text_encoder_cuda_graph")
    config.model_config = dict(config.model_config or {}) | dict.fromkeys(switches, False)


def _no_autotuned_compile(config: Any) -> None:
    config.custom_pipeline_args = dict(config.custom_pipeline_args or {}) | {"compile_model": False}


# By package under `vllm_omni.diffusion.models`. Each has a switch of its own.
SWITCHES: dict[str, Callable[[Any], None]] = {
    "auk": _run_eagerly,
    "dreamzero": _run_eagerly,
    "internvla_a1": _no_autotuned_compile,
    "ming_image": _run_eagerly,
    "qwen_image_21": _no_decode_graph,
    "sensenova_u1": _no_paged_decode,
    "taomate_h3": _no_teacher_graphs,
}


def turn_off(config: Any) -> None:
    """Call it before the pipeline is built."""
    _no_decode_graph(config)  # also for a custom pipeline that borrows that model
    package = registry._DIFFUSION_MODELS.get(config.model_class_name, [""])[0]
    if package in SWITCHES:
        logger.info("%s runs without CUDA graphs, since its weights can move.", config.model_class_name)
        SWITCHES[package](config)
