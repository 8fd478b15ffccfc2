"""The 8-bit formats, the layers that use them, and their matmul kernels."""
