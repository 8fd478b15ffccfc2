"""Let a pipeline's family change a model that has just been built, to suit its file."""

from typing import Any

from torch import nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.sources.comfy import INPUT_SCALE
from lowvram_init.integrations import families
from lowvram_init.integrations.huggingface.short_encoders import shorten
from lowvram_init.model.input_scales import add_input_scales


def families_of(repository: Repository) -> list[families.Family]:
    """Families share their encoders' classes, so only the pipeline's own counts, where the folder names one."""
    pipeline_class = repository.pipeline_class()
    if pipeline_class is None:
        return families.FAMILIES
    family = families.of_pipeline(pipeline_class)
    return [family] if family else []


def may_alter(class_name: str, checkpoint: Checkpoint, repository: Repository) -> bool:
    if any(name.endswith(f".{INPUT_SCALE}") for name in checkpoint):
        return True
    return any(class_name in (*own.alterations, *own.hidden_states) for own in families_of(repository))


def alter(model: nn.Module, checkpoint: Checkpoint, repository: Repository) -> None:
    """It may take tensors out of `checkpoint`, where the model then has no use for them."""
    class_name, index = type(model).__name__, repository.pipeline_index()
    for family in families_of(repository):
        if alteration := family.alterations.get(class_name):
            alteration(model, checkpoint)
        if class_name in family.hidden_states and index is not None:  # A model by itself may be used for anything.
            config: Any = model.config
            read = [family.hidden_states[class_name], *(index.get("text_encoder_select_layers") or ())]
            shorten(model, checkpoint, [*read, *getattr(config.get_text_config(), "text_encoder_out_layers", ())])
    add_input_scales(model, checkpoint)
