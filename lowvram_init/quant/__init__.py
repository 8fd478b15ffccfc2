"""Weight formats, the layers that hold them, and their matmul kernels."""
