"""Checkpoints of other tools, which would load to the right shapes and the wrong values."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.header import foreign_file, parse_header
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import CheckpointError

_USE_ORIGINAL = "Use the model's original BF16, F16 or F32 folder: lowvram quantizes it while loading."
_COMFY_SUFFIXES = ("scaled_fp8", ".scale_weight", ".comfy_quant")
_SCALE_SUFFIXES = (
    ".weight_scale", ".weight_scale_inv", ".weight_scale_2", ".weight_packed", ".qweight", ".qzeros", ".wscales",
    ".SCB", ".absmax", ".quant_map", ".weight._scale", "._weight_scale", "._weight_qdata",
)  # fmt: skip
_PICKLES = (".bin", ".pth", ".pt", ".ckpt", ".pkl")


def refuse_quantized_config(path: Path, config: Mapping[str, Any]) -> None:
    if found := config.get("quantization_config"):
        method = (found.get("quant_method") or found.get("quant_algo")) if isinstance(found, dict) else found
        raise CheckpointError(
            f"{path} has a quantization_config ({method or 'unnamed'}): the weights are already quantized. "
            f"{_USE_ORIGINAL}"
        )


def refuse_quantized_tensors(tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        if name.endswith(_COMFY_SUFFIXES) or name.startswith("model.diffusion_model."):
            raise CheckpointError(f"{tensor.path} is a ComfyUI checkpoint: it holds {name!r}. {_USE_ORIGINAL}")
    for name, tensor in tensors.items():
        narrow = tensor.dtype.itemsize == 1 and (tensor.dtype.is_floating_point or name.endswith("weight"))
        if narrow or name.endswith(_SCALE_SUFFIXES):
            raise CheckpointError(
                f"{tensor.path} is already quantized: it holds {name!r} ({tensor.dtype}). {_USE_ORIGINAL}"
            )


def refuse_other_formats(folder: Path, names: Sequence[str]) -> NoReturn:
    """Say why a folder with no safetensors weights cannot load."""
    for name in names:
        if name.endswith(".gguf"):
            raise CheckpointError(f"{folder / name} is a GGUF file. {_USE_ORIGINAL}")
        if name.endswith(_PICKLES):
            raise CheckpointError(
                f"{folder} has only pickled weights ({name}). A pickle can run code, so it is never opened. "
                "Use a safetensors release of the model."
            )
    raise CheckpointError(f"{folder} holds no safetensors weights. Check the path, or download them.")


def refuse_single_file(path: Path) -> NoReturn:
    try:
        file = WeightFile(path, path.stat().st_size)
        if path.suffix == ".safetensors":
            refuse_quantized_tensors(parse_header(file).tensors)
        elif path.suffix != ".json" and (foreign := foreign_file(file.read(0, 64))):
            raise CheckpointError(f"{path} {foreign}")
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Check its permissions.") from error
    raise CheckpointError(f"{path} is a single file. Give the folder that holds model_index.json or config.json.")
