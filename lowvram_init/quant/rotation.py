"""The Hadamard rotation that spreads outliers over a group of columns (ComfyUI's "ConvRot").

The matrix is symmetric and its own inverse. So the same call rotates a weight, rotates it back, or rotates an input to
match a weight that stays rotated.
"""

import torch
from torch import Tensor

USUAL_SIZE = 256
SMALLEST_SIZE = 16


def is_size(size: object) -> bool:
    return type(size) is int and size in [4**power for power in range(8)]


def size_for(columns: int) -> int | None:
    """The largest usual size that divides `columns`."""
    return next((size for size in (USUAL_SIZE, 64, SMALLEST_SIZE) if columns % size == 0), None)


def _matrix(size: int, like: Tensor) -> Tensor:
    """Its entries are powers of two, and so exact in every dtype."""
    four = 0.5 - torch.eye(4, dtype=like.dtype, device=like.device).flip(0)
    matrix = four
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return matrix


def rotate(values: Tensor, size: int, step: int = USUAL_SIZE) -> Tensor:
    """Each run of `size` columns, times the matrix.

    Past `step`, the Kronecker product is split into two small matmuls. That is less work, but it rounds twice.
    """
    if size == 1:
        return values
    inner = min(size, step)
    rotated = values.reshape(-1, inner) @ _matrix(inner, values)
    if inner < size:
        rotated = _matrix(size // inner, values) @ rotated.view(-1, size // inner, inner)
    return rotated.view(values.shape)
