"""Build vLLM-Omni's LTX-2 pipeline in the form that the given files call for."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowvram_init.checkpoint import models_dir
from lowvram_init.errors import OptionError
from lowvram_init.system.log import logger

if TYPE_CHECKING:
    from lowvram_init.model.assembly import BuildContext
    from lowvram_init.model.checkpoints import CheckpointSet

UPSAMPLER = "latent_upsampler"
_USUAL, _DISTILLED = "LTX2Pipeline", "LTX2DistilledTwoStagePipeline"
_TWO_STAGES = (_DISTILLED, "LTX2DistilledPipeline", "LTX2TwoStagePipeline")
_CONV_VAE = "ltx2_use_conv_vae"
_UPSAMPLER_FILES = {
    "2.3": "Lightricks/LTX-2.3/ltx-2.3-spatial-upscaler-x2-1.1.safetensors",
    "2.5": "Lightricks/LTX-2.5/latent_upscale_models/ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0.safetensors",
}


def build_pipeline(context: BuildContext, config: Any, construct: Callable[[], Any]) -> Any:
    """Every base's index names the class for undistilled models, so the base's scheduler must tell the others."""
    from vllm_omni.diffusion.models.ltx2.ltx2_components import detect_ltx_model_version

    checkpoints, version = context.checkpoints, detect_ltx_model_version(config.model)
    if config.model_class_name == _USUAL and _is_distilled(checkpoints, version):
        config.model_class_name = _DISTILLED
        logger.info("The base is a distilled one, so %s runs it: 8 steps at half size, and 3 more.", _DISTILLED)
    if version == "2.5":
        _choose_decoder(config)
    if config.model_class_name in _TWO_STAGES and version in _UPSAMPLER_FILES:
        _add_upsampler(checkpoints, _UPSAMPLER_FILES[version])
    config.model = str(checkpoints.repository.readable_folder)  # It has the upsampler's config.
    pipeline = construct()
    pipeline.transformer._lowvram_guided = pipeline.do_guidance
    if config.model_class_name in _TWO_STAGES:
        # ComfyUI's templates have their own sigmas for the second stage, which upstream takes only for LTX-2.5.
        pipeline.pipeline_recipe = dataclasses.replace(pipeline.pipeline_recipe, allow_request_phase_sigmas=True)
    return pipeline


def _dit_file(checkpoints: CheckpointSet) -> Path | None:
    tensors = checkpoints.replaced.get(checkpoints.repository.folder / "transformer")
    return next(iter(tensors.values())).path if tensors else None


def _is_distilled(checkpoints: CheckpointSet, version: str) -> bool:
    """LTX-2.5's one base has both DiTs. Its `transformer` is the distilled one."""
    repository, file = checkpoints.repository, _dit_file(checkpoints)
    scheduler = repository.read_config(repository.folder / "scheduler/scheduler_config.json")
    if scheduler.get("use_dynamic_shifting", True) or scheduler.get("shift_terminal") is not None:
        return False
    if version != "2.5":
        return True
    if file and re.search(r"(?<![a-z])dev(?![a-z])", file.name.lower()) and not checkpoints.changes:
        raise OptionError(
            f"By its name, {file} is not distilled, and the distilled steps would blur its videos. Add the distilled "
            f"LoRA, or serve {repository.name} with this file as the transformer_full component."
        )
    return file is not None or not repository.names("transformer_full")


def _choose_decoder(config: Any) -> None:
    """Upstream's default is the diffusion decoder, whose attention kernel is code from the Hub."""
    config.extras = {_CONV_VAE: True, **(config.extras or {})}
    if not config.extras[_CONV_VAE] and not config.trust_remote_code:
        raise OptionError(
            f"With {_CONV_VAE} off, LTX-2.5 downloads and runs a kernel from the Hub. If you trust it, add "
            "--trust-remote-code."
        )


def _add_upsampler(checkpoints: CheckpointSet, published: str) -> None:
    """Unless the user named one: the published file beside the DiT's, the base's own, or else that file on the Hub."""
    from lowvram_init.integrations.huggingface.components import open_checkpoints

    repository, file, name = checkpoints.repository, _dit_file(checkpoints), Path(published).name
    if repository.folder / UPSAMPLER in checkpoints.replaced:
        return
    nearby = [neighbour.path for neighbour in models_dir.around(file)] if file else []
    found = [path for path in (*nearby, repository.folder / name) if path.name == name and path.exists()]
    if found or "config.json" not in repository.names(UPSAMPLER):
        source = str(found[0]) if found else published
        logger.info("%s: %s", UPSAMPLER, source)
        checkpoints.replaced.update(open_checkpoints(repository, {UPSAMPLER: [source]}).replaced)
