"""Tell a quantized image from noise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from lowvram_init.errors import UnsupportedError

LEAST_PSNR = 15.0  # reported collapses are at 7 to 9 dB, and sound 8-bit images above 30
_IDENTICAL = 100.0  # JSON has no infinity
_MOST_OPACITY_LOST = 0.1
_FLAT = 2.0  # a standard deviation, in 8-bit levels


def first_picture(output: Any) -> Image.Image:
    """The first image of a batch, or the first frame of a video."""
    while isinstance(output, list | tuple) and output:
        output = output[0]
    if isinstance(output, Image.Image):
        return output
    array = np.asarray(output.float().cpu() if hasattr(output, "cpu") else output)
    if array.ndim < 3:
        raise UnsupportedError("This pipeline makes no images or video, so verify has nothing to compare.")
    if array.shape[-1] not in (3, 4):  # channels come first, before any frames
        array = np.moveaxis(array, next(i for i, size in enumerate(array.shape) if size in (3, 4)), -1)
    array = array.reshape(-1, *array.shape[-3:])[0]
    levels = array if array.dtype == np.uint8 else (np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(levels)


def psnr(one: Image.Image, other: Image.Image) -> float:
    mode = "RGBA" if "A" in one.mode + other.mode else "RGB"
    a, b = (np.asarray(image.convert(mode), dtype=np.float64) for image in (one, other))
    error = float(np.mean((a - b) ** 2))
    return min(_IDENTICAL, 10 * math.log10(255**2 / error)) if error else _IDENTICAL


def _opaque_fraction(image: Image.Image) -> float:
    return float(np.mean(np.asarray(image.convert("RGBA"))[..., 3] >= 128))


def _contrast(image: Image.Image) -> float:
    return float(np.asarray(image.convert("RGB"), dtype=np.float64).std(axis=(0, 1)).mean())


@dataclass
class Comparison:
    """A quantized image against the original."""

    psnr_db: float
    opaque_fraction: float
    reference_opaque_fraction: float
    contrast: float  # the standard deviation of the pixels: near zero is flat
    reference_contrast: float
    non_finite: int
    faults: list[str]

    def __str__(self) -> str:
        return (
            f"PSNR        {self.psnr_db:.1f} dB\n"
            f"opaque      {self.opaque_fraction:.0%} (original: {self.reference_opaque_fraction:.0%})\n"
            f"contrast    {self.contrast:.1f} (original: {self.reference_contrast:.1f}; under {_FLAT:.0f} is flat)\n"
            f"non-finite  {self.non_finite} values"
        )


def compare(reference: Image.Image, image: Image.Image, non_finite: int) -> Comparison:
    opaque, contrast = (_opaque_fraction(image), _opaque_fraction(reference)), (_contrast(image), _contrast(reference))
    decibels = psnr(reference, image)
    faults = {
        f"the PSNR is under {LEAST_PSNR:.0f} dB": decibels < LEAST_PSNR,
        "the image has turned transparent": opaque[0] < opaque[1] - _MOST_OPACITY_LOST,
        "the image is flat": contrast[0] < max(_FLAT, contrast[1] / 4),
        "there were NaN or infinite values": non_finite > 0,
    }
    return Comparison(decibels, *opaque, *contrast, non_finite, [fault for fault, found in faults.items() if found])


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    both = Image.new("RGBA", (left.width + right.width, max(left.height, right.height)))
    both.paste(left.convert("RGBA"), (0, 0))
    both.paste(right.convert("RGBA"), (left.width, 0))
    return both
