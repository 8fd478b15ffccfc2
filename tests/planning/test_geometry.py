"""A request's tokens, from the configs of the published pipelines."""

import diffusers
import pytest
from accelerate import init_empty_weights
from templates.writing import configs

from lowvram_init.integrations import latent_geometry
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.estimator import with_geometry
from lowvram_init.planning.request import Request

PICTURE = Request(1024, 1024)


def tokens(denoiser, vae, request):
    estimator = ActivationEstimator(joined_tokens=0)
    estimator = with_geometry(estimator, latent_geometry.of_denoiser(denoiser), latent_geometry.of_vae(vae))
    assert estimator.video == (request.frames > 1)
    return estimator.activations(request).tokens


def built(config):
    shallow = {name: 1 for name in config if name.endswith(("num_layers", "num_single_layers", "n_layers"))}
    with init_empty_weights():
        return getattr(diffusers, config["_class_name"]).from_config(config | shallow)


@pytest.mark.parametrize(
    ("shapes", "asked", "expected"),
    [
        ("ltx-2.3", Request(1280, 704, 121), 40 * 22 * 16),
        ("minimax-h3", Request(864, 480, 124), 27 * 15 * 37),
        ("wan2.2-i2v-a14b", Request(640, 640, 81), 40 * 40 * 21),
        ("flux.1-dev", PICTURE, 64 * 64),
        ("flux.2-klein-4b", PICTURE, 64 * 64),
        ("qwen-image-20b", PICTURE, 64 * 64),
        ("z-image-turbo", PICTURE, 64 * 64),
    ],
)
def test_a_familys_tokens(shapes, asked, expected):
    published = configs(shapes)
    assert tokens(built(published["transformer"]), built(published["vae"]), asked) == expected


@pytest.mark.parametrize(
    ("denoiser", "vae", "asked", "expected"),
    [
        ({"_class_name": "SanaTransformer2DModel", "num_layers": 1}, "AutoencoderDC", PICTURE, 32 * 32),
        ({"_class_name": "LTXVideoTransformer3DModel", "num_layers": 1},
         "AutoencoderKLLTXVideo", Request(768, 512, 97), 24 * 16 * 13),
        ({"_class_name": "HunyuanVideoTransformer3DModel", "num_layers": 1, "num_single_layers": 1},
         "AutoencoderKLHunyuanVideo", Request(512, 320, 61), 32 * 20 * 16),
    ],
)  # fmt: skip
def test_a_pipeline_with_no_record_has_its_own_geometry_too(denoiser, vae, asked, expected):
    assert tokens(built(denoiser), built({"_class_name": vae}), asked) == expected
