"""What the engine does with a request for a stage of ours, before the request joins the queue."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_omni.errors import OmniClientError

from lowvram_init.errors import OptionError
from lowvram_init.integrations.omni import named_loras, status_board
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.planning.options import Options

_USUAL_STEPS = 50  # Each pipeline that can run in steps falls back to this, but the scheduler needs to be told.
# For each picture that a request can carry, what a pipeline's code must name in order to read it.
_PICTURES = {
    "image": ("multi_modal_data", "an input image"),
    "mask_image": ('"mask_image"', "a mask"),
    "reference_image": ('"reference_image"', "a reference_image"),
}


def can_cancel(config: Any) -> bool:
    """The signal is in this host's shared memory, and all ranks must look at it equally often."""
    parallel = config.parallel_config
    uneven = (parallel.cfg_parallel_size, parallel.pipeline_parallel_size, parallel.data_parallel_size)
    return config.distributed_executor_backend != "ray" and all((size or 1) == 1 for size in uneven)


class Admission:
    """Takes the place of the pipeline's own function for preparing a request, and calls it."""

    def __init__(self, engine_module: ModuleType, config: Any, stock: Callable[[Any], Any] | None) -> None:
        self._config, self._stock = config, stock
        self._options = Options.parse(config.additional_config.get(LOAD_FORMAT))
        custom = engine_module._resolve_custom_pipeline_cls(config.custom_pipeline_args)
        self._pipeline = custom or engine_module.DiffusionModelRegistry._try_load_model_cls(config.model_class_name)
        self._board = status_board.create(config)  # It lasts as long as the engine.

    def __call__(self, request: Any) -> Any:
        try:
            loras = named_loras.find_files(named_loras.take_entries(request), self._options)
            self._refuse_unread_pictures(request)
        except OptionError as error:
            raise OmniClientError(str(error)) from None
        request = self._stock(request) if self._stock else request
        named_loras.put_in_batch_key(request, loras)
        params = request.sampling_params
        has_no_steps = params.num_inference_steps is None and params.sigmas is None and params.timesteps is None
        if self._config.step_execution and has_no_steps:
            params.num_inference_steps = (params.extra_args or {}).get("num_inference_steps", _USUAL_STEPS)
        return request

    def _refuse_unread_pictures(self, request: Any) -> None:
        # A later stage gets the pictures that were meant for an earlier one.
        if request.is_dummy_run() or self._config.stage_id or not isinstance(request.prompt, Mapping):
            return
        given = request.prompt.get("multi_modal_data") or {}
        for key, (sign, words) in _PICTURES.items():
            if given.get(key) is not None and (self._is_wan_for_text() or not _reads(self._pipeline, sign)):
                raise OptionError(
                    f"{self._config.model_class_name} does not take {words}, and would ignore it. Leave it out, or "
                    "serve a model that takes one."
                )

    def _is_wan_for_text(self) -> bool:
        """One class serves Wan's models for text and the one that also takes an image, which only its index marks."""
        index = Path(self._config.model, "model_index.json")
        is_wan = getattr(self._pipeline, "__name__", None) == "Wan22Pipeline" and index.exists()
        return is_wan and not json.loads(index.read_bytes()).get("expand_timesteps")


@functools.cache
def _reads(pipeline: Any, sign: str) -> bool:
    """Upstream's own mark is missing from some pipelines that take an image, and set on some that ignore it."""
    if pipeline is None:
        return True
    if getattr(pipeline, "support_image_input", None) is False:
        return False
    modules = {sys.modules[cls.__module__] for cls in pipeline.__mro__ if cls is not object}
    try:
        return any(sign in inspect.getsource(module) for module in modules)
    except (OSError, TypeError):  # A custom pipeline may have no file.
        return True
