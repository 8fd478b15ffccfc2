"""Blocks in chunks of tokens and decoding in runs of frames, against the models' own code in float32."""

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from forcing import input_shapes
from templates import ltx, wan
from templates.writing import configs

from lowvram_init.integrations import saver_traits

CHUNK, TOKENS = 16, 3 * 4 * 5


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def built(family, tiny, component, **changes):
    config = configs(family, tiny)[component] | changes
    return getattr(diffusers, config["_class_name"]).from_config(config).eval()


def wan_call(timestep):
    dit = built(wan.FAMILY, wan.TINY, "transformer")
    latents, prompt = torch.randn(2, 36, 3, 8, 10), torch.randn(2, 7, 256)
    return dit, dit.blocks, lambda: dit(latents, timestep, prompt, return_dict=False)


def ltx_call(timestep, rope_type="split", **arguments):
    dit = built("ltx-2.3", ltx.TINY["ltx-2.3"], "transformer", rope_type=rope_type)
    inputs = [torch.randn(2, *shape) for shape in ((TOKENS, 128), (9, 128), (7, 256), (7, 128))]
    sigma = torch.tensor([500.0, 700.0])
    arguments |= {"num_frames": 3, "height": 4, "width": 5, "audio_num_frames": 9, "return_dict": False}
    return dit, dit.transformer_blocks, lambda: dit(*inputs, timestep, sigma, sigma, **arguments)


def from_an_image():
    """The first frame's tokens are clean."""
    return torch.tensor([[500.0], [700.0]]) * (torch.arange(TOKENS) >= 20)


CALLS = {
    "wan": lambda: wan_call(torch.tensor([500, 700])),
    "wan with a timestep for each token": lambda: wan_call(from_an_image()),
    "ltx": lambda: ltx_call(torch.tensor([500.0, 700.0])),
    "ltx from an image": lambda: ltx_call(from_an_image()),
    "ltx with interleaved positions": lambda: ltx_call(from_an_image(), "interleaved"),
    "ltx with attention skipped": lambda: ltx_call(from_an_image(), spatio_temporal_guidance_blocks=[1]),
    "ltx with the streams apart": lambda: ltx_call(from_an_image(), isolate_modalities=True),
}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CALLS)
def test_blocks_in_chunks_give_what_whole_ones_do(case):
    dit, blocks, call = CALLS[case]()
    expected = call()
    with saver_traits.token_chunks(dit)(CHUNK), input_shapes(blocks, inside=True) as shapes:
        assert_same(call(), expected)
    assert max(shape[1] for shape in shapes) <= CHUNK
    assert not any("forward" in vars(layer) for layer in dit.modules())


def test_tokens_that_share_a_timestep_share_its_modulation():
    dit, _, call = ltx_call(from_an_image())
    with saver_traits.token_chunks(dit)(CHUNK), input_shapes([dit.time_embed.linear]) as shapes:
        call()
    assert [shape[0] for shape in shapes] == [3]


def test_a_mask_over_pairs_of_tokens_keeps_the_call_whole():
    dit, _, call = ltx_call(from_an_image(), video_self_attention_mask=torch.ones(2, TOKENS, TOKENS).tril())
    expected = call()
    with saver_traits.token_chunks(dit)(CHUNK):
        assert_same(call(), expected)


class Mixing(WanAttnProcessor):
    """It looks across tokens outside the attention kernel."""

    def __call__(self, attn, hidden_states, *others):
        return super().__call__(attn, hidden_states - hidden_states.mean(1, keepdim=True), *others)


class Unseen:
    """As a library's processor would be that has a kernel of its own."""

    __module__ = "diffusers.somewhere"

    def __call__(self, attn, hidden_states, *others):
        return torch.nn.functional.scaled_dot_product_attention(*[hidden_states] * 3)


@pytest.mark.parametrize("processor", [Mixing, Unseen])
def test_a_block_with_another_processor_stays_whole(processor):
    dit, blocks, call = CALLS["wan"]()
    blocks[0].attn1.set_processor(processor())
    expected = call()
    with saver_traits.token_chunks(dit)(CHUNK), input_shapes([block.ffn for block in blocks]) as shapes:
        assert_same(call(), expected)
    assert [shape[1] for shape in shapes] == [TOKENS, 15, 15, 15, 15]


# LTX-2.0 has three levels, with a residual in each upsampler.
VERSION_2_0 = {"decoder_block_out_channels": [16, 32, 64], "decoder_layers_per_block": [1] * 4,
               "upsample_factor": [2] * 3, "upsample_type": ["spatiotemporal"] * 3, "upsample_residual": [True] * 3,
               "decoder_spatial_padding_mode": "reflect"}  # fmt: skip


@pytest.mark.parametrize(
    ("latent_frames", "run", "changes"), [(1, 8, {}), (2, 8, {}), (9, 8, {}), (9, 32, {}), (7, 16, VERSION_2_0)]
)
def test_runs_of_frames_give_what_one_decode_does(latent_frames, run, changes):
    vae, latents = built("ltx-2.3", ltx.TINY["ltx-2.3"], "vae", **changes), torch.randn(2, 128, latent_frames, 2, 3)
    expected = vae.decode(latents).sample
    with saver_traits.frame_runs(vae)(run), input_shapes([vae.decoder.conv_out]) as shapes:
        assert_same(vae.decode(latents).sample, expected)
    assert max(shape[2] for shape in shapes) <= run + 2


def test_runs_of_frames_go_to_the_host_where_their_tiles_are_joined(card):
    vae = built("ltx-2.3", ltx.TINY["ltx-2.3"], "vae").to(card)
    latents = torch.randn(1, 128, 4, 2, 6).to(card)
    vars(vae).update(saver_traits.tiling(vae)[128])
    expected = vae.decode(latents).sample
    with saver_traits.frame_runs(vae)(8):
        assert_same(vae.decode(latents).sample, expected.cpu())


@pytest.mark.parametrize(
    "changes", [{"decoder_causal": True}, {"timestep_conditioning": True}, {"decoder_inject_noise": True}]
)
def test_a_decoder_that_sees_more_than_a_frames_neighbours_has_no_runs(changes):
    assert saver_traits.frame_runs(built("ltx-2.3", ltx.TINY["ltx-2.3"], "vae", **changes)) is None
