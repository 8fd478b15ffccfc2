"""A `curl` line that the server in this process will answer."""

import json
import re
import shlex
from collections.abc import Sequence

from vllm_omni.diffusion.model_metadata import get_diffusion_model_metadata

from lowvram_init.integrations.omni.runner import LowVramRunner

_PROMPT = "a red fox in the snow"
_NEEDS_AN_IMAGE = re.compile("Edit|ImageToVideo")


def curl_line(address: str, pipeline_class: str, needs_key: bool) -> str:
    """It asks for the size that was planned for. With several ranks that is not known here."""
    planned = next((runner.loaded.plan.request for runner in LowVramRunner.live if runner.loaded), None)
    fields = {"prompt": _PROMPT} | ({"size": f"{planned.width}x{planned.height}"} if planned else {})
    frames = {"num_frames": str(planned.frames)} if planned and planned.frames > 1 else {}
    needs_an_image = _NEEDS_AN_IMAGE.search(pipeline_class) is not None
    if frames or get_diffusion_model_metadata(pipeline_class).final_output_type == "video":
        image = {"input_reference": "@input.png"} if needs_an_image else {}
        words = [f"{address}/v1/videos/sync", *_as_form(fields | frames | image), "-o", "fox.mp4"]
    elif needs_an_image:
        words = [f"{address}/v1/images/edits", *_as_form(fields | {"image": "@input.png"}), "-o", "fox.json"]
    else:
        body = ["-H", "Content-Type: application/json", "-d", json.dumps(fields | {"response_format": "file"})]
        words = [f"{address}/v1/images/generations", *body, "-o", "fox.png"]
    return shlex.join(["curl", *words]) + (' -H "Authorization: Bearer $VLLM_API_KEY"' if needs_key else "")


def _as_form(fields: dict[str, str]) -> Sequence[str]:
    return [word for name, value in fields.items() for word in ("-F", f"{name}={value}")]
