"""Check a pipeline's folder before vLLM-Omni reads its configs."""

from lowvram_init.checkpoint import foreign
from lowvram_init.checkpoint.repository import Repository


def refuse_quantized_components(repository: Repository) -> None:
    """Upstream would trip over another tool's quantization, with an error that names no file."""
    if "model_index.json" in repository.names():
        for name in repository.read_json(repository.folder / "model_index.json"):
            if name.isidentifier() and (path := repository.folder / name / "config.json").exists():
                foreign.refuse_quantized_config(path, repository.read_config(path).get("quantization_config"))
