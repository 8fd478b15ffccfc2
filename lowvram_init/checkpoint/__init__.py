"""Finding, validating, reading and writing safetensors files."""
