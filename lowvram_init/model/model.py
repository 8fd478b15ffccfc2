"""A model that is built but not loaded: its components, their weights, and where each weight's bytes are."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import TRANSPOSED, StoredTensor, as_rows
from lowvram_init.model.activation_traits import ActivationTraits
from lowvram_init.model.kinds import Role
from lowvram_init.quant.formats import Format
from lowvram_init.quant.linear import TorchLinears


class Box(NamedTuple):
    """A rectangle of a tensor that is seen as a matrix."""

    row: int
    column: int
    rows: int
    columns: int

    @property
    def area(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True, eq=False)
class WeightSlice:
    """A rectangle of a source that goes to `box` of a weight. A tensor as source is already in memory."""

    source: StoredTensor | Tensor
    box: Box
    source_row: int = 0
    source_column: int = 0

    @classmethod
    def whole(cls, source: StoredTensor | Tensor) -> WeightSlice:
        return cls(source, Box(0, 0, *as_rows(source.shape)))

    @property
    def row_length(self) -> int:
        """Of the source: more than the box's columns where tensor parallelism slices them."""
        return as_rows(self.source.shape)[1]

    @property
    def has_whole_rows(self) -> bool:
        return self.box.columns == self.row_length

    @property
    def read_bytes(self) -> int:
        return self.source.nbytes * self.box.rows // max(1, as_rows(self.source.shape)[0])

    def by_runs(self) -> Iterator[WeightSlice]:
        """The same, with one slice for each run of a source that was joined from several."""
        if isinstance(self.source, Tensor):
            yield self
            return
        row = self.box.row
        for run in self.source.runs_in(self.source_row, self.box.rows):
            yield WeightSlice(run.tensor, self.box._replace(row=row, rows=run.size), run.start, self.source_column)
            row += run.size


class Delta(NamedTuple):
    """A change that a framework's own code makes to a whole weight, which is added before quantizing."""

    compute: Callable[[], Tensor]
    fingerprint: str | None  # None where nothing identifies it, so that it cannot be cached
    stored: StoredTensor | None = None  # Where the change is all of the weight, a file may have its very values.


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or buffer. With no slices, `tensor` already has its values."""

    name: str
    tensor: Tensor
    owners: Mapping[str, nn.Module]  # by path; several where the weight is tied
    slices: Sequence[WeightSlice]
    format: Format | None = None
    deltas: tuple[Delta, ...] = ()
    training_only: bool = False  # no inference reads it, so its values do not matter
    is_transposed: bool = False  # `like` and the slices are [out, in], and its layer's own code reads it as [in, out]
    # As it was built. A quantized weight's tensor has others once it is loaded.
    like: Tensor = field(default=None)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.like is None:
            object.__setattr__(self, "like", self.tensor.new_empty(self.tensor.shape, device="meta"))

    @property
    def layer(self) -> nn.Module:
        return next(iter(self.owners.values()))

    @property
    def path(self) -> str:
        return next(iter(self.owners))

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    @property
    def sources(self) -> list[StoredTensor]:
        return [part.source for part in self.slices if isinstance(part.source, StoredTensor)]

    @property
    def is_stored_quantized(self) -> bool:
        return any(source.format for source in self.sources)

    @property
    def checkpoint_names(self) -> list[str]:
        return list(dict.fromkeys(source.name.removesuffix(TRANSPOSED) for source in self.sources)) or [self.name]

    @property
    def padded(self) -> bool:
        """Whether the slices leave a part to be zeros, as at the end of a vocabulary."""
        return sum(part.box.area for part in self.slices) < self.like.numel()

    @property
    def is_filled_by_rows(self) -> bool:
        """Formats work on rows, so each must come from one row of one stored matrix."""
        whole = all(part.box.columns == self.like.shape[-1] for part in self.slices)
        return whole and all(len(source.shape) == 2 for source in self.sources)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The parameters of its layer that hold it in its format."""
        leaf, specs = self.name.rpartition(".")[2], self.format.tensors(*self.matrix) if self.format else ()
        return tuple(leaf + spec.name.removeprefix("weight") for spec in specs)

    @property
    def matrix(self) -> tuple[int, int]:
        """Its shape as a format sees it: stacked experts are one tall matrix."""
        return self.like.shape[:-1].numel(), self.like.shape[-1]


