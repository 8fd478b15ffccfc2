"""Make images with the real vLLM-Omni engine, in the test's own process, or with a diffusers pipeline."""

import contextlib
import functools
import gc
import shutil
from unittest import mock

import numpy as np
import torch
from PIL import Image

from lowvram_init.cli.probes.images import first_picture
from lowvram_init.planning.phase_layout import transit_bytes


class Engine:
    def __init__(self, omni, runner):
        self.omni, self.runner = omni, runner

    def paint(self, *args, **kwargs):
        return first_picture(self.paint_all(*args, **kwargs))

    def paint_all(self, size=128, steps=2, references=0, negative_prompt=None, **params):
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        prompt = {"prompt": "a red fox in snow"} | ({"negative_prompt": negative_prompt} if negative_prompt else {})
        if references:
            picture = Image.effect_mandelbrot((size, size), (-2, -1.5, 1, 1.5), 50).convert("RGB")
            prompt["multi_modal_data"] = {"image": picture}
        params = {"seed": 2301, "height": size, "width": size, "num_inference_steps": steps} | params
        return self.omni.generate(prompt, OmniDiffusionSamplingParams(**params), use_tqdm=False)[0].images

    @property
    def quantized(self):
        return {c.name: c.quantized for c in self.runner.loaded.report.components}

    @property
    def residency(self):
        return self.runner.loaded.requests.residency


def tiny_z_image():
    """vLLM-Omni ignores this DiT's config, and always builds the 6B model."""
    from vllm_omni.diffusion.models.z_image import pipeline_z_image as module

    sizes = {"dim": 384, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64}
    return mock.patch.object(
        module, "ZImageTransformer2DModel", functools.partial(module.ZImageTransformer2DModel, **sizes)
    )


@contextlib.contextmanager
def engine(model, stock=False, warm_up=False, lowvram=None, **config):
    """The warm-up request is left out unless asked for: it is 512x512, and most of a test's time on a CPU."""
    from vllm_omni import Omni
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine

    from lowvram_init.integrations.omni.runner import LowVramRunner

    config = {"enforce_eager": True} | ({} if stock else {"load_format": "lowvram"}) | config
    config |= {"additional_config": {"lowvram": lowvram}} if lowvram else {}
    gc.collect()
    others = set(LowVramRunner.live)
    with contextlib.ExitStack() as patches:
        if not warm_up:
            patches.enter_context(mock.patch.object(DiffusionEngine, "_dummy_run", lambda self: None))
        patches.enter_context(tiny_z_image())
        omni = Omni(str(model), **config)
    running = Engine(omni, next(iter(set(LowVramRunner.live) - others), None))
    del others
    try:
        yield running
    finally:
        omni.close()
        running.omni = running.runner = None


def offload_everything(residency):
    """Every group. They come back after the next request, whose phases onload those that fit."""
    residency.offload(2**60)
    assert residency.groups
    assert all(group.offloaded for group in residency.groups)


def stream_everything(residency):
    """As for a request that needs all the card: its phases onload no block."""

    def start_phase(groups, transit):
        blocks = [group for group in groups if group.kind.streams]
        transit = max(transit, transit_bytes(block.nbytes for block in blocks))
        type(residency).start_phase(residency, [group for group in groups if group not in blocks], transit)

    def onload():
        del residency.start_phase, residency.onload
        residency.onload()

    offload_everything(residency)
    residency.start_phase, residency.onload = start_phase, onload


def without_weights(model, folder, *components):
    """A copy of the pipeline in `folder`, with only the configs of these components."""
    bare = shutil.copytree(model, folder / "bare")
    for name in components:
        for path in (bare / name).glob("*.safetensors*"):
            path.unlink()
    return bare


def pixels(image):
    return np.asarray(image, dtype=np.float64)


def paint_pipeline(pipeline, size=64, **arguments):
    """The image bytes of a diffusers pipeline."""
    pipeline.set_progress_bar_config(disable=True)
    usual = {"generator": torch.Generator().manual_seed(0), "max_sequence_length": 16, "num_inference_steps": 2}
    return pipeline(prompt="a fox", height=size, width=size, **usual | arguments).images[0].tobytes()
