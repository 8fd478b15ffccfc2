"""A LoRA on a weight that is stored quantized stays beside it, since rounding the sum would lose it."""

import dataclasses

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import UnsupportedError
from lowvram_init.model.model import Model, Weight
from lowvram_init.quant.linear import BRANCH


def with_branches(model: Model) -> Model:
    """Gives those layers two more parameters, which are then planned and streamed like any other."""
    components = [
        dataclasses.replace(
            component, weights=[new for old in component.weights for new in (old, *_branch(model, old))]
        )
        for component in model.components
    ]
    return dataclasses.replace(model, components=components)


def _branch(model: Model, weight: Weight) -> list[Weight]:
    if not (weight.format and weight.is_stored_quantized and any(source.deltas for source in weight.sources)):
        return []
    if not model.linears.is_linear(weight.layer):
        raise UnsupportedError(
            f"A LoRA changes {weight.name}, an embedding that is stored quantized. Use other weights."
        )
    downs, ups = [], []
    for part in weight.slices:
        assert isinstance(part.source, StoredTensor)
        for delta in part.source.deltas:
            downs.append(delta.down[:, part.source_column : part.source_column + part.box.columns])
            ups.append(torch.zeros(weight.like.shape[0], len(delta.down), dtype=torch.float32, device="cpu"))
            ups[-1][part.box.row : part.box.row + part.box.rows] = delta.up_rows(part.source_row, part.box.rows)
    values = torch.cat(downs), torch.cat(ups, dim=1)
    return [_registered(weight, name, tensor) for name, tensor in zip(BRANCH, values, strict=True)]


def _registered(weight: Weight, name: str, values: Tensor) -> Weight:
    parameter = nn.Parameter(values.to(weight.like.dtype), requires_grad=False)
    weight.layer.register_parameter(name, parameter)
    return Weight(f"{weight.path}.{name}", parameter, weight.owners, [])
