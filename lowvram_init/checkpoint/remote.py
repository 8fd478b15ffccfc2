"""Read the header of a file that is still on the Hub, and its layers' settings, in few requests."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from lowvram_init.system.sizes import MIB

if TYPE_CHECKING:
    from lowvram_init.checkpoint.stored import StoredTensor

_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"
# The small tensors that a source reads for each quantized layer, before it can say what the layer is.
_SETTING = re.compile(rf"(.*)\.(comfy_quant|weight_codebook|weight\.(nested_)?quant_map|{re.escape(_NF4_STATE)})")
_LARGEST_SETTING = 1 << 16
_THREADS = 8
_is_sampling: ContextVar[bool] = ContextVar("lowvram_is_sampling", default=False)


@contextlib.contextmanager
def sampling_settings() -> Iterator[None]:
    """Inside, one layer's settings stand for those of layers that are stored alike. No weight may be loaded so."""
    token = _is_sampling.set(True)
    try:
        yield
    finally:
        _is_sampling.reset(token)


class _Setting(NamedTuple):
    offset: int
    size: int
    likeness: Hashable  # It is equal for layers that are stored alike.


class RemoteFile:
    """The bytes of a file that have been asked for so far.

    The first request reads well past the start, and so takes most headers whole. A quantized file also has a few
    bytes of settings for each layer. Those of one name usually lie together, and the first that is read brings them
    all. NVFP4's and NF4's lie between the weights instead. A load then reads them on several threads, and a plan, whose
    sizes do not depend on their values, reads one of each likeness.
    """

    def __init__(self, size: int, request: Callable[[int, int], bytes]) -> None:
        self._size, self._request = size, request
        self._head = b""
        self._is_header_known = False
        self._groups: dict[int, list[_Setting]] = {}  # By a setting's offset, all the settings of its name.
        self._ranges: dict[tuple[int, int], bytes] = {}

    def expect(self, tensors: Mapping[str, StoredTensor]) -> None:
        """`tensors` are in the order of the file."""
        self._is_header_known = True
        by_name: dict[str, list[_Setting]] = {}
        for name, tensor in tensors.items():
            found = _SETTING.fullmatch(name)
            if found and 0 < tensor.nbytes <= _LARGEST_SETTING:
                group = by_name.setdefault(found[2], [])
                group.append(_Setting(tensor.offset, tensor.nbytes, _likeness(found[1], tensor, tensors)))
                self._groups[tensor.offset] = group

    def read(self, offset: int, count: int) -> bytes:
        end = offset + count
        if end <= len(self._head) or (offset <= len(self._head) and not self._is_header_known):
            self._extend_head(end)
            return self._head[offset:end]
        if (offset, count) in self._ranges:
            return self._ranges[offset, count]
        group = self._groups.get(offset, [])
        wanted = next((setting for setting in group if setting[:2] == (offset, count)), None)
        if wanted is None:
            return self._request(offset, count)
        return self._read_setting(wanted, group)

    def _extend_head(self, end: int) -> None:
        known = len(self._head)
        if end > known:
            # A header that is longer than the first request is a GGUF's, with a tokenizer of several MiB.
            ahead = 16 * MIB if known >= MIB else min(MIB, self._size // 256)
            self._head += self._request(known, min(max(end, ahead), self._size) - known)

    def _read_setting(self, wanted: _Setting, group: Sequence[_Setting]) -> bytes:
        start, end = group[0].offset, group[-1].offset + group[-1].size
        if end - start <= max(_LARGEST_SETTING, min(32 * MIB, self._size // 50)):
            data = self._request(start, end - start)
            for offset, size, _ in group:
                self._ranges[offset, size] = data[offset - start : offset - start + size]
        elif _is_sampling.get():
            # Only JSON differs in length, and spaces after it change nothing.
            sample = min((own for own in group if own.likeness == wanted.likeness), key=lambda own: own.size)
            self._request_each([sample])
            return self._ranges[sample.offset, sample.size].ljust(wanted.size)
        else:
            self._request_each(group)
        return self._ranges[wanted.offset, wanted.size]

    def _request_each(self, settings: Sequence[_Setting]) -> None:
        missing = [(offset, size) for offset, size, _ in settings if (offset, size) not in self._ranges]
        with ThreadPoolExecutor(_THREADS) as threads:
            answers = threads.map(lambda span: self._request(*span), missing)
            self._ranges.update(zip(missing, answers, strict=True))


def _likeness(layer: str, setting: StoredTensor, tensors: Mapping[str, StoredTensor]) -> Hashable:
    weight = tensors.get(f"{layer}.weight")
    if weight is None or not weight.shape:
        return layer
    if setting.name.endswith(_NF4_STATE):
        # It holds the layer's shape, which only the same layer of another block is sure to share.
        return re.sub(r"\.\d+\.", "..", layer, count=1), weight.nbytes
    if setting.name.endswith("quant_map"):
        return setting.nbytes
    # A rotation's size, which the settings hold, must divide the layer's width.
    return setting.nbytes, weight.dtype, math.gcd(weight.shape[-1], 128)
