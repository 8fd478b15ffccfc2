"""What a server of ours adds to vLLM-Omni's HTTP routes."""
