import argparse
import importlib.util
import os
import platform
from importlib import metadata

import torch

from lowvram_init.cli.probes.kernel_speed import relative_speed, shape_to_time
from lowvram_init.cli.status import status
from lowvram_init.errors import first_line
from lowvram_init.integrations import kernels, patch_points  # noqa: F401 - it registers vLLM's kernels
from lowvram_init.integrations.omni import in_process
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.offload.streaming_check import check_streaming
from lowvram_init.quant import fused
from lowvram_init.quant.check import find_fault
from lowvram_init.quant.formats import FORMATS, INT8
from lowvram_init.quant.formats.ggml import Ggml
from lowvram_init.quant.formats.nvfp4 import Nvfp4
from lowvram_init.quant.kernels import KERNELS, Kernel, LayerShape
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.system import allocator, host_memory
from lowvram_init.system import device as devices
from lowvram_init.system.out_of_memory import is_out_of_memory
from lowvram_init.system.sizes import mib, table

_PACKAGES = (
    "lowvram-init", "torch", "vllm", "vllm-omni", "diffusers", "transformers", "comfy-kitchen", "torchao", "llvmlite",
    "triton",
)  # fmt: skip


def _plugin_problems() -> list[str]:
    problems = [
        f"no entry point in {group}: install lowvram-init again"
        for group in ("vllm.general_plugins", "vllm_omni.platform_plugins")
        if LOAD_FORMAT not in metadata.entry_points(group=group).names
    ]
    if LOAD_FORMAT not in os.environ.get("VLLM_PLUGINS", LOAD_FORMAT).split(","):
        problems.append(f"VLLM_PLUGINS leaves it out, so the stock loader would run: add {LOAD_FORMAT}")
    return problems


def _moved_patch_points() -> list[str]:
    in_process.stay_local()
    try:
        return patch_points.moved()
    except Exception as error:  # a broken install is what this command is for
        return [f"importing vLLM-Omni raised {first_line(error)}"]


def _kernel_row(kernel: Kernel, device: torch.device, shape: LayerShape) -> list[str]:
    label = f"{kernel.format.name} {kernel.label}"
    if not kernel.cards.include(devices.capability(device)):
        return [label, "does not exist on this device", ""]
    try:
        reason = kernel.why_not(shape, device)
        if reason:
            return [label, f"not used: {reason}", ""]
        fault = find_fault(kernel, shape, device)
        if fault:
            return [label, f"FAILS: {fault}", ""]
        return [label, "passes", f"{relative_speed(kernel, shape, device):.2f}x"]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return [label, "not checked: the card is full", ""]


def _kernels(device: torch.device) -> list[Kernel]:
    """Those of the formats that lowvram makes, and of two that it only reads."""
    has_vllm = importlib.util.find_spec("vllm") is not None
    formats = [*FORMATS.values(), Ggml("Q4_K"), Nvfp4()]
    found = [
        k for cls in KERNELS if has_vllm or not cls.needs_vllm for format in formats for k in cls.for_format(format)
    ]
    return [kernel for kernel in found if not kernel.compiled or kernel.cards.include(devices.capability(device))]


def _streaming(device: torch.device) -> str:
    try:
        check_streaming(Reference(INT8), torch.bfloat16, device)
    except Exception as error:  # a broken card is what this command is for
        return f"FAILS: {first_line(error)}"
    return "passes"


def run(args: argparse.Namespace) -> tuple[str, int]:
    has_omni = importlib.util.find_spec("vllm_omni") is not None
    with status("Importing the libraries"):
        plugin = _plugin_problems()
        moved = _moved_patch_points() if has_omni else []
    device = devices.resolve(None)
    rows = [["python", f"{platform.python_version()} on {platform.platform()}"]]
    rows += [[name, patch_points.installed(name)] for name in _PACKAGES]
    if device == devices.CPU:
        rows.append(["card", "none found, so the kernels run on the CPU"])
    else:
        free, total, capability = allocator.available(device), allocator.total(device), devices.capability(device)
        nvidia = f", capability {capability[0]}.{capability[1]}, CUDA {torch.version.cuda}" if capability else ""
        rows.append(["card", f"{devices.name(device)}{nvidia}, {mib(free)} free of {mib(total)}"])
        rows.append(["pinning", "fails" if allocator.pinned_bytes(1 << 20) is None else "works"])
        rows.append(["streaming", _streaming(device)])
    rows.append(["host", f"{mib(host_memory.available())} available, {len(os.sched_getaffinity(0))} cores"])
    rows.append(["CPU quantizer", "fused" if INT8.direct_encoder(torch.bfloat16, fused.LANES) else "torch"])
    rows.append(["plugin", "; ".join(plugin) or "registered"])
    rows.append(["patch points", ("; ".join(moved) or "hold") if has_omni else "not checked: no vLLM-Omni"])
    shape = shape_to_time(device)
    verdicts = sorted(_kernel_row(kernel, device, shape) for kernel in _kernels(device))
    text = f"{table(rows, left=2)}\n\n{table([['kernel', 'verdict', 'speed against bf16'], *verdicts], left=2)}"
    return f"```text\n{text}\n```", int(bool(plugin or moved) or any("FAILS" in row[1] for row in rows))
