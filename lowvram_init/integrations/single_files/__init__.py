"""One safetensors or GGUF file as the model: what it is, its base, and the files that go with it."""

from lowvram_init.integrations.single_files.opening import open_configs, open_model, with_components

__all__ = ["open_configs", "open_model", "with_components"]
