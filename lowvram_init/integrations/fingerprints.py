"""Short texts that change whenever a call's arguments, a tokenizer or an encoder does."""

import dataclasses
import enum
import inspect
from collections.abc import Iterable, Mapping, Sized
from pathlib import PurePath

import torch
import xxhash
from PIL import Image
from torch import Tensor, nn

from lowvram_init.checkpoint.files import memory_of
from lowvram_init.integrations.module_state import has_own_hooks, is_from_a_library, keeps_state
from lowvram_init.offload.digests import digests_of
from lowvram_init.offload.state import OffloadGroup
from lowvram_init.quant.formats.torchao import plain_tensors

PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, PurePath, torch.dtype, torch.device)
_CONTAINERS = (Mapping, list, tuple, set, frozenset)
_MOST_ITEMS = 512  # A longer attribute is a vocabulary, which is known by its length.
_MODULES_OWN = vars(nn.Module()).keys() - {"training"}


class UnknownError(Exception):
    """No fingerprint can vouch for this value."""


def _hashed(description: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(description).encode(errors="backslashreplace"))


def of_arguments(arguments: object) -> str:
    return _hashed(_contents(arguments))


def _contents(value: object) -> object:
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, Mapping):
        return {"items": [_contents(item) for item in value.items()]}
    if isinstance(value, list | tuple):
        return type(value), [_contents(item) for item in value]
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.getpalette(), value.info, xxhash.xxh3_128_hexdigest(value.tobytes())
    if type(value) is Tensor and value.is_cpu:
        dense = value.contiguous()
        return value.dtype, value.shape, xxhash.xxh3_128_hexdigest(memory_of(dense) if dense.numel() else b"")
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        return type(value), _contents(vars(value))
    raise UnknownError


def of_attribute(value: object) -> str:
    """Of something that a pipeline holds and that is no model, such as a template, a tokenizer or a method."""
    if isinstance(value, Tensor):
        return of_arguments(value)
    return _hashed(_settings(value, depth=2))


def _settings(value: object, depth: int) -> object:
    """An object is known by its plain attributes, and by those of the objects in it down to `depth`."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, _CONTAINERS):
        items = value.items() if isinstance(value, Mapping) else value
        return len(value) if len(value) > _MOST_ITEMS else [_settings(item, depth) for item in items]
    if inspect.isroutine(value) and depth and not is_from_a_library(value):
        raise UnknownError  # The user's own code may depend on anything.
    if not depth or not hasattr(value, "__dict__") or isinstance(value, nn.Module | Tensor | type):
        return type(value)
    size = len(value) if isinstance(value, Sized) else None  # Adding a token shows only here.
    return type(value), id(value), size, _settings(vars(value), depth - 1)


def of_structure(model: nn.Module) -> str:
    """Of all but its weights: its layers, their configs, and which of PEFT's adapters are on and at what scale."""
    configs: dict[int, object] = {}
    layers = []
    for name, layer in model.named_modules():
        if keeps_state(layer) or has_own_hooks(layer):
            raise UnknownError
        own = {key: value for key, value in vars(layer).items() if key not in _MODULES_OWN and value is not None}
        if "config" in own and id(own["config"]) not in configs:
            configs[id(own["config"])] = _settings(own["config"], depth=1)
        plain = {key: _settings(value, 0) for key, value in own.items() if isinstance(value, PLAIN + _CONTAINERS)}
        layers.append((name, type(layer), plain))
    return _hashed((layers, configs))


def _version_of(group: OffloadGroup) -> object:
    """A state dict that was taken earlier still shares the host's copy, and a write to it shows in the counters."""
    copies = [segment.data for segment in group.segments if isinstance(segment.data, Tensor)]
    return group.host_version, sum(copy._version for copy in copies if not copy.is_inference())


def of_weights(model: nn.Module, groups: Iterable[OffloadGroup]) -> str:
    """Tensors are summed where they are, since a write through `.data` shows nowhere else. It waits for the card.

    An offloaded group is not read. Code can reach its values only through the group, which counts such occasions.
    """
    versions: dict[Tensor, object] = {}
    for group in groups:
        versions |= dict.fromkeys(group.tensors, _version_of(group)) if group.offloaded else {}
    offloaded = []
    by_device: dict[torch.device, list[Tensor]] = {}
    for name, whole in (*model.named_parameters(), *model.named_buffers()):
        for tensor in plain_tensors(whole):
            if tensor in versions:
                offloaded.append((name, versions[tensor]))
            elif tensor.is_meta:
                raise UnknownError
            elif tensor.numel():
                by_device.setdefault(tensor.device, []).append(tensor)
    return _hashed((offloaded, [digests_of(tensors) for tensors in by_device.values()]))
