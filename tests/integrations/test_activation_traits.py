"""What the estimate reads off a pipeline, and off a call of it."""

import diffusers
import pytest
import torch

from lowvram_init import load_pipeline
from lowvram_init.integrations.request_sizes import read_request
from lowvram_init.planning.request import Request

pytestmark = pytest.mark.long
BATCHED, UNBATCHED = Request(64, 64, guided=True), Request(64, 64)


def estimator(pipeline):
    return pipeline._lowvram.requests.estimator


@pytest.mark.parametrize("size", [None, "64x64"])
@pytest.mark.parametrize(("family", "batched"), [("sdxl", True), ("sd3", True), ("z-image", True), ("flux", False)])
def test_the_plan_counts_both_branches_where_they_share_a_batch(family, batched, size, families, card):
    assert load_pipeline(families[family], size=size)._lowvram.plan.request.guided is batched


def test_a_unet_is_sized_by_its_first_feature_map(families, card):
    pipeline = load_pipeline(families["sdxl"], dtype=torch.bfloat16)
    seen = []
    pipeline.unet.conv_in.register_forward_hook(lambda layer, args, output: seen.append(output.nbytes))
    pipeline("a fox", width=64, height=64, num_inference_steps=1)
    activations = estimator(pipeline).activations(BATCHED)
    assert seen == [activations.batch * activations.tokens * estimator(pipeline).dit_width]


def test_a_vae_that_is_upcast_counts_in_float32(families, card):
    half, brain = (estimator(load_pipeline(families["sdxl"], dtype=dtype)) for dtype in (torch.float16, torch.bfloat16))
    assert half.decoder_pixel == 2 * brain.decoder_pixel


def test_an_unknown_family_gets_the_cautious_counts(families, card):
    unknown, known = (estimator(load_pipeline(families[family])) for family in ("ernie", "flux"))
    assert unknown.attention_states > known.attention_states
    assert unknown.activations(UNBATCHED).phases.denoise > 0


@pytest.mark.parametrize(
    ("arguments", "usual", "guided"),
    [
        ({"guidance_scale": 5.0}, BATCHED, True),
        ({"guidance_scale": 1.0, "negative_prompt": "blur"}, BATCHED, False),
        ({"guidance_scale": None}, BATCHED, True),
        ({"guidance_scale": 3.5}, UNBATCHED, False),
        ({"negative_prompt": "blur", "true_cfg_scale": 4.0}, UNBATCHED, True),
        ({"negative_prompt": "blur", "true_cfg_scale": 1.0}, UNBATCHED, False),
    ],
)
def test_guidance_is_read_off_the_call(arguments, usual, guided):
    assert read_request(arguments, usual).guided is guided


def test_z_image_guides_at_any_scale_above_zero():
    pipeline = object.__new__(diffusers.ZImagePipeline)
    assert [read_request({"guidance_scale": scale}, BATCHED, pipeline).guided for scale in (0.0, 1.0)] == [False, True]