@dataclass(frozen=True)
class Traits:
    """What an integration knows of a component, and its structure does not show."""

    quantizable: bool = True
    sensitive: frozenset[nn.Module] = frozenset()  # layers to keep unquantized, unless the user includes them
    vocabularies: frozenset[nn.Module] = frozenset()  # embeddings that are only ever called
    matrices: frozenset[Tensor] = frozenset()  # weights of matmuls in layers that are not linear ones
    transposed: frozenset[Tensor] = frozenset()  # those of them that are [in, out]
    runs_beside: bool = False  # a DiT that runs in each step as well as the main one
    writes_text: bool = False  # an encoder that runs once for each token of its answer
    side_layers: frozenset[nn.Module] = frozenset()  # a DiT's that only the prompt or the timestep goes through
    by_layer: frozenset[nn.Module] = frozenset()  # blocks that come to the card one linear layer at a time
    head: str | None = None  # a layer whose output pipelines seldom read
    activations: ActivationTraits = field(default_factory=ActivationTraits)
    # Where the savers can act in a DiT:
    feed_forwards: Sequence[nn.Module] = ()  # layers that treat each token alone
    rowwise_blocks: Callable[[], Sequence[nn.Module]] | None = None  # finds those that treat each image alone
    cache_entries: Callable[[Mapping[str, Any]], Sequence[MutableMapping[str, Any]]] | None = None  # from its keywords
    token_chunks: Callable[[int], AbstractContextManager[object]] | None = None  # so many tokens at once in a block
    # And in a VAE:
    decoder_blocks: Mapping[str, nn.Module] = field(default_factory=dict)  # by path, if its decoder is a transformer
    tiling: Mapping[int, Mapping[str, object]] = field(default_factory=dict)  # the attributes to set, by a tile's side
    slicing: str | None = None  # the switch for one image at a time
    frame_runs: Callable[[int], AbstractContextManager[object]] | None = None  # decodes so many frames at once
    repeatable: Sequence[str] = ()  # the methods that can be called again after running out of memory
    reset: str | None = None  # the method that frees what such a call has left


@dataclass(frozen=True, eq=False)
class Component:
    """One of a pipeline's models."""

    name: str
    role: Role
    module: nn.Module
    weights: Sequence[Weight]
    traits: Traits = field(default_factory=Traits)
    deferred_head: StoredTensor | None = None  # the weight of `traits.head`, where it stays in its file


@dataclass(frozen=True, eq=False)
class Model:
    """All that is to be loaded. Each step of planning gives a new one, over the same modules."""

    repository: Repository
    components: Sequence[Component]
    checkpoints: Mapping[Path, Checkpoint]  # by the component's folder, wherever its weights come from
    is_pipeline: bool = True
    linears: TorchLinears = field(default_factory=TorchLinears)
    in_vllm: bool = False  # so vLLM's kernels may run
    fusions: Sequence[Sequence[str]] = ()  # layers that some framework fuses, and an export so keeps together
    added: tuple[str, ...] = ()  # components from files that the repository's own pipeline does not have
    notes: tuple[str, ...] = ()

    def weights(self) -> Iterator[Weight]:
        return (weight for component in self.components for weight in component.weights)

    def with_weights(self, change: Callable[[Weight], Weight]) -> Model:
        components = [dataclasses.replace(c, weights=[change(w) for w in c.weights]) for c in self.components]
        return dataclasses.replace(self, components=components)

    def with_notes(self, *notes: str) -> Model:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def linear_weights(self, component: Component) -> Iterator[Weight]:
        for weight in component.weights:
            is_linear = self.linears.is_linear(weight.layer) and weight.layer._parameters.get("weight") is weight.tensor
            if len(weight.owners) == 1 and (is_linear or weight.tensor in component.traits.matrices):
                yield weight


def collect_weights(module: nn.Module, slices: Mapping[Tensor, list[WeightSlice]], taken: set[Tensor]) -> list[Weight]:
    """The parameters and buffers under `module`, each once, less those that another component has `taken`."""
    names: dict[Tensor, str] = {}
    owners: dict[Tensor, dict[str, nn.Module]] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None and tensor not in taken:
                names.setdefault(tensor, f"{path}.{name}".lstrip("."))
                owners.setdefault(tensor, {})[path] = owner
    taken.update(names)
    weights = []
    for tensor, name in names.items():
        own = [run for part in slices.get(tensor, ()) for run in part.by_runs()]
        weights.append(Weight(name, tensor, owners[tensor], sorted(own, key=lambda part: part.box)))
    return weights
