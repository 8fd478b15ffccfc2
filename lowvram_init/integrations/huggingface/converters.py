"""Run diffusers' own key converters on meta tensors, to learn which stored rows each of a model's tensors is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor, as_rows
from lowvram_init.integrations.families.family import FAMILIES, Converter

aten = torch.ops.aten
# Any split into ten shares or fewer leaves whole rows, and so does cutting off a published model's q, k and v.
_DIVISIBLE_HEIGHT = 5040 * 64
_NO_FILE = WeightFile(Path(), 0, download=lambda: None)


def find_converter(class_name: str) -> Converter | None:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    names = [class_name, *(family.laid_out_as[class_name] for family in FAMILIES if class_name in family.laid_out_as)]
    for name in names:
        for family in FAMILIES:
            if name in family.converters:
                return family.converters[name]
        if name in known:
            return known[name]["checkpoint_mapping_fn"]
    return None


class _RowTracer(TorchDispatchMode):
    """Views are followed by their storage, and concatenations are recorded."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[StoredTensor, Tensor]] = {}  # the tensor keeps its storage's address taken

    def placeholder(self, stored: StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=torch.float32, device="meta")
        self._known[tensor.untyped_storage()._cdata] = (stored, tensor)
        return tensor

    def stored(self, view: Tensor) -> StoredTensor:
        """Raises ValueError where `view` is anything but whole rows."""
        whole, _ = self._known.get(view.untyped_storage()._cdata, (None, None))
        if whole is None or not view.is_contiguous():
            raise ValueError("the converter does arithmetic, or transposes")
        if view.numel() == whole.numel:
            return whole.viewed(view.shape)
        start, rest = divmod(int(view.storage_offset()), as_rows(whole.shape)[1])
        if rest or view.shape[1:] != whole.shape[1:]:
            raise ValueError("the converter splits columns")
        return StoredTensor.joined(whole.name, [Rows(whole, start, len(view))])

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is aten.cat.default and (len(args) == 1 or args[1] == 0):
            parts = [self.stored(part) for part in args[0]]
            if len({part.shape[1:] for part in parts}) == 1:
                return self.placeholder(StoredTensor.joined(parts[0].name, [Rows(p, 0, p.shape[0]) for p in parts]))
        if func is aten.split_with_sizes.default and (len(args) == 2 or args[2] == 0):
            # FLUX's converter knows the proportions, but takes the published width for granted.
            return func(args[0], [size * len(args[0]) // sum(args[1]) for size in args[1]])
        return func(*args, **kwargs or {})


def convert(checkpoint: Checkpoint, converter: Converter, config: Mapping[str, Any]) -> Checkpoint | None:
    """The tensors under the model's names, or None where the converter does not take them.

    Those that it drops keep their own names, so that the audit finds them.
    """
    tracer = _RowTracer()
    placeholders = {name: tracer.placeholder(stored.renamed(name)) for name, stored in checkpoint.items()}
    try:
        with tracer:
            outputs = converter(checkpoint=placeholders, config=config)
        found = {name: tracer.stored(tensor) for name, tensor in outputs.items()}
    except Exception:  # on another model's keys, a converter raises whatever it trips over
        return None
    used = {run.tensor.name for stored in found.values() for run in stored.runs} | {s.name for s in found.values()}
    dropped = {name: stored for name, stored in checkpoint.items() if name not in used}
    return {name: stored.renamed(name) for name, stored in (dropped | found).items()}


class _OnDemand(dict[str, Tensor]):
    """A checkpoint that has whatever tensor a converter asks it for."""

    def __init__(self, make: Callable[[str], Tensor]) -> None:
        super().__init__()
        self._make = make

    def __missing__(self, name: str) -> Tensor:
        return self._make(name)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name, *default) if default or name in self else self._make(name)


def trace_names(
    names: Iterable[str], converter: Converter, config: Mapping[str, Any], on_demand: bool = False
) -> dict[str, list[Rows]]:
    """For each tensor that the converter makes of original tensors with these `names`: the rows that it is made of.

    No shape is known, so all the originals have one height, and the rows show only the order and the shares. With
    `on_demand`, the converter also gets every other tensor that it asks for.
    """
    tracer = _RowTracer()

    def make(name: str) -> Tensor:
        return tracer.placeholder(StoredTensor(name, _NO_FILE, 0, (_DIVISIBLE_HEIGHT, 1), torch.float32))

    checkpoint = _OnDemand(make) if on_demand else {}
    checkpoint.update({name: make(name) for name in names})
    try:
        with tracer:
            outputs = converter(checkpoint=checkpoint, config=config)
        found = {name: tracer.stored(tensor) for name, tensor in outputs.items()}
    except Exception:  # on another model's keys, a converter raises whatever it trips over
        return {}
    return {name: list(stored.runs) or [Rows(stored, 0, stored.shape[0])] for name, stored in found.items()}
