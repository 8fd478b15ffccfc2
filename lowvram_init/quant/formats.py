"""The stored layout: `[out, in]` 8-bit codes and one float32 scale per row.

FP8 bits live in an int8 tensor too: T5 casts its activations to its weight's dtype unless that is int8.
"""

from dataclasses import dataclass

import torch

SMALLEST_SCALE = 1e-30  # under a row of zeros; its reciprocal is still finite


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    limit: float  # a row's largest magnitude, in steps of its scale

    def scales(self, rows: torch.Tensor) -> torch.Tensor:
        """NaN or infinite exactly where the row holds such a value."""
        largest = torch.maximum(rows.amax(-1, keepdim=True), rows.amin(-1, keepdim=True).neg()).float()
        # A tensor as divisor: CUDA would multiply by a number's reciprocal, and differ from the CPU.
        return (largest / torch.full_like(largest, self.limit)).clamp_min(SMALLEST_SCALE)

    def encode_(self, rows: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
        """Write the codes of float32 `rows`, which serve as scratch."""
        if self.dtype == torch.int8:
            codes.copy_(rows.mul_(scales.reciprocal()).round_().clamp_(-128, 127))
        else:
            codes.view(self.dtype).copy_(rows.div_(scales))

    def quantize(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = self.scales(rows)
        if self.dtype == torch.int8:
            return (rows * scales.reciprocal()).round_().clamp_(-128, 127).to(torch.int8), scales
        return (rows / scales).to(self.dtype).view(torch.int8), scales

    def dequantize(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # Every code is exact in 16 bits, and the float32 scale makes the product round only once.
        return codes.view(self.dtype).to(dtype).mul_(scales)


INT8 = Format("int8", torch.int8, 127.5)
FP8 = Format("fp8", torch.float8_e4m3fn, 448.0)
FORMATS = {"int8": INT8, "fp8": FP8}
