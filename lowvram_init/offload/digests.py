"""Notice that tensors have changed, where they are and with one wait for the card."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_WIDTH = 256


def digests_of(tensors: Sequence[Tensor]) -> list[object]:
    """Values that change when a tensor does. Its version counter would miss a write through `.data`.

    Each sum is weighted by position, so that moving values shows too. A request digests all the encoders' weights on
    the card, so the launches for each tensor are few.
    """

    @functools.lru_cache(maxsize=4)
    def odd_numbers(count: int) -> Tensor:
        return 2 * torch.arange(count, device=tensors[0].device) + 1

    sums = [[(line * odd_numbers(len(line))).sum() for line in _lines(tensor.data)] for tensor in tensors]
    values = iter(torch.stack([one for own in sums for one in own]).tolist())
    return [
        (tensor.shape, tensor.dtype, [next(values) for _ in own]) for tensor, own in zip(tensors, sums, strict=True)
    ]


def _lines(tensor: Tensor) -> Iterator[Tensor]:
    """The sums of its words by column and by row, and its last bytes. No temporary has the tensor's size."""
    data = tensor.reshape(-1).view(torch.uint8)
    whole = 0 if data.storage_offset() % 8 else len(data) - len(data) % (8 * _WIDTH)
    if whole:
        grid = data[:whole].view(torch.int64).view(-1, _WIDTH)
        yield grid.sum(0)
        yield grid.sum(1)
    if whole < len(data) or not whole:
        yield data[whole:].long()
