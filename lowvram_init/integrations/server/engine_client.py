"""What every route's call to the engine passes through."""

import contextlib
import copy
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from lowvram_init.errors import OptionError
from lowvram_init.integrations.omni.sleep import LEVEL_REFUSAL

Defaults = Mapping[str, Mapping[str, Any]]  # by the stage's number, as in --default-sampling-params
_ROUTES_OWN = ("num_outputs_per_prompt", "seed")  # A route always sets these.


def read_defaults(flag: str | None) -> Defaults:
    """Upstream passes over what it cannot read. Values that are under no stage's number are the first stage's."""
    try:
        given = json.loads(flag or "{}")
        stages = given if all(map(str.isdigit, given.keys())) else {"0": given}
        for values in stages.values():
            OmniDiffusionSamplingParams(**values)
    except (ValueError, TypeError, AttributeError) as error:
        raise OptionError(
            f"--default-sampling-params cannot be read ({error}). It has the form "
            """'{"0": {"num_inference_steps": 8}}'."""
        ) from None
    return dict(stages)


class EngineClient:
    """Takes over `generate` and `sleep` of the server's engine, and counts the requests that are in it."""

    def __init__(self, engine: Any, defaults: Defaults) -> None:
        self.unfinished = 0
        self._defaults = defaults
        self._generate, self._sleep = engine.generate, engine.sleep
        engine.generate, engine.sleep = self.generate, self.sleep
        # The video routes start from these, which lack the flag's values where a model has its own deploy file.
        for stage, params in enumerate(engine.default_sampling_params_list):
            for name, value in defaults.get(str(stage), {}).items():
                setattr(params, name, value)

    async def sleep(self, stage_ids: list[int] | None = None, level: int = 2, **kwargs: Any) -> Any:
        """The engine stops taking requests before a worker can refuse, and then never starts again."""
        if level != 1:
            raise ValueError(LEVEL_REFUSAL)
        return await self._sleep(stage_ids, level, **kwargs)

    async def generate(self, prompt: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        stages = kwargs.get("sampling_params_list")
        is_image = bool(stages) and isinstance(prompt, Mapping) and prompt.get("modalities") == ["image"]
        self.unfinished += 1
        try:
            if is_image:
                yield await self._paint(prompt, *args, **kwargs)
                return
            async with contextlib.aclosing(self._generate(prompt, *args, **kwargs)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            self.unfinished -= 1

    async def _paint(self, prompt: Any, *args: Any, sampling_params_list: list[Any], **kwargs: Any) -> Any:
        """One image at a time, with seeds that count up, so that each can be made again alone."""
        if (self._defaults.get("0", {}).get("true_cfg_scale") or 1) > 1:
            prompt = {"negative_prompt": " ", **prompt}  # With none, upstream would run no negative branch.
        for stage, params in enumerate(sampling_params_list):
            _fill_in(params, self._defaults.get(str(stage), {}))
        result = None
        images: list[Any] = []
        for index in range(max(1, sampling_params_list[0].num_outputs_per_prompt or 1)):
            stages = [params.clone() for params in sampling_params_list]
            for params in stages:
                params.num_outputs_per_prompt = 1
                params.seed = None if params.seed is None else params.seed + index
            # A pipeline writes into its prompt.
            outputs = self._generate(copy.deepcopy(prompt), *args, sampling_params_list=stages, **kwargs)
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    result = output
            images += getattr(result, "images", None) or []
        if result is not None and images:
            result.images = images
        return result


def _fill_in(params: Any, defaults: Mapping[str, Any]) -> None:
    blank = OmniDiffusionSamplingParams()
    for name, value in defaults.items():
        if name == "extra_args":
            params.extra_args = {**value, **params.extra_args}
        elif name not in _ROUTES_OWN and getattr(params, name, None) == getattr(blank, name, None):
            setattr(params, name, value)
