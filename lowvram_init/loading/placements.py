"""Where each weight is loaded to: the card, ordinary host memory, its file's pages, or its group's pinned memory."""

from collections.abc import Mapping, Sequence

import torch

from lowvram_init.checkpoint.stored import as_rows
from lowvram_init.loading.fill import WeightPlacement
from lowvram_init.loading.layout import holders
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.model.groups import WeightGroup
from lowvram_init.model.model import Weight
from lowvram_init.offload.pinning import Pinning
from lowvram_init.offload.segments import PinnedTensor, Segment, flat_layout
from lowvram_init.planning.plan import Place
from lowvram_init.system.device import CPU

Placements = Mapping[Weight, WeightPlacement]


def place_weights(planned: LoadPlan, device: torch.device) -> tuple[Placements, Pinning]:
    """This takes the pinned memory."""
    places = planned.plan.places
    is_streamed = device != CPU and planned.estimator is not None and planned.plan.budget.card is not None
    layouts = {
        item: _layout(group)[1]
        for group, item in planned.sizes.items()
        if is_streamed and places[item] is Place.HOST and all(map(_is_written_by_rows, group.weights))
    }
    pinning = Pinning(planned.plan, layouts)
    placements: dict[Weight, WeightPlacement] = {}
    for group, item in planned.sizes.items():
        if item in pinning.segments:
            placements |= _in_segments(group, pinning.segments[item])
        else:
            where, mapped = device if places[item] is Place.CARD else CPU, places[item] is Place.FILE
            placements |= {weight: WeightPlacement(weight, where, mapped) for weight in group.weights}
    return placements, pinning


def _is_written_by_rows(weight: Weight) -> bool:
    """Then each chunk is one run of bytes, which can be split between segments."""
    if not weight.slices or (weight.format and weight.format.needs_whole_layer):
        return False
    return all(part.box.columns == as_rows(own.shape)[1] for own in holders(weight) for part in own.slices)


def _layout(group: WeightGroup) -> tuple[list[int], int]:
    return flat_layout(own.nbytes for weight in group.weights for own in holders(weight))


def _in_segments(group: WeightGroup, segments: Sequence[Segment]) -> dict[Weight, WeightPlacement]:
    offsets, placements = iter(_layout(group)[0]), {}
    for weight in group.weights:
        pinned = [PinnedTensor(segments, next(offsets), own.shape, own.dtype) for own in holders(weight)]
        placements[weight] = WeightPlacement(weight, CPU, pinned=pinned)
    return placements
