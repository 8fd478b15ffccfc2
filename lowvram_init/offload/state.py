"""One group's tensors, and their copy off the card."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.kinds import Kind
from lowvram_init.offload import placeholders
from lowvram_init.offload.segments import Segment, copy_bytes, flat_layout, pinned_segments
from lowvram_init.system import huge_pages

_DIGEST_WIDTH = 256


class HeldTensor(NamedTuple):
    """A loaded tensor, and the range of a file that can stand in for a host copy of it."""

    tensor: Tensor
    stored: StoredTensor | None = None


class OffloadState:
    """Whether a group is on the card, and where its bytes are if not. What is written to it on the card lasts."""

    def __init__(
        self,
        name: str,
        modules: Sequence[nn.Module],
        held: Sequence[HeldTensor],
        device: torch.device,
        kind: Kind = Kind.BLOCK,
        stand_ins: placeholders.StandIns | None = None,
        pinned: Sequence[Segment] = (),
    ) -> None:
        """Tensors that are on the host start offloaded. With `pinned` segments, their values are in those alone.

        Call `note_unchanged` on groups that start on the card.
        """
        self.name, self.modules, self.device, self.kind = name, modules, device, kind
        self.tensors = [tensor for tensor, _ in held]
        self.stored = [stored for _, stored in held]
        self.segments: list[Segment] = []
        self.pinned = self.offloaded = self.direct = False
        self.on_use: Callable[[OffloadState, str], bool] = never_fetched
        self._digests: list[object] = []  # of the tensors on the card, where a copy off it may still be good
        self._buffer: tuple[Tensor, object] | None = None  # that it was restored into, and its state then
        self._stand_ins = stand_ins or placeholders.StandIns(device)
        self._measure()
        for stored in filter(None, self.stored):
            stored.file.hold()
        if pinned:
            assert sum(segment.data.nbytes for segment in pinned) == self.nbytes
            self.segments, self.pinned, self.offloaded = list(pinned), True, True
            self.unbind()
        elif self.tensors[0].is_cpu:
            self._keep([stored or _flat(tensor.data) for tensor, stored in held])

    def _measure(self) -> None:
        self._likes = [torch.empty_like(tensor.data, device="meta") for tensor in self.tensors]
        self._placeholders = [self._stand_ins.like(tensor) for tensor in self.tensors]
        self._offsets, self.nbytes = flat_layout(like.nbytes for like in self._likes)
        # The anonymous memory that being offloaded takes.
        self.host_cost = sum(like.nbytes for like, stored in zip(self._likes, self.stored, strict=True) if not stored)

    @property
    def in_files(self) -> list[StoredTensor]:
        """The ranges of files that bringing it to the card reads."""
        return [segment.data for segment in self.segments if isinstance(segment.data, StoredTensor)]

    def _keep(self, copies: Sequence[Tensor | StoredTensor]) -> None:
        self.segments = [Segment(offset, copy) for offset, copy in zip(self._offsets, copies, strict=True)]
        self.pinned, self.offloaded = False, True
        self.unbind()

    def offload(self) -> None:
        now = _digests(self.tensors) if self._digests else []
        unchanged = bool(self.segments) and now == self._digests
        if self._buffer is not None:
            (buffer, before), self._buffer = self._buffer, None
            unchanged = self._state_in(buffer) == before
            self.stored = self.stored if unchanged else [None] * len(self.stored)
        if unchanged:
            self.offloaded = True
            self.unbind()
            return
        for index, (before, after) in enumerate(zip(self._digests, now, strict=True)):
            self.stored[index] = self.stored[index] if before == after else None
        was_pinned = self.pinned
        self._measure()  # a cast or a resize changes the layout
        triples = zip(self.tensors, self._likes, self.stored, strict=True)
        self._keep([stored or _on_host(tensor, like) for tensor, like, stored in triples])
        if was_pinned:
            self.pin()

    def restore(self, keep_copy: bool = False, fill: Callable[[list[Tensor]], None] | None = None) -> None:
        """With `keep_copy`, offloading it again costs nothing unless it has changed.

        `fill` copies each segment into its bytes on the card, so that this thread need not read them.
        """
        if fill is None or self.pinned:
            copies = [self.host_tensor(index).to(self.device) for index in range(len(self.tensors))]
        else:
            copies = [torch.empty_like(like, device=self.device) for like in self._likes]
            fill([_flat(copy) for copy in copies])
        self._digests = _digests(copies) if keep_copy or any(self.stored) else []
        for tensor, copy in zip(self.tensors, copies, strict=True):
            placeholders.put_back(tensor, copy)
        self.offloaded = False
        if not keep_copy:
            self.segments, self.pinned = [], False

    def restore_in(self, buffer: Tensor) -> None:
        """The card's `buffer` holds the flat layout. The copy off the card is kept."""
        self.bind(buffer)
        self.offloaded, self._digests, self._buffer = False, [], (buffer, self._state_in(buffer))

    def _state_in(self, buffer: Tensor) -> object:
        return _digests([buffer]), [(tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in self.tensors]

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

    def bind(self, buffer: Tensor) -> None:
        """Point the tensors at their places in a card buffer that holds the flat layout."""
        for index, (offset, like) in enumerate(zip(self._offsets, self._likes, strict=True)):
            placeholders.put_back(self.tensors[index], self._shaped(index, buffer[offset : offset + like.nbytes]))

    def bind_on_host(self) -> None:
        for index, tensor in enumerate(self.tensors):
            placeholders.put_back(tensor, self.host_tensor(index, mapped=True))

    def unbind(self) -> None:
        for tensor, stand_in in zip(self.tensors, self._placeholders, strict=True):
            placeholders.take_away(tensor, stand_in, self._fetch)

    def _fetch(self, operator: str) -> bool:
        return self.on_use(self, operator)


def note_unchanged(groups: Iterable[OffloadState]) -> None:
    """Groups on the card that still equal their files can leave with no copy. One wait for the card covers all."""
    mappable = [group for group in groups if not group.offloaded and any(group.stored)]
    digests = iter(_digests([tensor for group in mappable for tensor in group.tensors]) if mappable else ())
    for group in mappable:
        group._digests = list(itertools.islice(digests, len(group.tensors)))


def never_fetched(group: OffloadState, operator: str) -> bool:
    return False


def _flat(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor in memory order, transposed or not."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _on_host(tensor: Tensor, like: Tensor) -> Tensor:
    copy = huge_pages.empty([like.nbytes], torch.uint8)
    copy.view(like.dtype).as_strided(like.shape, like.stride()).copy_(tensor.data)
    return copy


def _digests(tensors: Sequence[Tensor]) -> list[object]:
    """Values that change when a tensor does. Its version counter would miss a write through `.data`."""
    sums = torch.stack([_weighted_sums(tensor.data) for tensor in tensors]).tolist()
    return [(tensor.shape, tensor.dtype, own) for tensor, own in zip(tensors, sums, strict=True)]


def _weighted_sums(tensor: Tensor) -> Tensor:
    """Of its words, by row and by column, so that moving values shows too. No temporary has the tensor's size."""
    data = tensor.reshape(-1).view(torch.uint8)
    whole = 0 if data.storage_offset() % 8 else len(data) - len(data) % (8 * _DIGEST_WIDTH)
    words = data[:whole].view(torch.int64) if whole else data.new_zeros(_DIGEST_WIDTH, dtype=torch.int64)
    grid = words.view(-1, _DIGEST_WIDTH)
    lines = (grid.sum(0), grid.sum(1), data[whole:].long())
    odd_numbers = (2 * torch.arange(len(line), device=line.device) + 1 for line in lines)
    return torch.stack([(line * odd).sum() for line, odd in zip(lines, odd_numbers, strict=True)])
