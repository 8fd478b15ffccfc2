"""The vision towers of Mistral and Gemma, which their GGUFs lack."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from lowvram_init.checkpoint.sources import Checkpoint

PARTS = ("vision_tower", "multi_modal_projector")


def drop_if_missing(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For a pipeline whose references go through the VAE. Only rewriting a prompt from an image needs the tower."""
    if not any(part in name for name in checkpoint for part in PARTS):
        for part in PARTS:
            model.get_submodule("model").add_module(part, None)
