"""Read a request's size off a pipeline call, or off vLLM-Omni's sampling parameters under the same names."""

from collections.abc import Mapping
from typing import Any

from lowvram_init.integrations import families
from lowvram_init.planning.request import Request


def _count(value: object) -> int:
    return len(value) if isinstance(value, list | tuple) else int(value is not None)


def _is_guided(arguments: Mapping[str, Any], usual: Request, pipeline: object) -> bool:
    """Whether a second, negative branch runs."""
    family = families.of_pipeline(type(pipeline).__name__)
    if family and family.is_guided:
        return family.is_guided(pipeline, arguments)
    if usual.guided and "guidance_scale" in arguments:  # it runs both in one batch, with or without a negative prompt
        scale = arguments["guidance_scale"]
        least = family.unguided_scale if family else 1
        return not isinstance(scale, int | float) or scale > least
    has_negative = any(arguments.get(name) is not None for name in ("negative_prompt", "negative_prompt_embeds"))
    scale = arguments.get("true_cfg_scale")
    return has_negative and (scale is None or scale > 1)


def read_request(arguments: Mapping[str, Any], usual: Request, pipeline: object = None) -> Request:
    """`usual` fills in what the call leaves to the pipeline."""
    each = arguments.get("num_images_per_prompt") or arguments.get("num_videos_per_prompt") or 1
    return Request(
        width=arguments.get("width") or usual.width,
        height=arguments.get("height") or usual.height,
        frames=arguments.get("num_frames") or usual.frames,
        references=0 if "strength" in arguments else _count(arguments.get("image")),  # repainting adds no tokens
        images=max(1, _count(arguments.get("prompt"))) * each,
        guided=_is_guided(arguments, usual, pipeline),
    )
