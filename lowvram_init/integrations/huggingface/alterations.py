"""Let a pipeline's family change a model that has just been built, to suit its file."""

from torch import nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.integrations import families


def families_of(repository: Repository) -> list[families.Family]:
    """Families share their encoders' classes, so only the pipeline's own counts, where the folder names one."""
    for name in ("model_index.json", "modular_model_index.json"):
        if (repository.folder / name).exists():
            family = families.of_pipeline(str(repository.read_json(repository.folder / name).get("_class_name")))
            return [family] if family else []
    return families.FAMILIES


def alter(model: nn.Module, checkpoint: Checkpoint, repository: Repository) -> None:
    for family in families_of(repository):
        if alteration := family.alterations.get(type(model).__name__):
            alteration(model, checkpoint)
