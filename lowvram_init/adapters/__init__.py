"""Adapters: what a LoRA file holds, and what it does to a weight. The integrations know which layer a key means."""
