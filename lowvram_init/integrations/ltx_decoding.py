"""Decode a video in runs of frames, with a decoder that would otherwise hold every frame's feature maps: LTX-2's."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.system.patching import shadowed

_TIME = 2  # Videos are [batch, channels, frames, height, width].


def can_decode_in_runs(vae: nn.Module) -> bool:
    """Whether each frame of each layer depends on its neighbours alone, and on no timestep or noise."""
    decoder = getattr(vae, "decoder", None)
    if not isinstance(decoder, nn.Module) or type(decoder).__name__ != "LTX2VideoDecoder3d":
        return False
    is_noisy = any(getattr(layer, "per_channel_scale1", None) is not None for layer in decoder.modules())
    return not is_noisy and not decoder.is_causal and decoder.time_embedder is None and decoder.patch_size_t == 1


def in_runs(vae: Any, frames: int) -> contextlib.AbstractContextManager[None]:
    """The decoder then gives its video on the host, where the VAE also joins any tiles."""
    whole, latent_frames = vae.decoder.forward, max(1, frames // vae.temporal_compression_ratio)

    def forward(hidden_states: Tensor, temb: Tensor | None = None, causal: bool | None = None) -> Tensor:
        if causal:
            return whole(hidden_states, temb, causal)
        runs = _decoded(_stages(vae.decoder), hidden_states.split(latent_frames, _TIME))
        return _joined_on_host(runs, 1 + (hidden_states.shape[_TIME] - 1) * vae.temporal_compression_ratio)

    return shadowed(vae.decoder, "forward", torch.compiler.disable(forward))


class _Stage:
    """A part of the decoder, which takes a video's frames as they arrive.

    Its output for a frame depends on the `reach` frames on either side. So it keeps that many from before, and holds
    that many back until the next ones come. The layers pad whatever they are given, and the frames that this padding
    has touched are cut off, except at the video's true ends. A stage that makes `stride` frames of each makes only one
    of the very first.
    """

    def __init__(self, layers: Callable[[Tensor], Tensor], reach: int, stride: int = 1) -> None:
        self._layers, self._reach, self._stride = layers, reach, stride
        self._kept: Tensor | None = None
        self._done = 0  # The output of this many of the kept frames has been given.

    def take(self, run: Tensor | None) -> Tensor | None:
        """The output that `run` completes, if any. None is the end of the video."""
        parts = [part for part in (self._kept, run) if part is not None]
        frames = self._kept = torch.cat(parts, _TIME)
        start, end = self._done, frames.shape[_TIME] - (0 if run is None else self._reach)
        if end <= start:
            return None
        first_kept = max(0, end - self._reach)
        self._kept = None if run is None else frames[:, :, first_kept:].clone()
        self._done = end - first_kept
        return self._layers(frames)[:, :, self._output_frames(start) : self._output_frames(end)]

    def _output_frames(self, frames: int) -> int:
        return max(0, 1 + (frames - 1) * self._stride)


def _stages(decoder: Any) -> list[_Stage]:
    def stage(layer: nn.Module, convolutions: int, stride: int = 1) -> _Stage:
        return _Stage(functools.partial(layer, causal=False), convolutions, stride)

    stages = [stage(decoder.conv_in, 1), *(stage(resnet, 2) for resnet in decoder.mid_block.resnets)]
    for block in decoder.up_blocks:
        if block.conv_in is not None:
            stages.append(stage(block.conv_in, 2))
        stages += [stage(upsampler, 1, upsampler.stride[0]) for upsampler in block.upsamplers or ()]
        stages += [stage(resnet, 2) for resnet in block.resnets]
    return [*stages, _Stage(functools.partial(_pixels, decoder), 1)]


def _pixels(decoder: Any, features: Tensor) -> Tensor:
    patches = decoder.conv_out(decoder.conv_act(decoder.norm_out(features)), causal=False)
    # The channels go by colour, then by a patch's column, and then by its row.
    patches = patches.unflatten(1, (-1, decoder.patch_size, decoder.patch_size))
    return patches.permute(0, 1, 4, 5, 3, 6, 2).flatten(5, 6).flatten(3, 4)


def _decoded(stages: Sequence[_Stage], runs: Sequence[Tensor]) -> Iterator[Tensor | None]:
    for run in runs:
        yield _through(stages, run)
    for index, stage in enumerate(stages):
        held_back = stage.take(None)
        # Later stages multiply the frames, so these go on one by one.
        for frame in () if held_back is None else held_back.split(1, _TIME):
            yield _through(stages[index + 1 :], frame)


def _through(stages: Sequence[_Stage], run: Tensor | None) -> Tensor | None:
    for stage in stages:
        if run is not None:
            run = stage.take(run)
    return run


def _joined_on_host(runs: Iterator[Tensor | None], frames: int) -> Tensor:
    found = (run for run in runs if run is not None)
    first = next(found)
    video = torch.empty((*first.shape[:_TIME], frames, *first.shape[_TIME + 1 :]), dtype=first.dtype, device="cpu")
    end = first.shape[_TIME]
    video[:, :, :end] = first
    for run in found:
        start, end = end, end + run.shape[_TIME]
        video[:, :, start:end] = run
    return video
