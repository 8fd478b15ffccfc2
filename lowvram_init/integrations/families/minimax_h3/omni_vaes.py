"""diffusers' two VAEs behind the methods that vLLM-Omni calls, in place of the release's remote code.

They defer and stream like any other model. The classes keep diffusers' names, by which the family's record knows them.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition
from PIL import Image
from torch import Tensor
from vllm_omni.diffusion.models.minimax_h3.packed_tokens import minimax_h3_patchify_video_latent

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import exported
from lowvram_init.integrations.families.minimax_h3 import release
from lowvram_init.integrations.families.minimax_h3.vae_files import read_video_vae
from lowvram_init.integrations.huggingface.models import build_deferred
from lowvram_init.model.assembly import BuildContext

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STEREO = 2


def _by_channel(values: Any, like: Tensor) -> Tensor:
    return like.new_tensor(values).view(1, -1, *[1] * (like.dim() - 2))


def _denormalized(latents: Tensor, config: Any) -> Tensor:
    return latents * _by_channel(config.latents_std, latents) + _by_channel(config.latents_mean, latents)


class _FromSettings:
    @classmethod
    def from_config(cls, config: object, **settings: Any) -> Any:
        """`build_vae` gives them all. diffusers would warn of each of the release's own keys in the config."""
        return cls(**settings)


class AutoencoderKLMiniMaxH3(_FromSettings, diffusers.AutoencoderKLMiniMaxH3):
    """vLLM-Omni works on normalized latents, and takes those of a reference as rows of patches."""

    chunk_value_range = (0.0, 1.0)

    @property
    def encoder_component(self) -> "AutoencoderKLMiniMaxH3":
        return self

    decoder_component = encoder_component

    def is_distributed_enabled(self) -> bool:
        return False

    def encode_image(self, image: Image.Image) -> Tensor:
        return self._encode_frames(np.array(image.convert("RGB"))[None])[0]

    def encode_video(self, frames: np.ndarray) -> tuple[Tensor, tuple[int, ...]]:
        """`frames` are bytes, with the channels last. Those after the last whole clip are left out."""
        return self._encode_frames(frames[: self._clips_in(frames) * self.config.clip_length + self.frame_overlap])

    def predict_video_latent_shape(self, frames: np.ndarray) -> tuple[int, ...]:
        length = self._clips_in(frames) * self.tokens_chunk_size + self.token_overlap
        return length, *(side // self.spatial_compression_ratio for side in frames.shape[1:3])

    def _clips_in(self, frames: np.ndarray) -> int:
        return int((len(frames) - self.frame_overlap) // self.config.clip_length)

    @torch.inference_mode()
    def _encode_frames(self, frames: np.ndarray) -> tuple[Tensor, tuple[int, ...]]:
        pixels = torch.from_numpy(frames).to(self.device).permute(3, 0, 1, 2)[None]
        latents = encode_vae_condition(self, pixels, _PIXEL_MEAN, _PIXEL_STD)
        return minimax_h3_patchify_video_latent(latents, patch_size=(1, 2, 2)), tuple(latents.shape[2:])

    @torch.inference_mode()
    def decode_with_chunks(self, latents: Tensor, *, on_chunk: Callable[[Tensor], None]) -> None:
        """Gives a clip at a time, in float32 and in `chunk_value_range`."""
        for clip in self._decoded_clips(_denormalized(latents, self.config)):
            frames = clip.float()
            on_chunk((frames * _by_channel(_PIXEL_STD, frames) + _by_channel(_PIXEL_MEAN, frames)).clamp_(0, 1))

    def _decoded_clips(self, latents: Tensor) -> Iterator[Tensor]:
        """The frames that one `decode` of them all would give. That call holds each frame more than twice."""
        step, length = self.tokens_chunk_size, self.config.clip_length
        ending = None
        for start in range(0, latents.shape[2] - self.token_overlap, step):
            frames = self.decode(latents[:, :, start : start + step + self.token_overlap]).sample
            clip = frames[:, :, :length]
            yield clip if ending is None else self._blend(ending, clip, self.frame_overlap, dim=2)
            ending = frames[:, :, length:]
        if ending is not None:
            yield ending

    def decode_latent(self, latents: Tensor) -> Tensor:
        """As bytes, which vLLM-Omni would make of them next."""
        clips: list[Tensor] = []
        self.decode_with_chunks(latents, on_chunk=lambda frames: clips.append(frames.mul_(255).round_().byte()))
        return torch.cat(clips, dim=2)


class AutoencoderKLMiniMaxH3Audio(_FromSettings, diffusers.AutoencoderKLMiniMaxH3Audio):
    """The model is mono, and takes the two channels as a batch."""

    @torch.inference_mode()
    def encode_waveform(self, waveform: Tensor, sample_rate: int) -> tuple[Tensor, int]:
        import torchaudio  # type: ignore[import-untyped]

        channels = torch.atleast_2d(waveform.float())
        channels = torchaudio.functional.resample(channels, int(sample_rate), self.config.sampling_rate)
        stereo = torch.stack(list(itertools.islice(itertools.cycle(channels), _STEREO)))
        latents = self.encode(stereo[:, None].to(self.device)).latent_dist.mode().float().cpu()
        mean, std = (_by_channel(self.config[name], latents) for name in ("latents_mean", "latents_std"))
        return ((latents - mean) / std).transpose(1, 2).flatten(0, 1), latents.shape[2]

    @torch.inference_mode()
    def decode_latent(self, latents: Tensor) -> Tensor:
        waveform: Tensor = self.decode(_denormalized(latents, self.config)).sample
        return waveform.transpose(0, 1).contiguous().float()


def build_vae(context: BuildContext, cls: Any, repository: Repository, subfolder: str) -> Any:
    """From diffusers' folder or the release's. None where the folder has a VAE that only its own code can build."""
    folder, checkpoints = repository.folder / subfolder, context.checkpoints
    config = repository.read_json(folder / "config.json")
    is_replaced = folder in checkpoints.replaced
    is_unknown = "auto_map" in config and "source_safetensors_path" not in config
    if is_unknown and not is_replaced and exported.WEIGHTS not in repository.names(subfolder):
        return None
    settings = release.vae_settings(cls, repository, subfolder)
    subfolder = subfolder if is_replaced else release.vae_weights(repository, subfolder)
    if cls is AutoencoderKLMiniMaxH3:
        checkpoints.readers[repository.folder / subfolder] = lambda tensors: read_video_vae(tensors, settings)
    return build_deferred(context, cls, repository, subfolder, torch.float32, **settings)
