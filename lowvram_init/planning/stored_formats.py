"""Which weights of a quantized checkpoint keep their stored format. The others are decoded as they are read."""

import dataclasses
import itertools

from lowvram_init.adapters.change import adapter_of
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import OptionError
from lowvram_init.model.groups import block_of, streamed_blocks
from lowvram_init.model.model import Component, Model, Weight, WeightSlice
from lowvram_init.quant.formats import Format
from lowvram_init.quant.formats.cast import Cast
from lowvram_init.quant.formats.stacked import Stacked
from lowvram_init.system.sizes import MIB

_LARGE = 8 * MIB


def stored_formats(model: Model, component: Component) -> dict[Weight, Format]:
    """Linear layers in blocks, and vocabularies. Models take their dtype from other layers, and those are small."""
    known = streamed_blocks(component)
    linears = {weight for weight in model.linear_weights(component) if block_of(weight.path, known)}
    formats = {}
    for weight in component.weights:
        owners = weight.owners.values()
        looked_up = all(owner in component.traits.vocabularies and model.linears.is_table(owner) for owner in owners)
        whole = weight.is_filled_by_rows and not weight.padded and len(weight.sources) == len(weight.slices)
        if weight.is_stored_quantized and whole and (weight in linears or (looked_up and len(weight.slices) == 1)):
            formats[weight] = _format_of(weight)
    return formats


def with_adapters_beside(model: Model) -> Model:
    """A quantized file's large unquantized layers count as stored in a format, if a low-rank adapter changes them.

    The adapter then runs beside them, as it does in the layers around them. Merged, they would have to leave the file.
    """
    linears = set()
    for component in (c for c in model.components if any(weight.is_stored_quantized for weight in c.weights)):
        known = streamed_blocks(component)
        linears |= {weight for weight in model.linear_weights(component) if block_of(weight.path, known)}

    def change(weight: Weight) -> Weight:
        if weight not in linears or weight.like.nbytes < _LARGE or not _could_stay_in_its_file(weight):
            return weight
        source, bare = weight.sources[0], dataclasses.replace(weight.sources[0], deltas=())
        cast = StoredTensor.quantized(source.name, source.shape, Cast.of(source.dtype), [bare])
        whole = WeightSlice.whole(dataclasses.replace(cast, deltas=source.deltas))
        return dataclasses.replace(weight, slices=[whole])

    return model.with_weights(change)


def _could_stay_in_its_file(weight: Weight) -> bool:
    if len(weight.slices) != 1 or len(weight.sources) != 1 or weight.deltas:
        return False
    source = weight.sources[0]
    is_final = (source.shape, source.dtype) == (weight.like.shape, weight.like.dtype) and source.file.best_mapped
    is_low_rank = bool(source.deltas) and all(adapter_of(delta).adapter.is_low_rank for delta in source.deltas)
    return is_final and is_low_rank and dataclasses.replace(source, deltas=()).is_plain


def _format_of(weight: Weight) -> Format:
    """Every slice of the weight comes from a file."""
    parts = list(zip(weight.slices, weight.sources, strict=True))
    runs = [(_own_format(*parts[0]), weight.slices[0].box.rows)]
    for (before, above), (part, source) in itertools.pairwise(parts):
        format = _own_format(part, source)
        if format == runs[-1][0] and _can_share_tensors(before, above, part, source):
            runs[-1] = (format, runs[-1][1] + part.box.rows)
        else:
            runs.append((format, part.box.rows))
    return runs[0][0] if len(runs) == 1 else Stacked(tuple(runs))


def _own_format(part: WeightSlice, source: StoredTensor) -> Format:
    format = source.format or Cast.of(source.dtype)
    if part.box.columns % format.column_multiple or part.source_column % format.column_multiple:
        raise OptionError(
            f"{source.path} holds {source.name!r} as {format.name}, in groups of {format.column_multiple} columns, "
            f"which a slice of {part.box.columns} would split. Use a smaller --tensor-parallel-size."
        )
    return format


def _can_share_tensors(upper: WeightSlice, above: StoredTensor, lower: WeightSlice, below: StoredTensor) -> bool:
    """Parts that lie apart in their file get tensors of their own, so that each can stay mapped."""
    if above.file.trusted or not upper.has_whole_rows:  # an export's layers keep their documented tensors
        return True
    row_bytes = (above.parts or [above])[0].nbytes // above.shape[0]
    end = above.offset + (upper.source_row + upper.box.rows) * row_bytes
    return above.file is below.file and end == below.offset + lower.source_row * row_bytes
