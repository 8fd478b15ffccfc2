"""Read off the configs how many pixels and frames a latent stands for, and how many latents make a token."""

import math
from collections.abc import Sequence

from torch import nn

from lowvram_init.model.activation_traits import Geometry


def of_denoiser(denoiser: nn.Module) -> Geometry:
    patch, frames = _setting(denoiser, "patch_size"), _number(denoiser, "patch_size_t")
    if isinstance(patch, Sequence) and patch:
        frames = patch[0] if len(patch) == 3 else frames
        patch = patch[-1]
    return Geometry(
        side=patch if isinstance(patch, int) else 0,
        frames=frames or 1,
        channels=_number(denoiser, "out_channels", "in_channels"),
        is_video=bool(frames) or any(weight.dim() == 5 for weight in denoiser.parameters()),
    )


def of_vae(vae: nn.Module) -> Geometry:
    """A VAE for sound has no side."""
    side = _number(vae, "scale_factor_spatial", "spatial_compression_ratio")
    levels = _setting(vae, "block_out_channels")
    if not side and isinstance(levels, Sequence):
        side = 2 ** (len(levels) - 1)
    frames: float = _number(vae, "scale_factor_temporal", "temporal_compression_ratio")
    if frames and (clip := _number(vae, "clip_length")):  # Each clip is padded to whole latent frames.
        frames = clip / math.ceil(clip / frames)
    return Geometry(side=side, frames=frames, channels=_number(vae, "latent_channels", "z_dim"))


def _setting(module: nn.Module, name: str) -> object:
    """vLLM-Omni's models keep their settings in several ways."""
    for owner in (getattr(module, "config", None), getattr(module, "arch", None)):
        if (value := getattr(owner, name, None)) is not None:
            return value
    return vars(module).get(name)


def _number(module: nn.Module, *names: str) -> int:
    values = (_setting(module, name) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
