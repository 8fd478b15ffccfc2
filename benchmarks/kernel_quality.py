"""Put trained weights through the CPU code of each kernel that a card takes by default.

Each figure is the relative error of the model's output against the unquantized one, in float32 on the CPU. The exit
status is 1 if a kernel is further off than the reference. For a W8A8 kernel, that is the reference with its activations
rounded in plain PyTorch.
"""

import argparse
import dataclasses
import logging
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import rig  # noqa: F401 - it puts the helpers on the path

# isort: split
import makers
import torch
import torch.nn.functional as F
import transformers
from format_quality import language_outputs
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn

import lowvram_init
from lowvram_init.quant.choice import candidates
from lowvram_init.quant.kernels import Kernel
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.quant.linear import QuantizedLinear
from lowvram_init.system.sizes import table

MODELS = ("google/flan-t5-base", "google/vit-base-patch16-224")
MADE = ("int8", "int8-convrot", "int4", "fp8")
READ = {"ComfyUI's FP8": "fp8", "NVFP4": "nvfp4", "Q4_1": "Q4_1"}
NOISE = {False: 1.01, True: 1.1}  # by whether activations are rounded: a last bit can tip that rounding


@dataclasses.dataclass(frozen=True)
class RoundedReference(Reference):
    """W8A8's own rounding, with no kernel's code."""

    def run(self, x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        tokens, rows = self.format.kernel_format, self.rotated(x).reshape(-1, x.shape[-1])
        rounded = tokens.decode(tokens.quantize(rows), x.dtype).view(x.shape)
        return F.linear(rounded, self.format.decode_rotated(tensors, x.dtype), bias)


def outputs(name: str, model: Any) -> Tensor:
    if "t5" in name:
        return language_outputs(name, model)
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).convert("RGB")
    pixels = transformers.AutoImageProcessor.from_pretrained(name)([photo, photo.rotate(90)], return_tensors="pt")
    return model(**pixels, output_hidden_states=True).hidden_states[-1]


def quantized_models(name: str, folder: Path) -> Iterator[tuple[str, nn.Module]]:
    def load(**options: Any) -> Any:
        return lowvram_init.load(name, device="cpu", dtype=torch.float32, **options)

    for format in MADE:
        yield format, load(quantization=format)
    state = {key: value.clone() for key, value in load().state_dict().items()}
    layers = [key for key, value in state.items() if value.dim() == 2 and ".layer" in key and min(value.shape) > 256]
    for label, kind in READ.items():
        is_gguf = kind in makers.GGUF_TYPES
        path = folder / f"{kind}.{'gguf' if is_gguf else 'safetensors'}"
        (makers.write_gguf if is_gguf else makers.write_comfy)(path, state, dict.fromkeys(layers, kind))
        yield label, load(weights=path)


def with_kernel(model: nn.Module, kernel: Kernel) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            parameter = layer.quantized["weight"]
            layer.quantized["weight"] = parameter._replace(
                kernel=dataclasses.replace(kernel, format=layer.kernel.format)
            )
    return model


@torch.no_grad()
def errors(name: str) -> Iterator[tuple[str, str, float, float, bool]]:
    """For each format and kernel: its error, the reference's, and whether that is within its bound."""
    exact = outputs(name, lowvram_init.load(name, device="cpu", dtype=torch.float32))

    def error(model: nn.Module, kernel: Kernel) -> float:
        return float((outputs(name, with_kernel(model, kernel)) - exact).norm() / exact.norm())

    with tempfile.TemporaryDirectory() as folder:
        for label, model in quantized_models(name, Path(folder)):
            format = next(layer.kernel.format for layer in model.modules() if isinstance(layer, QuantizedLinear))
            *kernels, reference = candidates(format)
            bounds = {False: error(model, reference)}
            if any(kernel.activations for kernel in kernels):
                bounds[True] = error(model, RoundedReference(format))
            for kernel in kernels:
                if label in READ or not kernel.needs_one_scale:
                    found, rounds = error(model, kernel), kernel.activations is not None
                    yield label, kernel.label, found, bounds[rounds], found <= NOISE[rounds] * bounds[rounds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    logging.getLogger("lowvram_init").setLevel(logging.WARNING)
    rows, failed = [["model", "format", "kernel", "error", "reference", ""]], False
    for name in parser.parse_args().models:
        for format, kernel, found, bound, is_close in errors(name):
            rows.append([name, format, kernel, f"{found:.2%}", f"{bound:.2%}", "" if is_close else "FAIL"])
            print(*rows[-1], file=sys.stderr, flush=True)
            failed |= not is_close
    print(table(rows, left=3))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
