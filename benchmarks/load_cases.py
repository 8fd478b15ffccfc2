"""One case of `load_speed.py`, in a process of its own: `load_cases.py CASE FOLDER FORMAT`."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from lowvram_init import load
from lowvram_init.checkpoint.files import memory_of
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint
from lowvram_init.system import host_memory, huge_pages

DIT = diffusers.QwenImage21Transformer2DModel
Load = Callable[[], object]
stock = functools.partial(DIT.from_pretrained, torch_dtype=torch.bfloat16)


def in_blocks(module: nn.Module, name: str) -> bool:
    """The layers that lowvram quantizes, so that every case does the same work."""
    return isinstance(module, nn.Linear) and name.startswith("transformer_blocks.")


def torchao_config(format: str) -> Any:
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    return {"int8": Int8WeightOnlyConfig, "fp8": Float8WeightOnlyConfig}[format](set_inductor_config=False)


def read_once(model: nn.Module) -> nn.Module:
    """A mapped weight costs nothing until it is read."""
    for parameter in model.parameters():
        parameter.detach().view(-1).view(torch.int64).max()
    return model


def lowvram(folder: Path, format: str) -> Load:
    import llvmlite.binding  # noqa: F401  (`load` imports it late, and imports are not timed)

    return lambda: load(folder, quantization=format, device="cpu")


def export(folder: Path, format: str) -> Load:
    return lambda: read_once(load(folder, device="cpu"))


def floor(folder: Path, format: str) -> Load:
    """Read the files on every core, and fill memory of the result's size, with no arithmetic and no model."""
    tensors = sorted(
        open_checkpoint(Location(Repository(folder))).values(), key=lambda tensor: (tensor.path, tensor.offset)
    )
    chunk, workers = 1 << 20, len(os.sched_getaffinity(0))

    def run() -> object:
        waiting, results = iter(tensors), []

        def work(_: int) -> None:
            buffer = memory_of(scratch := torch.empty(chunk, dtype=torch.uint8))
            for tensor in waiting:
                shrink = 2 if tensor.name.startswith("transformer_blocks.") and len(tensor.shape) == 2 else 1
                results.append(result := huge_pages.empty([tensor.nbytes // shrink], torch.uint8))
                for start in range(0, tensor.nbytes, chunk):
                    size = min(chunk, tensor.nbytes - start)
                    if shrink == 1:
                        tensor.read_into(memory_of(result[start : start + size]), start)
                    else:
                        tensor.read_into(buffer[:size], start)
                        result[start // 2 : (start + size) // 2].copy_(scratch[: size // 2])

        torch.set_num_threads(1)
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, range(workers)))
        return results

    return run


def torchao_on_load(folder: Path, format: str) -> Load:
    import diffusers.quantizers.torchao

    with torch.device("meta"):
        kept = [name for name, _ in DIT(num_layers=1).named_children() if name != "transformer_blocks"]
    config = diffusers.TorchAoConfig(torchao_config(format), modules_to_not_convert=kept)
    return lambda: stock(folder, quantization_config=config)


def torchao_afterwards(folder: Path, format: str) -> Load:
    from torchao.quantization import quantize_

    config = torchao_config(format)

    def run() -> object:
        quantize_(model := stock(folder), config, in_blocks)
        return model

    return run


def quanto(folder: Path, format: str) -> Load:
    from optimum.quanto import freeze, qfloat8, qint8, quantize

    def run() -> object:
        model = stock(folder)
        names = [name for name, module in model.named_modules() if in_blocks(module, name)]
        quantize(model, weights={"int8": qint8, "fp8": qfloat8}[format], include=names)
        freeze(model)
        return model

    return run


def comfy_kitchen(folder: Path, format: str) -> Load:
    """Read each layer and quantize it, with no model. In float32: most CPUs are many times slower in bfloat16."""
    from comfy_kitchen.tensor import AsymW4A8Int8Layout, TensorWiseINT8Layout
    from safetensors import safe_open

    rotated_int8 = functools.partial(TensorWiseINT8Layout.quantize, per_channel=True, convrot=True)
    quantize = {"int8-convrot": rotated_int8, "int4": AsymW4A8Int8Layout.quantize}[format]

    def run() -> object:
        results = []
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    tensor = file.get_tensor(name)
                    is_linear = name.startswith("transformer_blocks.") and tensor.dim() == 2
                    results.append(quantize(tensor.float()) if is_linear else tensor.clone())
        return results

    return run


def gguf_of(folder: Path) -> Path:
    """The DiT in Q8_0, written on first use."""
    import gguf

    path = folder.parent / "dit-Q8_0.gguf"
    if not path.exists():
        writer = gguf.GGUFWriter(path, "benchmark")
        for name, stored in open_checkpoint(Location(Repository(folder))).items():
            is_linear = name.startswith("transformer_blocks.") and len(stored.shape) == 2
            qtype = gguf.GGMLQuantizationType["Q8_0" if is_linear else "BF16"]
            writer.add_tensor(name, gguf.quantize(stored.read().float().numpy(), qtype), raw_dtype=qtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return path


def lowvram_gguf(folder: Path, format: str) -> Load:
    import gguf  # noqa: F401

    path = gguf_of(folder)
    return lambda: read_once(load(folder, weights=path, device="cpu"))


def diffusers_gguf(folder: Path, format: str) -> Load:
    import diffusers.quantizers.gguf.utils

    path, config = gguf_of(folder), diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    return lambda: DIT.from_single_file(str(path), config=str(folder), quantization_config=config, dtype=torch.bfloat16)


OURS = (lowvram, export, floor, lowvram_gguf)
CASES = {c.__name__: c for c in (*OURS, torchao_on_load, torchao_afterwards, quanto, comfy_kitchen, diffusers_gguf)}


def is_quantized(layer: Any) -> bool:
    return hasattr(layer, "kernel") or type(layer.weight.data) is not torch.Tensor


def main(case: str, folder: str, format: str) -> None:
    run = CASES[case](Path(folder), format)
    huge_pages.empty([int(os.environ.get("BENCHMARK_PREFAULT_GIB", "0")) << 30], torch.uint8).fill_(1)
    before = host_memory.resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's record of the peak
    print("ready", flush=True)
    wall, cpu = time.perf_counter(), time.process_time()
    result = run()
    figures: dict[str, float] = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    figures |= {"anonymous_before": before[0], "total_before": sum(before), "anonymous": host_memory.resident()[0]}
    figures["total"] = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if isinstance(result, nn.Module):
        figures["layers"] = sum(is_quantized(layer) for layer in result.modules() if isinstance(layer, nn.Linear))
        figures["result"] = sum(parameter.nbytes for parameter in result.parameters())
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
