"""Run diffusers' own key converters on meta tensors, to learn which stored rows each of a model's tensors is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor, as_rows

Converter = Callable[..., Mapping[str, Tensor]]
aten = torch.ops.aten
# Classes with no converter of their own, whose original files are laid out as another's.
_LAID_OUT_AS = {
    "AutoencoderKLQwenImage": "AutoencoderKLWan",
    "AutoencoderKLQwenImage21": "AutoencoderKLWan",
    "AutoencoderKLFlux2": "AutoencoderKL",
}


def _split_gate_up(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    """Qwen-Image-2.1, for the diffusers that vLLM-Omni pins, which lacks the model."""
    converted = {}
    for name, tensor in checkpoint.items():
        if name.endswith("img_mlp.gate_up.weight"):
            converted[name.replace("gate_up", "gate_layer")], converted[name.replace("gate_up", "proj")] = tensor.chunk(
                2
            )
        else:
            converted[name] = tensor
    return converted


def find_converter(class_name: str) -> Converter | None:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    entry = known.get(class_name) or known.get(_LAID_OUT_AS.get(class_name))
    if entry is None:
        return _split_gate_up if class_name == "QwenImage21Transformer2DModel" else None
    converter: Converter = entry["checkpoint_mapping_fn"]
    return converter


class _RowTracer(TorchDispatchMode):
    """Views are followed by their storage, and concatenations are recorded."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[StoredTensor, Tensor]] = {}  # the tensor keeps its storage's address taken

    def stand_in(self, stored: StoredTensor) -> Tensor:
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
                return self.stand_in(StoredTensor.joined(parts[0].name, [Rows(p, 0, p.shape[0]) for p in parts]))
        if func is aten.split_with_sizes.default and (len(args) == 2 or args[2] == 0):
            # FLUX's converter knows the proportions, but takes the published width for granted.
            return func(args[0], [size * len(args[0]) // sum(args[1]) for size in args[1]])
        return func(*args, **kwargs or {})


def convert(checkpoint: Checkpoint, converter: Converter, config: Mapping[str, Any]) -> Checkpoint | None:
    """The tensors under the model's names, or None where the converter does not take them.

    Those that it drops keep their own names, so that the audit finds them.
    """
    tracer = _RowTracer()
    stand_ins = {name: tracer.stand_in(stored.renamed(name)) for name, stored in checkpoint.items()}
    try:
        with tracer:
            outputs = converter(checkpoint=stand_ins, config=config)
        found = {name: tracer.stored(tensor) for name, tensor in outputs.items()}
    except Exception:  # on another model's keys, a converter raises whatever it trips over
        return None
    used = {run.tensor.name for stored in found.values() for run in stored.runs} | {s.name for s in found.values()}
    dropped = {name: stored for name, stored in checkpoint.items() if name not in used}
    return {name: stored.renamed(name) for name, stored in (dropped | found).items()}
