"""A stand-in GPU: a real PyTorch device with SOFTCARD_MIB of memory and the CPU's kernels."""

import contextlib
import fcntl
import functools
import os
import types
import warnings
from pathlib import Path


@functools.cache
def install() -> None:
    """Build (once per PyTorch install) and register the device `softcard`."""
    import torch
    from torch.utils.cpp_extension import _get_build_directory, load

    name = "softcard_" + "".join(c for c in torch.__version__ if c.isalnum())
    folder = Path(_get_build_directory(name, verbose=False))
    with warnings.catch_warnings(), (folder / "turn").open("w") as turn:
        warnings.simplefilter("ignore")
        fcntl.flock(turn, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)  # a killed build leaves it, and PyTorch would wait for ever
        load(name, [str(Path(__file__).with_name("device.cpp"))], ["-O1"], is_python_module=False)
    torch.utils.rename_privateuse1_backend("softcard")
    module = types.ModuleType("torch.softcard")
    memory = torch.accelerator.memory
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        manual_seed=lambda seed: None,  # It draws from the host's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16, torch.float32],
        synchronize=torch.accelerator.synchronize,
        empty_cache=memory.empty_cache,
        Stream=lambda *args, **kwargs: torch.Stream("softcard"),
        Event=lambda enable_timing=False, **kwargs: torch.Event("softcard", enable_timing=enable_timing),
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        set_per_process_memory_fraction=lambda fraction, device=None: torch.ops.softcard.set_memory_fraction(fraction),
        mem_get_info=memory.get_memory_info,
        memory_allocated=memory.memory_allocated,
        memory_reserved=memory.memory_reserved,
        max_memory_allocated=memory.max_memory_allocated,
        max_memory_reserved=memory.max_memory_reserved,
        reset_peak_memory_stats=memory.reset_peak_memory_stats,
    )
    torch._register_device_module("softcard", module)
    torch.utils.generate_methods_for_privateuse1_backend()


def vllm_platform() -> str | None:
    """vLLM's platform plugin: active only where SOFTCARD_MIB is set."""
    return "softcard.vllm_platform_class.SoftcardPlatform" if "SOFTCARD_MIB" in os.environ else None


def omni_platform() -> str | None:
    """vLLM-Omni's platform plugin: active only where SOFTCARD_MIB is set."""
    return "softcard.omni_platform_class.SoftcardOmniPlatform" if "SOFTCARD_MIB" in os.environ else None


def autoload() -> None:
    """PyTorch's device plugin, so that a child process gets the card from `import torch` alone."""
    if "SOFTCARD_MIB" in os.environ:
        install()
