"""Tiles of each size, in each kind of VAE."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from forcing import input_shapes, psnr

from lowvram_init.integrations import saver_traits
from lowvram_init.model.model import Traits
from lowvram_init.offload.savers.memory_saver import Workspace
from lowvram_init.offload.savers.vae_tiling import VaeTiling

PLAIN = {"block_out_channels": [4] * 4, "norm_num_groups": 2, "layers_per_block": 1, "latent_channels": 4}
BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
LTX = {"block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4, "layers_per_block": [1] * 5,
       "decoder_layers_per_block": [1] * 5, "latent_channels": 4}  # fmt: skip
# The VAE, the shape of its latents before their height and width, and the pixels to a latent's side.
VAES = {
    "flux": (lambda: diffusers.AutoencoderKL(**PLAIN, **BLOCKS, sample_size=1024), (1, 4), 8),
    "flux2": (lambda: diffusers.AutoencoderKLFlux2(**PLAIN, sample_size=256), (1, 4), 8),
    "qwen-image": (lambda: diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1), (1, 16, 1), 8),
    "wan": (lambda: diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1), (1, 16, 1), 8),
    "ltx": (lambda: diffusers.AutoencoderKLLTXVideo(**LTX), (1, 4, 2), 32),
}


def tilings(vae):
    """Each strength of the saver, and its workspace."""
    components = [SimpleNamespace(module=vae, traits=Traits(tiling=saver_traits.tiling(vae)))]
    return VaeTiling.for_model(SimpleNamespace(components=components)), Workspace(components, None)


def settings(vae):
    return {name: value for name, value in vars(vae).items() if name.startswith(("use_", "tile_"))}


@torch.no_grad()
def decode(vae, latents):
    return (vae.decode(latents).sample / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize("kind", VAES)
def test_each_size_of_tile_gives_a_close_image_and_leaves_the_vae_as_it_was(kind):
    make, lead, scale = VAES[kind]
    torch.manual_seed(0)
    vae, latents = make().eval(), torch.randn(*lead, 64 // scale, 544 // scale)
    (savers, workspace), before, expected = tilings(vae), settings(vae), decode(vae, latents)
    assert [saver.side for saver in savers][-2:] == [256, 128]
    for saver in savers:
        with saver.applied(workspace), input_shapes([vae.decoder]) as shapes:
            found = decode(vae, latents)
        assert max(shape[-1] for shape in shapes) * scale == saver.side
        assert settings(vae) == before
        distance, shifted = psnr(expected, found), psnr(expected, found.roll(scale, -1))
        print(f"{kind}, {saver.side}: {distance:.1f} dB, and {shifted:.1f} dB a latent to the side")
        assert distance > shifted + 3, "random weights see far, so only a tile out of place can be told"


def test_a_video_is_decoded_in_tiles_of_time():
    torch.manual_seed(0)
    vae, latents = diffusers.AutoencoderKLLTXVideo(**LTX).eval(), torch.randn(1, 4, 6, 2, 2)
    for layer in vae.decoder.modules():
        if isinstance(layer, torch.nn.Conv3d) and layer.kernel_size[0] == 3:
            layer.weight.data[:, :, ::2] = 0  # random weights would see further in time than a tile reaches
    (savers, workspace), expected = tilings(vae), decode(vae, latents)
    with savers[0].applied(workspace), input_shapes([vae.decoder]) as shapes:
        found = decode(vae, latents)
    assert max(shape[2] for shape in shapes) == 3
    assert not vae.use_framewise_decoding
    assert found.shape == expected.shape
    # After the first tile, diffusers places each frame one later than its plain decode does.
    assert psnr(expected[:, :, :9], found[:, :, :9]) > 50
    assert psnr(expected[:, :, 16:-1], found[:, :, 17:]) > 50 > psnr(expected[:, :, 8:-9], found[:, :, 17:])
