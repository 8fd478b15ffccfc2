"""The ways in which CUDA's libraries say that the card is short, as PyTorch 2.13 words them."""

import os
from pathlib import Path

import torch

_TRITON = "Triton Error [CUDA]: out of memory"


def _inductor():
    from torch._inductor.exc import InductorError

    return InductorError(RuntimeError(_TRITON), None)


FORMS = {
    "allocator": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 96.00 MiB."),
    "triton": lambda: RuntimeError(_TRITON),
    "inductor": _inductor,
    "cudnn": lambda: RuntimeError("GET was unable to find an engine to execute this computation"),
    "runtime": lambda: torch.AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"),
    "cublas": lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
}


def raise_if_ordered():
    """A test orders one by writing its name into the server's gauge folder."""
    order = Path(os.environ["SOFTCARD_GAUGES"], "out-of-memory")
    if order.exists():
        form = order.read_text()
        order.unlink()
        raise FORMS[form]()
