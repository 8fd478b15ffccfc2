"""Estimate the card memory that a request needs beside the weights. Pure arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowvram_init.planning.request import PhaseBytes, Request

_PIXELS_PER_ENCODER_TOKEN = 32 * 32
_REMEMBERED_FRAMES = 2  # by a causal convolution of three
_REFERENCE_PIXELS = 1024 * 1024  # pipelines scale each reference image to about this
_PICTURE_PIXEL = 2 * 3 * 4  # two copies in float32, or a tiled decode's overlapping tiles and their joined rows
# Reserved over allocated memory. With room to spare, freed pages stay mapped and the ratio is 1.1 to 1.5. Under a cap
# they are given back, so the estimate takes the low end.
_DENOISER_SLACK = 1.15
_DECODER_SLACK = 1.1
_IDLE_IN_A_MATMUL = 0.3  # of a block's peak, which is in its pointwise steps: a widened layer takes that room first


@dataclass(frozen=True)
class Activations:
    """One request's activations in bytes, in the parts that memory savers can shrink."""

    encoder: int = 0
    denoiser: int = 0  # held through a whole pass
    modulation: int = 0  # and so are the rows for each token's own timestep
    attention: int = 0  # a block's temporaries at their peak, outside its feed-forward layers
    feed_forward: int = 0  # and inside them
    gathered: int = 0  # the part of `attention` that its kernel takes and gives
    cache: int = 0  # the keys and values of the prompt and the references
    decoder: int = 0  # the VAE's feature maps
    pictures: int = 0  # what else the decode holds
    cache_outlives_steps: bool = False
    tokens: int = 1  # in one row of the denoiser's batch
    batch: int = 1  # its rows: images, and guidance branches where those run together
    pixels: int = 1  # of the largest picture that the VAE sees

    @property
    def phases(self) -> PhaseBytes:
        denoise = self.denoiser + self.modulation + max(self.attention, self.feed_forward) + self.cache
        decode = self.decoder + self.pictures + (self.cache if self.cache_outlives_steps else 0)
        return PhaseBytes(self.encoder, denoise, decode)


@dataclass(frozen=True)
class ActivationEstimator:
    """The sizes of a pipeline that decide its activations. Every field is a plain number, so it can be stored.

    A request's size gives its tokens and pixels. Each phase's peak is then a count of the tensors that are alive at
    once, times their size for that many tokens or pixels, times a margin for the allocator.
    """

    dit_width: int = 0  # bytes of one token's hidden state
    dit_widest: int = 0  # and of its widest intermediate
    held_states: float = 3  # how many tensors of those two sizes are alive between blocks, and at a block's peaks
    attention_states: float = 13
    attention_wides: float = 1
    feed_forward_states: float = 6
    feed_forward_wides: float = 4
    modulation_states: float = 0
    gathered_states: float = 4
    token_side: int = 16  # in pixels
    token_frames: float = 4
    joined_tokens: int = 256  # of the prompt, that run through the blocks beside the image's
    batches_guidance: bool = False
    guided_rows: int = 2
    is_usually_guided: bool = True
    cached_token: int = 0  # the keys and values kept for each token of the prompt and the references
    cache_outlives_steps: bool = False
    widened_dit_layer: int = 0  # the reference kernel's copy of the largest quantized layer
    encoder_prompt: int = 0  # an encoder's peak for one prompt, in its feed-forward layers
    encoder_scores: int = 0  # and in its attention
    stacked_prompt: int = 0  # the copies of all its hidden states that the pipeline holds for a prompt
    held_prompt: int = 0  # and what it keeps of them to the end
    encoder_image_token: int = 0  # what each token of a reference adds
    widened_encoder_layer: int = 0
    decoder_pixel: int = 0  # one pixel of the VAE decoder's last feature map
    decoder_maps: float = 14  # its peak in such maps, for each frame that it decodes at once
    decoder_cached_maps: float = 0  # and for each frame that it remembers
    decodes_all_frames: bool = False
    video: bool = False
    usual_video: Sequence[int] = (832, 480, 81)

    def usual_requests(self) -> list[Request]:
        """What to plan for, largest first. The server warms up with the last."""
        if self.video:
            width, height, frames = self.usual_video
            sizes = [(width, height, frames), (832, 480, 33), (512, 512, 1)]
        else:
            sizes = [(1024, 1024, 1), (768, 768, 1), (512, 512, 1)]
        return [Request(*size, guided=self.batches_guidance and self.is_usually_guided) for size in sizes]

    def activations(self, request: Request) -> Activations:
        # A video's reference is one more frame.
        reference = request.width * request.height if self.video else _REFERENCE_PIXELS
        prefix = self.joined_tokens + request.references * reference // self.token_side**2
        latent_frames = 1 + int((request.frames - 1) / self.token_frames)
        tokens = prefix + request.width * request.height * latent_frames // self.token_side**2
        branches = 2 if request.guided else 1
        batch = request.images * (self.guided_rows if request.guided and self.batches_guidance else 1)
        state, wide = batch * tokens * self.dit_width, batch * tokens * self.dit_widest
        attention = self.attention_states * state + self.attention_wides * wide
        feed_forward = self.feed_forward_states * state + self.feed_forward_wides * wide
        # Assumes a backend with no piecewise spans, which gets a boolean for each pair of tokens. Others get no mask.
        mask = batch * tokens**2 if self.cached_token else 0
        widened = max(0, self.widened_dit_layer - _IDLE_IN_A_MATMUL * max(attention, feed_forward))
        # A reference counts half, since a VAE's encoder holds about half of what its decoder does.
        pixels = max(request.width * request.height, reference // 2 if request.references else 0)
        held = request.images * branches * self.held_prompt
        return Activations(
            encoder=max(self._encoder(request), request.images * branches * self.stacked_prompt),
            denoiser=int(self.held_states * state + mask + widened + held),
            modulation=int(self.modulation_states * state),
            attention=int(_DENOISER_SLACK * attention),
            feed_forward=int(_DENOISER_SLACK * feed_forward),
            gathered=int(self.gathered_states * state),
            cache=request.images * branches * prefix * self.cached_token,
            decoder=int(_DECODER_SLACK * request.images * pixels * self.decoder_pixel * self._maps(request.frames)),
            pictures=request.images * request.width * request.height * request.frames * _PICTURE_PIXEL + held,
            cache_outlives_steps=self.cache_outlives_steps,
            tokens=tokens,
            batch=batch,
            pixels=pixels,
        )

    def idle_in_a_matmul(self, request: Request) -> int:
        """What the denoiser's estimate has to spare while a decoded layer is multiplied, even in chunks."""
        activations = self.activations(request)
        return max(0, int(_IDLE_IN_A_MATMUL * activations.attention / activations.batch) - self.widened_dit_layer)

    def _encoder(self, request: Request) -> int:
        """A prompt is encoded once for all its images, and a negative one after it."""
        references = request.references * _REFERENCE_PIXELS // _PIXELS_PER_ENCODER_TOKEN * self.encoder_image_token
        return max(self.encoder_prompt + self.widened_encoder_layer, self.encoder_scores) + references

    def _maps(self, frames: int) -> float:
        at_once = frames if self.decodes_all_frames else min(frames, math.ceil(self.token_frames))
        remembered = min(frames, _REMEMBERED_FRAMES)
        return at_once * self.decoder_maps + remembered * self.decoder_cached_maps
