"""ComfyUI's pruned DiT, which neither diffusers nor vLLM-Omni has.

Each AdaLN sees only the timestep, whose embedding follows a curve in a few dimensions. The pruned DiT stores that curve
as a table, with the SiLU already applied, and its AdaLN layers have one input for each column of the table.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.errors import CheckpointError
from lowvram_init.model.checkpoints import read_whole
from lowvram_init.model.skeleton import replace_layer

TABLE = "adaln_t_table"


class TimeTable(nn.Module):
    """Interpolates between the rows of a table that covers the timesteps from 0 to 1 evenly."""

    table: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table, persistent=False)

    def forward(self, timesteps: Tensor) -> Tensor:
        last = len(self.table) - 1
        positions = timesteps.float().clamp(0, 1) * last
        below = positions.long().clamp(max=last - 1)
        return torch.lerp(self.table[below].float(), self.table[below + 1].float(), (positions - below)[:, None])


class Modulation(nn.Module):
    """Gives `parts` vectors for each timestep and modality. The sum is in float32, since its few terms are large."""

    def __init__(self, inputs: int, width: int, parts: int, modalities: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, modalities * parts * width, dtype=torch.float32)
        self.width, self.parts, self.output_dtype = width, parts, dtype

    def forward(self, embedding: Tensor) -> tuple[Tensor, ...]:
        values: Tensor = self.linear(embedding).to(self.output_dtype)
        return values.view(-1, self.parts * self.width).chunk(self.parts, dim=-1)


class ModulatedNorm(nn.Module):
    """The last norm of diffusers' model, which holds its modulation itself."""

    def __init__(self, norm: nn.RMSNorm, inputs: int) -> None:
        super().__init__()
        self.norm = norm
        self.linear = nn.Linear(inputs, 2 * norm.normalized_shape[0], dtype=torch.float32)

    def forward(self, states: Tensor, embedding: Tensor, indices: Tensor) -> Tensor:
        shift, scale = self.linear(embedding).to(states.dtype).chunk(2, dim=-1)
        modulated: Tensor = self.norm(states) * (1 + scale.index_select(0, indices)) + shift.index_select(0, indices)
        return modulated


def _take_table(checkpoint: Checkpoint) -> Tensor | None:
    stored = checkpoint.pop(TABLE, None)
    if stored is not None and (len(stored.shape) != 2 or stored.shape[0] < 2):
        raise CheckpointError(f"{stored.path}: {TABLE} has the shape {list(stored.shape)}. Download the file again.")
    return None if stored is None else read_whole(stored).float()


def alter_diffusers_dit(dit: Any, checkpoint: Checkpoint) -> None:
    if (table := _take_table(checkpoint)) is None:
        return
    inputs, width, dtype = table.shape[1], dit.config.hidden_size, dit.norm_out.norm.weight.dtype
    dit.time_proj = nn.Identity()
    dit.time_embedder = TimeTable(table)
    for block in dit.transformer_blocks:
        block.adaln_proj = Modulation(inputs, width, parts=6, modalities=3, dtype=dtype)
    dit.norm_out = ModulatedNorm(dit.norm_out.norm, inputs)


def alter_omni_dit(dit: Any, checkpoint: Checkpoint) -> None:
    if (table := _take_table(checkpoint)) is None:
        return
    replace_layer(dit, "time_embedder", TimeTable(table))
    for layer in (*dit.blocks, dit.final_layer):
        whole = layer.adaln_proj
        parts, modalities = whole.expand_ratio, whole.modality_num
        narrow = Modulation(table.shape[1], whole.hidden_size, parts, modalities, torch.bfloat16)
        replace_layer(layer, "adaln_proj", narrow)
