"""One group's tensors, and their copy off the card."""

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.kinds import Kind
from lowvram_init.offload import placeholders
from lowvram_init.offload.digests import digests_of
from lowvram_init.offload.segments import Segment, copy_bytes, flat_layout, pinned_segments
from lowvram_init.system import huge_pages


class HeldTensor(NamedTuple):
    """A loaded tensor, and the range of a file that can serve as its copy off the card."""

    tensor: Tensor
    stored: StoredTensor | None = None


class State(enum.Enum):
    """Where a group's weights are."""

    RESIDENT = enum.auto()  # They are on the card, and have no copy on the host.
    OFFLOADED = enum.auto()  # They are on the host or in a file, and the parameters are placeholders.
    STREAMED = enum.auto()  # They are in a prefetch buffer for one call. A table stays on the host for its call.
    ONLOADED = enum.auto()  # They are on the card for one phase, and the copy is kept.
    FETCHED = enum.auto()  # They are on the card because code used them outside their call, and the copy is kept.


# Each method that moves a group, with the states that it may start from and the one that it ends in.
MOVES = {
    "make_resident": ({State.OFFLOADED}, State.RESIDENT),
    "stream": ({State.OFFLOADED}, State.STREAMED),
    "onload": ({State.OFFLOADED}, State.ONLOADED),
    "fetch": ({State.OFFLOADED}, State.FETCHED),
    "offload": ({State.RESIDENT, State.STREAMED, State.ONLOADED, State.FETCHED}, State.OFFLOADED),
}
Fill = Callable[[list[Tensor]], None]  # It copies each segment into its bytes on the card.


