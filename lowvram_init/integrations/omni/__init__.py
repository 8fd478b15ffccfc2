"""vLLM-Omni's diffusion stages."""
