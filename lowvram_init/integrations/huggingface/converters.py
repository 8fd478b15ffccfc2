"""Run diffusers' own key converters on meta tensors, to learn which stored rows each of a model's tensors is."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.stored import Rows, StoredTensor, as_rows

Converter = Callable[..., Mapping[str, Tensor]]
aten = torch.ops.aten
# Any split into ten shares or fewer leaves whole rows, and so does cutting off a published model's q, k and v.
_DIVISIBLE_HEIGHT = 5040 * 64
_NO_FILE = WeightFile(Path(), 0, download=lambda: None)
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


_KREA_2 = (
    (r"^first\.", "img_in."), (r"^tmlp\.0", "time_embed.linear_1"), (r"^tmlp\.2", "time_embed.linear_2"),
    (r"^tproj\.1", "time_mod_proj"), (r"^txtmlp\.0", "txt_in.norm"), (r"^txtmlp\.1", "txt_in.linear_1"),
    (r"^txtmlp\.3", "txt_in.linear_2"), (r"^txtfusion\.", "text_fusion."), (r"^blocks\.", "transformer_blocks."),
    (r"^last\.", "final_layer."), (r"\.mod(ulation)?\.lin$", ".scale_shift_table"), (r"\.scale$", ".weight"),
    (r"\.attn\.w([qkv])\.", r".attn.to_\1."), (r"\.attn\.wo\.", ".attn.to_out.0."),
    (r"\.attn\.gate\.", ".attn.to_gate."), (r"\.qknorm\.([qk])norm\.", r".norm_\1."), (r"\.mlp\.", ".ff."),
    (r"\.prenorm\.", ".norm1."), (r"\.postnorm\.", ".norm2."),
)  # fmt: skip


def renamed(name: str, rules: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _rename_krea_2(checkpoint: Mapping[str, Tensor], **ignored: object) -> dict[str, Tensor]:
    """The diffusers that vLLM-Omni pins has the model, but no converter for it."""
    converted = {}
    for name, tensor in checkpoint.items():
        converted[renamed(name, _KREA_2)] = tensor.view(6, -1) if name.endswith(".mod.lin") else tensor
    return converted


_OUR_OWN: dict[str, Converter] = {
    "QwenImage21Transformer2DModel": _split_gate_up,
    "Krea2Transformer2DModel": _rename_krea_2,
}


def find_converter(class_name: str) -> Converter | None:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    entry = known.get(class_name) or known.get(_LAID_OUT_AS.get(class_name))
    if entry is None:
        return _OUR_OWN.get(class_name)
    converter: Converter = entry["checkpoint_mapping_fn"]
    return converter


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