class OffloadGroup:
    """Tensors that move between the card and the host as one.

    The modules keep their parameter objects, and a move only changes what those point to. `state` says where that is,
    and changes only through `MOVES`. The copy off the card is one flat layout, cut into `segments`. A group that was on
    the card for longer than one call is compared with its digest as it leaves, so a write lasts, and an unchanged group
    leaves with no copy.
    """

    def __init__(
        self,
        name: str,
        modules: Sequence[nn.Module],
        held: Sequence[HeldTensor],
        device: torch.device,
        kind: Kind = Kind.BLOCK,
        shared: placeholders.Placeholders | None = None,
        pinned: Sequence[Segment] = (),
    ) -> None:
        """Tensors that are on the host start offloaded. With `pinned` segments, their values are in those alone.

        Call `note_unchanged` on groups that start on the card.
        """
        self.name, self.modules, self.device, self.kind = name, modules, device, kind
        self.tensors = [tensor for tensor, _ in held]
        self.stored = [stored for _, stored in held]
        self.segments: list[Segment] = []
        self.state = State.RESIDENT
        self.pinned = self.direct = False
        self.on_use: Callable[[OffloadGroup, str], bool] = never_fetched
        self.host_version = 0  # It rises whenever the copy off the card may get other values.
        self._digests: list[object] = []  # of the tensors on the card, where a copy off it may still be good
        self._buffer: tuple[Tensor, object] | None = None  # that it was onloaded into, and its state then
        self._shared = shared or placeholders.Placeholders(device)
        self._measure()
        for stored in filter(None, self.stored):
            stored.file.hold()
        if pinned:
            assert sum(segment.data.nbytes for segment in pinned) == self.nbytes
            self.segments, self.pinned = list(pinned), True
        elif self.tensors[0].is_cpu:
            self._keep([stored or _flat(tensor.data) for tensor, stored in held])
        if self.segments:
            self.state = State.OFFLOADED
            self._set_placeholders()

    def _measure(self) -> None:
        self._likes = [torch.empty_like(tensor.data, device="meta") for tensor in self.tensors]
        self._placeholders = [self._shared.like(tensor) for tensor in self.tensors]
        self._offsets, self.nbytes = flat_layout(like.nbytes for like in self._likes)
        # The anonymous memory that being offloaded takes.
        self.host_cost = sum(like.nbytes for like, stored in zip(self._likes, self.stored, strict=True) if not stored)

    @property
    def in_files(self) -> list[StoredTensor]:
        """The ranges of files that bringing it to the card reads."""
        return [segment.data for segment in self.segments if isinstance(segment.data, StoredTensor)]

    def _keep(self, copies: Sequence[Tensor | StoredTensor]) -> None:
        self.segments = [Segment(offset, copy) for offset, copy in zip(self._offsets, copies, strict=True)]
        self.pinned = False

    @property
    def offloaded(self) -> bool:
        """Whether it has no card memory of its own."""
        return self.state in (State.OFFLOADED, State.STREAMED)

    @contextlib.contextmanager
    def _move(self, name: str) -> Iterator[None]:
        """A move onto the card that fails or is interrupted leaves the group offloaded."""
        sources, target = MOVES[name]
        if self.state not in sources:
            raise RuntimeError(f"{self.name} is {self.state.name.lower()}, so it cannot {name}.")
        with torch.inference_mode(False), torch.no_grad():
            try:
                yield
                self.state = target
            except BaseException:
                if self.state is State.OFFLOADED:
                    self._buffer = None
                    self._set_placeholders()
                raise

    def make_resident(self, fill: Fill | None = None) -> None:
        with self._move("make_resident"):
            self._copy_to_card(fill, needs_digests=any(self.stored))
        self.segments, self.pinned = [], False

    def fetch(self, fill: Fill | None = None) -> None:
        with self._move("fetch"):
            self._copy_to_card(fill, needs_digests=True)

    def onload(self, buffer: Tensor) -> None:
        """The card's `buffer` holds the flat layout, and is the group's own."""
        with self._move("onload"):
            self._point_into(buffer)
            self._digests, self._buffer = [], (buffer, self._state_in(buffer))

    def stream(self, buffer: Tensor | None) -> None:
        """The card's `buffer` holds the flat layout for one call. With none, the tensors are used on the host."""
        with self._move("stream"):
            if buffer is not None:
                self._point_into(buffer)
                return
            for index, tensor in enumerate(self.tensors):
                placeholders.set_values(tensor, self.host_tensor(index, mapped=True))

    def offload(self) -> None:
        with self._move("offload"):
            if self.state is not State.STREAMED:
                self._update_host_copy()
                # A graph that saved these parameters must raise in its backward pass, and not read placeholders.
                torch.autograd.graph.increment_version(self.tensors)
            self.state, self._buffer = State.OFFLOADED, None
            self._set_placeholders()

    def _copy_to_card(self, fill: Fill | None, needs_digests: bool) -> None:
        if fill is None or self.pinned:
            copies = [self.host_tensor(index).to(self.device) for index in range(len(self.tensors))]
        else:
            copies = [torch.empty_like(like, device=self.device) for like in self._likes]
            fill([_flat(copy) for copy in copies])
        self._digests = digests_of(copies) if needs_digests else []
        for tensor, copy in zip(self.tensors, copies, strict=True):
            placeholders.set_values(tensor, copy)

    def _update_host_copy(self) -> None:
        if self._buffer is not None:
            buffer, before = self._buffer
            if self._state_in(buffer) == before:
                return
            self.stored = [None] * len(self.stored)
        elif self._digests:
            now = digests_of(self.tensors)
            if self.segments and now == self._digests:
                return
            for index, (before, after) in enumerate(zip(self._digests, now, strict=True)):
                if before != after:
                    self.stored[index] = None
        was_pinned = self.pinned
        self.host_version += 1
        self._measure()  # A cast or a resize changes the layout.
        triples = zip(self.tensors, self._likes, self.stored, strict=True)
        self._keep([stored or _on_host(tensor, like) for tensor, like, stored in triples])
        if was_pinned:
            self.pin()

    def _state_in(self, buffer: Tensor) -> object:
        return digests_of([buffer]), [(tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in self.tensors]

    def pin(self) -> bool:
        """Repack into pinned memory."""
        if (packed := pinned_segments(self.nbytes)) is None:
            return False
        for offset, data, _ in packed:
            assert isinstance(data, Tensor)
            self._gather(offset, data)
        self.segments, self.pinned = packed, True
        return True

    def host_tensor(self, index: int, mapped: bool = False) -> Tensor:
        """One tensor's values, while the group is offloaded. With `mapped`, a file's are not copied."""
        data = None if self.pinned else self.segments[index].data
        if mapped and isinstance(data, StoredTensor):
            data = _flat(data.map())
        if not isinstance(data, Tensor):
            data = self._gather(self._offsets[index], huge_pages.empty([self._likes[index].nbytes], torch.uint8))
        return self._shaped(index, data)

    def _gather(self, offset: int, target: Tensor) -> Tensor:
        """Fill `target` with the flat layout's bytes from `offset` on."""
        for segment in self.segments:
            start = max(segment.offset, offset)
            end = min(segment.offset + segment.data.nbytes, offset + len(target))
            if start < end:
                copy_bytes(target[start - offset : end - offset], segment.data, start - segment.offset)
        return target

    def _shaped(self, index: int, data: Tensor) -> Tensor:
        like = self._likes[index]
        return data.view(like.dtype).as_strided(like.shape, like.stride())

    def _point_into(self, buffer: Tensor) -> None:
        """Point the tensors at their places in a card buffer that holds the flat layout."""
        for index, (offset, like) in enumerate(zip(self._offsets, self._likes, strict=True)):
            placeholders.set_values(self.tensors[index], self._shaped(index, buffer[offset : offset + like.nbytes]))

    def _set_placeholders(self) -> None:
        for tensor, placeholder in zip(self.tensors, self._placeholders, strict=True):
            placeholders.set_placeholder(tensor, placeholder, self._on_use)

    def _on_use(self, operator: str) -> bool:
        return self.on_use(self, operator)


def note_unchanged(groups: Iterable[OffloadGroup]) -> None:
    """Groups on the card that still equal their files can leave with no copy. One wait for the card covers all."""
    mappable = [group for group in groups if not group.offloaded and any(group.stored)]
    digests = iter(digests_of([tensor for group in mappable for tensor in group.tensors]) if mappable else ())
    for group in mappable:
        group._digests = list(itertools.islice(digests, len(group.tensors)))


def never_fetched(group: OffloadGroup, operator: str) -> bool:
    return False


def _flat(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor in memory order, transposed or not."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _on_host(tensor: Tensor, like: Tensor) -> Tensor:
    copy = huge_pages.empty([like.nbytes], torch.uint8)
    copy.view(like.dtype).as_strided(like.shape, like.stride()).copy_(tensor.data)
    return copy
