"""Test kernels on the user's own card, before any of them touches an image."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lowvram_init.errors import UnsupportedError, first_line
from lowvram_init.quant.formats import INT8, Format
from lowvram_init.quant.kernels.base import Kernel, LayerShape
from lowvram_init.quant.kernels.reference import reference
from lowvram_init.system import device as devices
from lowvram_init.system.log import logger
from lowvram_init.system.shortage import is_shortage

ROWS = (1, 33, 1031)  # libraries switch tile sizes with the row count, and odd counts leave a ragged tile
TOLERANCE = 0.03  # of each output row; rounding alone stays under 0.01
_DISTINCT_ROWS = 61


def _sample_rows(format: Format, rows: int, columns: int, gain: float, seed: int, device: torch.device) -> list[Tensor]:
    """Rows with outliers, outlier channels and magnitudes that differ. Drawing them all takes longer than the check."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    count = min(rows, _DISTINCT_ROWS)
    tensors = format.quantize(gain * normal(count, columns) * (normal(count, columns) / 2 + normal(columns) / 2).exp())
    picks = torch.randint(count, (rows,), generator=generator, device="cpu").to(device)
    spread = (0.25 + torch.rand(rows, 1, generator=generator, dtype=torch.float32, device="cpu")).to(device)
    picked = (tensor.to(device).index_select(0, picks) for tensor in tensors)
    return [t * spread if spec.per_row else t for t, spec in zip(picked, format.tensors(rows, columns), strict=True)]


def sample_layer(format: Format, shape: LayerShape, device: torch.device, seed: int = 0) -> tuple[list[Tensor], Tensor]:
    """The format's tensors, and a bias."""
    tensors = _sample_rows(format, shape.out_features, shape.in_features, shape.in_features**-0.5, seed, device)
    generator = torch.Generator().manual_seed(seed)
    bias = 4 * torch.rand(shape.out_features, generator=generator, dtype=torch.float32, device="cpu") - 2
    return tensors, bias.to(device, shape.dtype)


def sample_input(kernel: Kernel, shape: LayerShape, rows: int, device: torch.device) -> Tensor:
    """An input that the activations' format holds exactly, so that a sound W8A8 kernel equals the reference."""
    format = kernel.activations or INT8
    tensors = _sample_rows(format, rows, shape.in_features, 1, rows, devices.CPU)
    return format.decode(tensors, shape.dtype).unsqueeze(0).to(device)


@torch.no_grad()
def find_fault(kernel: Kernel, shape: LayerShape, device: torch.device) -> str | None:
    """Why the kernel cannot be trusted with this layer, or None."""
    tensors, bias = sample_layer(kernel.format, shape, device)
    for rows in ROWS:
        x = sample_input(kernel, shape, rows, device)
        where = f"{rows} x {shape.in_features} by {shape.out_features} x {shape.in_features}"
        try:
            got = kernel.run(x, tensors, bias if shape.bias else None)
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
        expected = reference(kernel.format).run(x, tensors, bias if shape.bias else None)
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
    chosen = dict.fromkeys(waiting, reference(format))
    for kernel in kernels:
        verdicts = {shape: kernel.can_implement(shape) for shape in waiting}
        taken = [shape for shape, (can, _) in verdicts.items() if can]
        for _, reason in verdicts.values():
            if reason:
                logger.debug("The %s kernel %r leaves a layer to another: %s.", format.name, kernel.name, reason)
        if fault := next(filter(None, (find_fault(kernel, shape, device) for shape in taken)), None):
            logger.warning("Passing over the %s kernel %r: %s.", format.name, kernel.name, fault)
            continue
        chosen.update(dict.fromkeys(taken, kernel))
        waiting = [shape for shape in waiting if shape not in taken]
    return chosen
