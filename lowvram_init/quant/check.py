"""Test kernels on the user's own card, before any of them touches an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.errors import UnsupportedError, first_line
from lowvram_init.quant.formats import INT8, Format
from lowvram_init.quant.kernels import Kernel, LayerShape
from lowvram_init.quant.rotation import rotate
from lowvram_init.system import device as devices
from lowvram_init.system.out_of_memory import is_out_of_memory

ROWS = (1, 33, 1031)  # libraries switch tile sizes with the row count, and odd counts leave a ragged tile
TOLERANCE = 0.03  # of each output row; rounding alone stays under 0.01
_DISTINCT_ROWS = 61


class Sample:
    """A random layer in any format, and inputs for it. A few rows are drawn and repeated, since drawing is slow."""

    def __init__(self, kernel: Kernel, shape: LayerShape, device: torch.device, seed: int = 0) -> None:
        self._kernel, self._shape, self._device = kernel, shape, device
        self._generator = torch.Generator().manual_seed(seed)
        rows = self._weight_rows(kernel.format)
        size = kernel.format.decode(rows, torch.float32).norm(dim=1).mean()
        # Outputs are then near the bias in size. A power of two keeps the inputs exact.
        self._gain = float(2 ** -size.log2().round())
        self.tensors = self._repeated(rows, shape.out_features)
        bias = 4 * torch.rand(shape.out_features, generator=self._generator, dtype=torch.float32, device="cpu") - 2
        self.bias = bias.to(device, shape.dtype) if shape.bias else None

    def input(self, rows: int) -> Tensor:
        """Values that the activations' format holds exactly, so that a sound W8A8 kernel equals the reference."""
        format = self._kernel.activations or INT8
        exact = format.decode(format.quantize(self._heavy_tailed()), torch.float32)
        distinct = rotate(exact * self._gain, self._kernel.format.rotation).to(self._shape.dtype)
        return self._repeated([distinct], rows)[0].unsqueeze(0)

    def _weight_rows(self, format: Format) -> list[Tensor]:
        columns = self._shape.in_features
        if format.can_encode:
            tensors = list(format.quantize(self._heavy_tailed() * columns**-0.5))
        else:
            tensors = format.random_tensors(_DISTINCT_ROWS, columns, self._generator)
        for tensor, spec in zip(tensors, format.tensors(_DISTINCT_ROWS, columns), strict=True):
            if spec.per_row and self._shape.one_scale:
                tensor.fill_(float(tensor.mean()))
        return tensors

    def _heavy_tailed(self) -> Tensor:
        """Rows with outliers, outlier channels and magnitudes that differ."""

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

        rows, columns = _DISTINCT_ROWS, self._shape.in_features
        return normal(rows, columns) * ((normal(rows, columns) + normal(columns) + normal(rows, 1)) / 2).exp()

    def _repeated(self, tensors: list[Tensor], rows: int) -> list[Tensor]:
        picks = torch.randint(_DISTINCT_ROWS, (rows,), generator=self._generator, device="cpu").to(self._device)
        return [tensor.to(self._device).index_select(0, picks) for tensor in tensors]


@torch.no_grad()
def find_fault(kernel: Kernel, shape: LayerShape, device: torch.device) -> str | None:
    """Why the kernel cannot be trusted with this layer, or None."""
    sample = Sample(kernel, shape, device)
    for rows in ROWS:
        x = sample.input(rows)
        where = f"{rows} x {shape.in_features} by {shape.out_features} x {shape.in_features}"
        try:
            got = kernel.run(x, sample.tensors, sample.bias)
            if got.shape != (1, rows, shape.out_features) or got.dtype != shape.dtype:
                return f"it gave {got.dtype} of shape {list(got.shape)} for {where}"
            if not got.isfinite().all():
                return f"it gave NaN or infinity for {where}"
        except Exception as error:  # libraries, drivers and compilers raise every type there is
            if is_out_of_memory(error):
                raise  # not the kernel's fault, and passing it over would make pixels depend on free memory
            if not devices.is_usable(device):
                raise UnsupportedError(
                    f"The {kernel.format.name} kernel {kernel.label!r} raised {first_line(error)} for {where}, and the "
                    'card is now unusable in this process. Start again with "kernel": "reference", or another one.'
                ) from error
            return f"it raised {first_line(error)} for {where}"
        expected = F.linear(x, kernel.format.decode_layer(sample.tensors, shape.in_features, shape.dtype), sample.bias)
        size = torch.linalg.vector_norm(expected, dim=-1, dtype=torch.float32)
        miss = torch.linalg.vector_norm(got - expected, dim=-1, dtype=torch.float32)
        worst = float((miss / size.clamp_min(1e-12)).max())
        if not worst <= TOLERANCE:
            return f"it is {worst:.0%} off the reference for {where}"
    return None
