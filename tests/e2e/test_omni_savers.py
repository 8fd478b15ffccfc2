"""The savers that change rounding, and groups finer than blocks, in vLLM-Omni's own models."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch
from engines import engine
from forcing import ROUNDING_DB, estimating, forced, input_shapes, psnr

from lowvram_init.integrations.module_state import keeps_state
from lowvram_init.planning.activations import Activations
from lowvram_init.system.sizes import MIB

pytestmark = pytest.mark.slow
FAMILIES = ["flux", "z-image", "wan", "klein", "sd3", "qwen-image", "krea2", "ernie", "qwen-image-2.1"]
ROWWISE = FAMILIES[:6]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_saver_acts_and_changes_pixels_only_by_rounding(family, families, request):
    def paint():
        video = {"num_frames": 5} if family == "wan" else {}
        images = running.paint_all(128, num_outputs_per_prompt=2, max_sequence_length=64, **video)
        return np.asarray(images[0] if video else images)

    model = request.getfixturevalue("tiny") if family == "qwen-image-2.1" else families[family]
    # SD3's guidance magnifies the rounding of a batch of one: in bfloat16 it reaches only 48.6 dB.
    with engine(model, quantization="int8", dtype="float32" if family == "sd3" else "bfloat16") as running:
        components = {c.name: c for c in running.runner.loaded.requests._workspace.components}
        traits, expected, distances = components["transformer"].traits, paint(), {}
        assert len(expected) == 2
        repeated = [c.module for c in components.values() if c.name != "vae"]
        assert not [layer for model in repeated for layer in model.modules() if keeps_state(layer)]

        with forced(chunking={"tokens": 32}), input_shapes(traits.feed_forwards, inside=True) as shapes:
            distances["chunking"] = psnr(expected, paint())
        assert max(max(shape[:-1]) for shape in shapes) <= 32

        with forced(vae_slicing={}), input_shapes([components["vae"].module.decoder]) as shapes:
            distances["vae_slicing"] = psnr(expected, paint())
        assert {shape[0] for shape in shapes} == {1}

        assert bool(traits.rowwise_blocks) == (family in ROWWISE)
        if family in ROWWISE:
            with forced(sequential_batch={}), input_shapes(traits.rowwise_blocks(), inside=True) as shapes:
                distances["sequential_batch"] = psnr(expected, paint())
            assert {shape[0] for shape in shapes if len(shape) == 3} == {1}
    print(family, ", ".join(f"{name} {distance:.1f} dB" for name, distance in distances.items()))
    assert min(distances.values()) > ROUNDING_DB


def test_blocks_that_stream_in_layers_are_not_compiled(deep, caplog):
    def start(denoiser):
        gc.collect()
        options = {"vram": torch.accelerator.memory_allocated() + 150 * MIB, "size": "64x64"}
        with (
            estimating(lambda request: Activations(denoiser=denoiser)),
            mock.patch.object(torch, "compile", lambda function, **options: function),
            engine(deep, quantization="int8", enforce_eager=False, lowvram=options) as running,
        ):
            plan = running.runner.loaded.plan
            return running.runner.od_config.enforce_eager, plan.budget.card - plan.least_card

    is_eager, room = start(100 * MIB)
    assert not is_eager
    assert start(101 * MIB + room)[0]
    assert "so they stream in parts, and are not compiled" in caplog.text
