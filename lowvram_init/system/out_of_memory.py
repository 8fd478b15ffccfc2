"""Tell "the card is out of memory" from other errors, whichever library said it and whatever wrapped it."""

import contextlib
import re
from collections.abc import Iterator

import torch

from lowvram_init.errors import LowVramError

_SIGNS = re.compile(
    r"CUDA( driver)?( error|\])?:? out of memory"  # the runtime, the driver and Triton
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|unable to find (an engine|a valid cuDNN algorithm)",  # cuDNN, when it gets a workspace for none
    re.IGNORECASE,
)


def find_out_of_memory(error: BaseException) -> BaseException | None:
    """The innermost error, `error` or one that it wraps, which says that the card is out of memory."""
    found, seen = None, set()
    current: BaseException | None = error
    # Our own errors have already been through this.
    while isinstance(current, Exception) and not isinstance(current, LowVramError) and id(current) not in seen:
        seen.add(id(current))
        if isinstance(current, torch.OutOfMemoryError) or _SIGNS.search(str(current)):
            found = current
        # torch.compile raises "from None", and keeps the cause in an attribute.
        current = getattr(current, "inner_exception", None) or current.__cause__ or current.__context__
    return found


def is_out_of_memory(error: BaseException) -> bool:
    return find_out_of_memory(error) is not None


@contextlib.contextmanager
def suppress_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
