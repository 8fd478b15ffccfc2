"""Matmul kernels: the reference, and PyTorch's W8A8 ones. Integrations bring others."""
