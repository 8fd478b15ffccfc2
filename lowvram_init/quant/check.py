"""Test kernels on the user's own card, before any of them touches an image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvram_init.errors import UnsupportedError, first_line
from lowvram_init.quant.formats import Format
from lowvram_init.quant.kernels import REFERENCE, Kernel
from lowvram_init.system import device as devices
from lowvram_init.system.log import logger
from lowvram_init.system.shortage import is_shortage

ROWS = (1, 33, 1031)  # libraries switch tile sizes with the row count, and odd counts leave a ragged tile
TOLERANCE = 0.03  # of each output row; rounding alone stays under 0.01
_DISTINCT_ROWS = 61


@dataclass(frozen=True)
class LayerShape:
    out_features: int
    in_features: int
    bias: bool
    dtype: torch.dtype


def _heavy_tailed(format: Format, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Codes and scales of rows with outliers, outlier channels and magnitudes that differ."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    return format.quantize(normal(rows, columns) * (normal(rows, columns) / 2 + normal(columns) / 2).exp())


def sample_layer(format: Format, shape: LayerShape, device: torch.device, seed: int = 0) -> tuple[Tensor, ...]:
    """Codes, scales and a bias. Only a few rows are drawn: drawing a whole layer takes longer than checking it."""
    generator = torch.Generator().manual_seed(seed)
    codes, scales = _heavy_tailed(format, _DISTINCT_ROWS, shape.in_features, generator)
    picks = torch.randint(_DISTINCT_ROWS, (shape.out_features,), generator=generator, device="cpu")
    spread = torch.rand(shape.out_features, 2, generator=generator, dtype=torch.float32, device="cpu")
    scales = scales[picks] * (0.25 + spread[:, :1]) / shape.in_features**0.5
    bias = (4 * spread[:, 1] - 2).to(shape.dtype)
    return codes.to(device).index_select(0, picks.to(device)), scales.to(device), bias.to(device)


def sample_input(format: Format, shape: LayerShape, rows: int, device: torch.device) -> Tensor:
    """An input that the format holds exactly, so that a sound W8A8 kernel equals the reference."""
    generator = torch.Generator().manual_seed(rows)
    codes, scales = _heavy_tailed(format, min(rows, _DISTINCT_ROWS), shape.in_features, generator)
    picks = torch.arange(rows, device="cpu") % len(codes)
    scales = scales[picks] * (0.1 + 2 * torch.rand(rows, 1, generator=generator, dtype=torch.float32, device="cpu"))
    return format.dequantize(codes[picks], scales, shape.dtype).unsqueeze(0).to(device)


@torch.no_grad()
def find_fault(kernel: Kernel, shape: LayerShape, device: torch.device) -> str | None:
    """Why the kernel cannot be trusted with this layer, or None."""
    codes, scales, bias = sample_layer(kernel.format, shape, device)
    for rows in ROWS:
        x = sample_input(kernel.format, shape, rows, device)
        where = f"{rows} x {shape.in_features} by {shape.out_features} x {shape.in_features}"
        try:
            got = kernel.run(x, codes, scales, bias if shape.bias else None)
            if got.shape != (1, rows, shape.out_features) or got.dtype != shape.dtype:
                return f"it gave {got.dtype} of shape {list(got.shape)} for {where}"
            if not got.isfinite().all():
                return f"it gave NaN or infinity for {where}"
        except Exception as error:  # libraries, drivers and compilers raise every type there is
            if is_shortage(error):
                raise  # not the kernel's fault, and passing it over would make pixels depend on free memory
            if not devices.is_usable(device):
                raise UnsupportedError(
                    f"The {kernel.format.name} kernel {kernel.name!r} raised {first_line(error)} for {where}, and the "
                    'card is now unusable in this process. Start again with "kernel": "reference", or another one.'
                ) from error
            return f"it raised {first_line(error)} for {where}"
        expected = REFERENCE[kernel.format].run(x, codes, scales, bias if shape.bias else None)
        size = torch.linalg.vector_norm(expected, dim=-1, dtype=torch.float32)
        miss = torch.linalg.vector_norm(got - expected, dim=-1, dtype=torch.float32)
        worst = float((miss / size.clamp_min(1e-12)).max())
        if not worst <= TOLERANCE:
            return f"it is {worst:.0%} off the reference for {where}"
    return None


def choose_kernels(
    format: Format, kernels: Sequence[Kernel], shapes: Iterable[LayerShape], device: torch.device
) -> dict[LayerShape, Kernel]:
    """The first kernel that takes each shape. One that fails on any shape is used for none."""
    waiting = list(dict.fromkeys(shapes))
    chosen = dict.fromkeys(waiting, REFERENCE[format])
    for kernel in kernels:
        taken = [s for s in waiting if s.out_features % kernel.multiple == s.in_features % kernel.multiple == 0]
        if fault := next(filter(None, (find_fault(kernel, shape, device) for shape in taken)), None):
            logger.warning("Passing over the %s kernel %r: %s.", format.name, kernel.name, fault)
            continue
        chosen.update(dict.fromkeys(taken, kernel))
        waiting = [shape for shape in waiting if shape not in taken]
    return chosen
