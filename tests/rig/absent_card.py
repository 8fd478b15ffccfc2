"""Take a function through Dynamo, Inductor's CUDA code generation and ptxas, for a card that is not here.

This replaces private parts of PyTorch for the rest of the process, so give each card a process of its own.
"""

import multiprocessing
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SHARED_MEMORY = 99 * 1024  # the most that a block of threads may have on sm_86, sm_89 and sm_120
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)
# Views of another dtype are calls in Inductor's code too, but launch nothing.
_LAUNCH = re.compile(
    r"(triton_\w+(?=\.run\()|extern_kernels\.\w+|torch\.ops\.(?!aten\.view)[\w.]+|\.copy_)(?:\.run)?\("
)


@dataclass(frozen=True)
class Built:
    name: str
    source: str
    fault: str | None


class _Generated(BaseException):
    """Stops Inductor before it loads its code on the card. Dynamo would wrap an `Exception`."""


class AbsentCard:
    def __init__(self, sm: int) -> None:
        self.capability = divmod(sm, 10)
        self._target = GPUTarget("cuda", sm, 32)
        self.launches: list[str] = []  # of the function that was built last, in order
        self._answer_for_cuda()
        self._keep_off_the_driver()
        self.tensors = fake_tensor.FakeTensorMode()  # within it, `cuda` tensors have shapes and no memory

    def _answer_for_cuda(self) -> None:
        major, minor = self.capability
        properties = SimpleNamespace(  # an RTX 3090's, but for the capability
            name=f"sm_{major}{minor}", major=major, minor=minor, multi_processor_count=82, total_memory=24 << 30,
            regs_per_multiprocessor=65536, max_threads_per_multi_processor=1536, max_threads_per_block=1024,
            warp_size=32, gcnArchName="", L2_cache_size=6 << 20, shared_memory_per_block=48 * 1024,
            shared_memory_per_block_optin=SHARED_MEMORY,
        )  # fmt: skip
        answers = {
            "is_available": True,
            "is_bf16_supported": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_properties": properties,
            "get_device_capability": self.capability,
            "get_device_name": properties.name,
            "get_rng_state": torch.zeros(16, dtype=torch.uint8),
            "set_rng_state": None,
            "_exchange_device": 0,
            "_maybe_exchange_device": 0,
            "_lazy_init": None,
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, _always(answer))
            for interface in (CudaInterface, CudaInterface.Worker):  # they took their own references at import
                if name in vars(interface):
                    setattr(interface, name, staticmethod(_always(answer)))

    def _keep_off_the_driver(self) -> None:
        driver = SimpleNamespace(get_current_target=_always(self._target), get_current_device=_always(0))
        triton.runtime.driver.set_active(driver)
        triton_helpers.set_driver_to_gpu = _always(None)
        scheduler.has_triton = _always(True)
        torch._C._ensureCUDADeviceGuardSet()
        torch.accelerator.is_available = _always(False)  # or Dynamo asks for the current stream
        fake_tensor.init_gpu_context = _always(None)
        fake_tensor.FakeTensorMode.avoid_device_init = property(_always(True))
        config.fx_graph_cache = False  # a hit would generate no code
        config.joint_graph_constant_folding = False  # it computes on the card

    def build(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Built]:
        """The Triton kernels of one call, compiled as one graph with dynamic shapes. Its tensors are `tensors`'."""
        code = _generate(function, args, kwargs)
        self.launches = _LAUNCH.findall(code.partition("def call(")[2].partition("\n\n\n")[0])
        return [Built(name, source, self._find_fault(name, source)) for name, source in _KERNEL.findall(code)]

    def _find_fault(self, name: str, source: str) -> str | None:
        """Builds each launch configuration that the card would choose among."""
        try:
            kernel = getattr(PyCodeCache.load(source), name)
            for launch in kernel.configs:
                constants = kernel.triton_meta["constants"] | launch.kwargs
                options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
                program = ASTSource(kernel.fn, kernel.triton_meta["signature"], constants)
                shared = triton.compile(program, target=self._target, options=options).metadata.shared
                if shared > SHARED_MEMORY:
                    return f"it needs {shared:,} bytes of shared memory"
        except Exception as error:  # Triton's front end, its passes and ptxas each have their own types
            return f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}"
        return None


def for_each_card(build_for: Callable[..., None], sms: Iterable[int], *arguments: object) -> int:
    """Calls `build_for(sm, *arguments)` in a new process for each card. The result is 1 if any of them failed."""
    failed = False
    for sm in sms:
        child = multiprocessing.get_context("spawn").Process(target=build_for, args=(sm, *arguments))
        child.start()
        child.join()
        failed |= child.exitcode != 0
    return int(failed)


def _always(answer: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _generate(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    def stop(graph: GraphLowering) -> None:
        raise _Generated(graph.codegen()[0].value)

    torch.compiler.reset()
    try:
        with mock.patch.object(GraphLowering, "compile_to_module", stop), torch.no_grad():
            torch.compile(function, backend=compile_fx, fullgraph=True, dynamic=True)(*args, **kwargs)
    except _Generated as generated:
        return generated.args[0]
    raise RuntimeError("Inductor generated no code")
