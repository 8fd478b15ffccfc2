"""diffusers and transformers."""
