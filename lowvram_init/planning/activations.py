"""Estimate the card memory that a request needs beside the weights. Pure arithmetic."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowvram_init.errors import OptionError
from lowvram_init.planning.savers import Saver

_PIXELS_PER_TOKEN = 16 * 16
_FRAMES_PER_TOKEN = 4
_PROMPT_TOKENS = 256
_REFERENCE_PIXELS = 1024 * 1024  # pipelines scale each reference image to about this
# A VAE decoder's peak, in tensors the size of its last feature map. The one measured takes 13 with an unfused norm, and
# as many on CUDA: 10 with its fused norm, and 3 for a workspace that holds a convolution's input and output.
_DECODER_MAPS = 14


@dataclass(frozen=True)
class Request:
    """What decides a request's activations."""

    width: int
    height: int
    frames: int = 1
    references: int = 0
    images: int = 1
    guided: bool = False  # a second, negative branch runs in each step

    def __str__(self) -> str:
        text = f"{self.width}x{self.height}" + (f"x{self.frames}" if self.frames > 1 else "")
        text += f" with {self.references} reference images" if self.references else ""
        return text if self.images == 1 else f"{self.images} images of {text}"

    @classmethod
    def parse(cls, value: object) -> Request:
        match = re.fullmatch(r"([1-9]\d{1,4})x([1-9]\d{1,4})(?:x([1-9]\d{0,4}))?", "".join(str(value).lower().split()))
        if not match:
            raise OptionError(f"size={value!r} must be WIDTHxHEIGHT, or WIDTHxHEIGHTxFRAMES, as in 1024x1024.")
        return cls(int(match[1]), int(match[2]), int(match[3] or 1))


class PhaseBytes(NamedTuple):
    """What one image needs in each phase of a request."""

    encode: int
    denoise: int
    decode: int


@dataclass(frozen=True)
class ActivationEstimator:
    """The sizes of a pipeline that decide its activations. All but the flag are bytes."""

    dit_token: int = 0  # the live activations of one token inside a block
    cached_token: int = 0  # the keys and values kept for each token of the prompt and the references
    encoder_token: int = 0
    widened_layer: int = 0  # the reference kernel's copy of the largest quantized layer
    decoder_pixel: int = 0  # one pixel of the VAE decoder's last feature map
    video: bool = False

    def usual_requests(self) -> list[Request]:
        """What to plan for, largest first. The server warms up with the last."""
        if self.video:
            return [Request(832, 480, 81), Request(832, 480, 33), Request(512, 512)]
        return [Request(1024, 1024), Request(768, 768), Request(512, 512)]

    def activation_bytes(self, request: Request, savers: Sequence[Saver] = ()) -> int:
        prefix, tokens = self._tokens(request)
        mask = 2 * tokens**2 if self.cached_token else 0  # such models attend through a dense mask
        encode = (_PROMPT_TOKENS + prefix // 4) * self.encoder_token
        needs = PhaseBytes(encode, self._denoise(request) + mask, self.decode_bytes(request))
        return request.images * max(self._with(savers, needs, request)) + self.widened_layer

    def least_activation_bytes(self, request: Request, savers: Sequence[Saver]) -> int:
        """A bound that is safely under the truth, for refusing a request without trying it."""
        return request.images * self._with(savers, PhaseBytes(0, self._denoise(request), 0), request).denoise // 4

    def first_within(
        self, most: int, request: Request, ladder: Sequence[tuple[Saver, ...]]
    ) -> tuple[tuple[Saver, ...], int]:
        """The first set of savers with which the request fits, or else the one that comes nearest, and its need."""
        needs = {savers: self.activation_bytes(request, savers) for savers in ladder}
        savers = min(needs, key=lambda savers: max(needs[savers], most))
        return savers, needs[savers]

    def decode_bytes(self, request: Request, most_pixels: int | None = None) -> int:
        pixels = max(request.width * request.height, _REFERENCE_PIXELS if request.references else 0)
        pixels = min(pixels, most_pixels or pixels) * min(request.frames, _FRAMES_PER_TOKEN)
        pictures = request.width * request.height * request.frames * 32
        return pixels * self.decoder_pixel * _DECODER_MAPS + pictures

    def _with(self, savers: Sequence[Saver], needs: PhaseBytes, request: Request) -> PhaseBytes:
        for saver in savers:
            needs = saver.reduced(needs, request, self)
        return needs

    def _tokens(self, request: Request) -> tuple[int, int]:
        prefix = _PROMPT_TOKENS + request.references * _REFERENCE_PIXELS // _PIXELS_PER_TOKEN
        latent_frames = 1 + (request.frames - 1) // _FRAMES_PER_TOKEN
        return prefix, prefix + request.width * request.height * latent_frames // _PIXELS_PER_TOKEN

    def _denoise(self, request: Request) -> int:
        prefix, tokens = self._tokens(request)
        return tokens * self.dit_token + prefix * self.cached_token * (2 if request.guided else 1)
