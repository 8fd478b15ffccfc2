"""Some layers, such as GPT-2's, keep their weight as [in, out]. Formats scale rows, so those must be the outputs."""

import dataclasses
from collections.abc import Collection

from lowvram_init.model.model import Model, Weight, WeightSlice


def with_transposed(model: Model, weights: Collection[Weight]) -> Model:
    """These weights, and the stored tensors that fill them, as [out, in]. Each is one whole tensor of a checkpoint."""
    if not weights:
        return model

    def transposed(weight: Weight) -> Weight:
        if weight not in weights:
            return weight
        slices = [WeightSlice.whole(weight.sources[0].transposed())]
        return dataclasses.replace(weight, like=weight.like.T.contiguous(), slices=slices, is_transposed=True)

    # Exports and cache entries are written from the checkpoints.
    sources = {weight.sources[0].identity for weight in weights}
    checkpoints = {}
    for folder, checkpoint in model.checkpoints.items():
        kept = {name: tensor for name, tensor in checkpoint.items() if tensor.identity not in sources}
        changed = [tensor.transposed() for tensor in checkpoint.values() if tensor.identity in sources]
        checkpoints[folder] = kept | {tensor.name: tensor for tensor in changed}
    return dataclasses.replace(model.with_weights(transposed), checkpoints=checkpoints)
