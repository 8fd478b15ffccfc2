"""Checkpoints that we do not read, which would load to the right shapes and the wrong values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN
from lowvram_init.checkpoint.suffixes import is_gguf
from lowvram_init.errors import CheckpointError

if TYPE_CHECKING:
    from lowvram_init.checkpoint.stored import StoredTensor

_USE_ORIGINAL = "Use the model's original BF16, F16 or F32 weights, or a kind that docs/checkpoints.md lists."
_SCALE_SUFFIXES = (
    ".weight_scale", ".weight_scale_inv", ".weight_scale_2", ".weight_packed", ".qweight", ".qzeros", ".wscales",
    ".SCB", ".absmax", ".quant_map", ".weight._scale", "._weight_scale", "._weight_qdata", "scaled_fp8",
    ".scale_weight", ".comfy_quant", ".weight_s_rel", ".weight_s_channel", ".pre_quant_scale",
)  # fmt: skip
_PICKLES = (".bin", ".pth", ".pt", ".ckpt", ".pkl")


def foreign_file(start: bytes) -> str | None:
    """What a file is, and what to do about it, where its first bytes show that it is not the file it claims to be."""
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return None  # a header's length can spell anything below
    if start.startswith(b"GGUF"):
        return "is a GGUF file. End its name in .gguf, and give it in the components option."
    if start.startswith(b"PK\x03\x04") or (start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")):
        return "is a pickle, which can run code, so it is never opened. Use the model's safetensors weights."
    if start.lstrip().startswith((b"<", b'{"', b"{\n", b"{ ")):
        return f"is a saved error page, not weights. Log in if the model is gated. {DOWNLOAD_AGAIN}"
    return None


def is_known_quantization(config: object) -> bool:
    """Whether a folder's `quantization_config` is one that our sources read in full from the tensors."""
    if not isinstance(config, dict):
        return False
    method = config.get("quant_method")
    if method == "bitsandbytes" or (method is None and "bnb_4bit_quant_type" in config):
        return config.get("bnb_4bit_quant_type") == "nf4" and not config.get("load_in_8bit")
    if method == "compressed-tensors":
        return config.get("format") == "float-quantized" and not config.get("transform_config")
    return method in ("fp8", "fbgemm_fp8") or (method in (None, "modelopt") and config.get("quant_algo") == "FP8")


def refuse_quantized_config(path: Path, found: Any) -> None:
    """`found` is the file's `quantization_config`, if it has one."""
    if found:
        method = (found.get("quant_method") or found.get("quant_algo")) if isinstance(found, dict) else found
        raise CheckpointError(
            f"{path} has a quantization_config ({method or 'unnamed'}): the weights are already quantized, in a way "
            f"that cannot be read here. {_USE_ORIGINAL}"
        )


def refuse_quantized_tensors(tensors: Mapping[str, StoredTensor]) -> None:
    """Any that no source has accounted for."""
    for name, tensor in tensors.items():
        is_weight = name.endswith("weight") and not tensor.dtype.is_floating_point
        is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point
        if is_weight or is_narrow or name.endswith(_SCALE_SUFFIXES):
            raise CheckpointError(
                f"{tensor.path} is already quantized, in a way that cannot be read here: it holds {name!r} "
                f"({tensor.dtype}). {_USE_ORIGINAL}"
            )


def refuse_other_formats(folder: Path, names: Sequence[str]) -> NoReturn:
    """Say why a folder with no safetensors weights cannot load."""
    for name in names:
        if is_gguf(name):
            raise CheckpointError(
                f"{folder / name} is a GGUF file. Name the file in the components option, or as weights= in load."
            )
        if name.lower().endswith(_PICKLES):
            raise CheckpointError(
                f"{folder} has only pickled weights ({name}). A pickle can run code, so it is never opened. "
                "Use a safetensors release of the model."
            )
    raise CheckpointError(f"{folder} holds no safetensors weights. Check the path, or download them.")
