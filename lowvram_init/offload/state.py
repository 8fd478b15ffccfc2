"""One group's tensors, and their copy off the card."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.system import allocator, host_memory

_ALIGNMENT = 256  # what matmul libraries ask of a weight's address


class Segment(NamedTuple):
    offset: int  # in the group's flat layout
    data: Tensor  # bytes on the host


class OffloadState:
    """An offloaded group's tensors are empty ones on the card: the right device and dtype, and loud if used."""

    def __init__(
        self,
        name: str,
        modules: Sequence[nn.Module],
        tensors: Sequence[Tensor],
        device: torch.device,
        mapped: Sequence[Tensor | None] | None = None,
        is_table: bool = False,
    ) -> None:
        """`mapped` has a file's view of each tensor that has one. Tensors that are on the host start offloaded."""
        self.name, self.modules, self.tensors, self.device, self.is_table = name, modules, tensors, device, is_table
        self._mapped = mapped or [None] * len(tensors)
        self._layouts = [(tensor.shape, tensor.stride(), tensor.nbytes) for tensor in tensors]
        self._offsets, self.nbytes = [], 0
        for tensor in tensors:
            self._offsets.append(self.nbytes)
            self.nbytes += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._placeholders = [torch.empty(0, dtype=tensor.dtype, device=device) for tensor in tensors]
        self.segments: list[Segment] = []
        self.pinned = False
        if tensors[0].is_cpu:
            self._keep([tensor.data for tensor in tensors])

    @property
    def offloaded(self) -> bool:
        return bool(self.segments)

    @property
    def host_cost(self) -> int:
        """The anonymous memory that being offloaded takes."""
        return sum(size for (*_, size), view in zip(self._layouts, self._mapped, strict=True) if view is None)

    def _keep(self, copies: Sequence[Tensor]) -> None:
        self.segments = [Segment(offset, _flat(copy)) for offset, copy in zip(self._offsets, copies, strict=True)]
        self.unbind()

    def offload(self) -> None:
        copies = [
            host_memory.empty([tensor.nbytes], torch.uint8).copy_(_flat(tensor.data)) if view is None else view
            for tensor, view in zip(self.tensors, self._mapped, strict=True)
        ]
        self._keep(copies)

    def restore(self) -> None:
        for tensor, copy in zip(self.tensors, [copy.to(self.device) for copy in self.host_tensors()], strict=True):
            tensor.data = copy
        self.segments, self.pinned = [], False

    def pin(self) -> bool:
        """Repack into pinned memory. Its allocator rounds up to powers of two, so ask for nothing else."""
        grain = 1 << max(self.nbytes.bit_length() - 8, 0)  # wastes under 1%
        size = -(-self.nbytes // grain) * grain
        packed, offset = [], 0
        for bit in reversed(range(size.bit_length())):
            if size >> bit & 1:
                if (data := allocator.pinned_bytes(1 << bit)) is None:
                    return False
                packed.append(Segment(offset, data[: self.nbytes - offset]))
                offset += 1 << bit
        _copy_overlaps(self.segments, packed)
        self.segments, self.pinned = packed, True
        return True

    def host_tensors(self) -> list[Tensor]:
        """The group's values while it is offloaded."""
        segments = self.segments
        if self.pinned:
            sizes = zip(self._offsets, self._layouts, strict=True)
            segments = [Segment(offset, host_memory.empty([size], torch.uint8)) for offset, (*_, size) in sizes]
            _copy_overlaps(self.segments, segments)
        return [self._shaped(index, segment.data) for index, segment in enumerate(segments)]

    def _shaped(self, index: int, data: Tensor) -> Tensor:
        shape, stride, _ = self._layouts[index]
        return data.view(self.tensors[index].dtype).as_strided(shape, stride)

    def bind(self, buffer: Tensor) -> None:
        """Point the tensors at their places in a card buffer that holds the flat layout."""
        for index, (offset, (*_, size)) in enumerate(zip(self._offsets, self._layouts, strict=True)):
            self.tensors[index].data = self._shaped(index, buffer[offset : offset + size])

    def unbind(self) -> None:
        for tensor, placeholder in zip(self.tensors, self._placeholders, strict=True):
            tensor.data = placeholder


def _flat(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor in memory order, transposed or not."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _copy_overlaps(sources: Sequence[Segment], targets: Sequence[Segment]) -> None:
    for source in sources:
        for target in targets:
            start = max(source.offset, target.offset)
            end = min(source.offset + len(source.data), target.offset + len(target.data))
            if start < end:
                part = source.data[start - source.offset : end - source.offset]
                target.data[start - target.offset : end - target.offset].copy_(part)
