"""Compare our formats with torchao's, per-tensor FP8 and bitsandbytes' NF4, on trained weights and the same layers.

Each figure is the relative error against the unquantized model, in float32 on the CPU. Exit status 1 means that one
of ours is worse than its peer by more than the noise.
"""

import argparse
import copy
import json
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

import lowvram_init
from lowvram_init.system.sizes import table

NOISE = 1.05
SEED = 1
TEXTS = [
    "The lighthouse keeper counted the ships each night, and wrote their names in a green book.",
    "To sort a list in Python, call sorted on it, or use the list's own sort method to change it in place.",
    "Water boils at a lower temperature on a mountain, because the air above it presses down less.",
    "She packed bread, two apples and a map, and set out before the sun had cleared the hills.",
    "A prime number has exactly two divisors. The first five are 2, 3, 5, 7 and 11.",
    "The committee met on Tuesday and agreed to repair the bridge before the winter rains.",
]
TORCHAO = {"int8": Int8WeightOnlyConfig, "fp8": Float8WeightOnlyConfig}
PEERS = {
    "int8": "torchao int8",
    "fp8": "torchao fp8",
    "int8-convrot": "int8",
    "int8-convrot w8a8": "int8 w8a8",
    "int4": "nf4",
}


def language_outputs(name: str, model: Any) -> Tensor:
    tokenizer, outputs = transformers.AutoTokenizer.from_pretrained(name), []
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        logits = model(ids, **{"labels": ids} if model.config.is_encoder_decoder else {}).logits
        outputs.append((logits - logits.mean(-1, keepdim=True)).flatten())  # softmax ignores the mean
    return torch.cat(outputs)


def denoiser_outputs(name: str, model: Any) -> Tensor:
    noise = torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(SEED))
    return model(noise, torch.linspace(0, 999, len(noise)).long()).sample


MODELS: dict[str, Callable[[str, Any], Tensor]] = {
    "google/ddpm-cifar10-32": denoiser_outputs,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language_outputs,
    "google-t5/t5-small": language_outputs,
    "google/flan-t5-small": language_outputs,
}


def with_torchao(model: nn.Module, layers: set[str], format: str) -> nn.Module:
    model = copy.deepcopy(model)
    quantize_(model, TORCHAO[format](set_inductor_config=False), lambda module, name: name in layers)
    return model


def with_per_tensor_fp8(model: nn.Module, layers: set[str]) -> nn.Module:
    model = copy.deepcopy(model)
    for weight in (model.get_parameter(f"{name}.weight") for name in layers):
        scale = weight.abs().max() / 448
        weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
    return model


def with_nf4(model: nn.Module, layers: set[str]) -> nn.Module:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = copy.deepcopy(model)
    for weight in (model.get_parameter(f"{name}.weight") for name in layers):
        weight.copy_(dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4")))
    return model


@torch.no_grad()
def errors(name: str) -> dict[str, float]:
    def load(quantization: str | None, kernel: str | None = None) -> Any:
        return lowvram_init.load(name, quantization=quantization, kernel=kernel, device="cpu", dtype=torch.float32)

    def distance(outputs: Tensor) -> float:
        return float((outputs - exact).norm() / exact.norm())

    def error(model: nn.Module) -> float:
        return distance(MODELS[name](name, model))

    original = type(load(None)).from_pretrained(name, torch_dtype=torch.float32, use_safetensors=True)
    exact = MODELS[name](name, original)
    found = {"unquantized": error(load(None))}
    for format in TORCHAO:
        ours = load(format)
        layers = {path for path, module in ours.named_modules() if hasattr(module, "weight_scale")}
        found |= {format: error(ours), f"torchao {format}": error(with_torchao(original, layers, format))}
    found["per-tensor fp8"] = error(with_per_tensor_fp8(original, layers))
    found |= {format: error(load(format)) for format in ("int8-convrot", "int4")}
    found |= {f"{format} w8a8": error(load(format, "w8a8")) for format in ("int8", "int8-convrot")}
    return found | {"nf4": error(with_nf4(original, layers)), "layers": len(layers)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    logging.getLogger("lowvram_init").setLevel(logging.WARNING)
    found = {name: errors(name) for name in MODELS}
    rows = [["model", *next(iter(found.values()))]]
    rows += [[name, *(str(v) if k == "layers" else f"{v:.3%}" for k, v in row.items())] for name, row in found.items()]
    print(json.dumps(found, indent=2) if args.json else table(rows))
    return int(any(row[ours] > NOISE * row[peer] for row in found.values() for ours, peer in PEERS.items()))


if __name__ == "__main__":
    sys.exit(main())
