"""One group's tensors, and their copy off the card."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowvram_init.checkpoint.files import memory_of
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.system import allocator, host_memory

_ALIGNMENT = 256  # what matmul libraries ask of a weight's address


class HeldTensor(NamedTuple):
    """A loaded tensor, and the range of a file that can stand in for a host copy of it."""

    tensor: Tensor
    stored: StoredTensor | None = None


class Segment(NamedTuple):
    """Some of an offloaded group's bytes: in host memory, or in a file."""

    offset: int  # in the group's flat layout
    data: Tensor | StoredTensor


class OffloadState:
    """An offloaded group's tensors are empty ones on the card: the right device and dtype, and loud if used."""

    def __init__(
        self,
        name: str,
        modules: Sequence[nn.Module],
        held: Sequence[HeldTensor],
        device: torch.device,
        is_table: bool = False,
    ) -> None:
        """Tensors that are on the host start offloaded."""
        self.name, self.modules, self.device, self.is_table = name, modules, device, is_table
        self.tensors = [tensor for tensor, _ in held]
        self.stored = [stored for _, stored in held]
        self._layouts = [(tensor.shape, tensor.stride(), tensor.nbytes) for tensor in self.tensors]
        self._offsets, self.nbytes = [], 0
        for tensor in self.tensors:
            self._offsets.append(self.nbytes)
            self.nbytes += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        # The anonymous memory that being offloaded takes.
        self.host_cost = sum(tensor.nbytes for tensor, stored in held if stored is None)
        self._placeholders = [torch.empty(0, dtype=tensor.dtype, device=device) for tensor in self.tensors]
        self.segments: list[Segment] = []
        self.pinned = False
        for stored in filter(None, self.stored):
            stored.file.hold()
        if self.tensors[0].is_cpu:
            self._keep([stored or _flat(tensor.data) for tensor, stored in held])

    @property
    def offloaded(self) -> bool:
        return bool(self.segments)

    def _keep(self, copies: Sequence[Tensor | StoredTensor]) -> None:
        self.segments = [Segment(offset, copy) for offset, copy in zip(self._offsets, copies, strict=True)]
        self.unbind()

    def offload(self) -> None:
        self._keep([stored or _on_host(tensor) for tensor, stored in zip(self.tensors, self.stored, strict=True)])

    def restore(self) -> None:
        copies = [self.host_tensor(index).to(self.device) for index in range(len(self.tensors))]
        for tensor, copy in zip(self.tensors, copies, strict=True):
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
                packed.append(Segment(offset, self._gather(offset, data[: self.nbytes - offset])))
                offset += 1 << bit
        self.segments, self.pinned = packed, True
        return True

    def host_tensor(self, index: int, mapped: bool = False) -> Tensor:
        """One tensor's values, while the group is offloaded. With `mapped`, a file's are not copied."""
        data = None if self.pinned else self.segments[index].data
        if mapped and isinstance(data, StoredTensor):
            data = _flat(data.map())
        if not isinstance(data, Tensor):
            data = self._gather(self._offsets[index], host_memory.empty([self._layouts[index][2]], torch.uint8))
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
        shape, stride, _ = self._layouts[index]
        return data.view(self._placeholders[index].dtype).as_strided(shape, stride)

    def bind(self, buffer: Tensor) -> None:
        """Point the tensors at their places in a card buffer that holds the flat layout."""
        for index, (offset, (*_, size)) in enumerate(zip(self._offsets, self._layouts, strict=True)):
            self.tensors[index].data = self._shaped(index, buffer[offset : offset + size])

    def bind_on_host(self) -> None:
        for index, tensor in enumerate(self.tensors):
            tensor.data = self.host_tensor(index, mapped=True)

    def unbind(self) -> None:
        for tensor, placeholder in zip(self.tensors, self._placeholders, strict=True):
            tensor.data = placeholder


def copy_bytes(target: Tensor, source: Tensor | StoredTensor, start: int) -> None:
    """A file is read and not mapped: were it cut short, touching its pages would kill the process."""
    if isinstance(source, Tensor):
        target.copy_(source[start : start + len(target)])
    else:
        source.read_into(memory_of(target), start)


def _flat(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor in memory order, transposed or not."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _on_host(tensor: Tensor) -> Tensor:
    return host_memory.empty([tensor.nbytes], torch.uint8).copy_(_flat(tensor.data))
