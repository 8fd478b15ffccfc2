"""What the compilers make of our layers, as far as that shows with no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import server
import torch
from engines import engine
from torch.utils._pytree import tree_map_only

from lowvram_init.integrations.module_state import keeps_state
from lowvram_init.offload.prefetcher import Prefetcher, Streams
from lowvram_init.offload.residency import Residency
from lowvram_init.offload.savers.chunking import Chunking
from lowvram_init.offload.state import HeldTensor, OffloadGroup

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")

INTERPRETED = """
import json
import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import scaled_mm_kernel
from lowvram_init.integrations.kernels.triton import Triton
from lowvram_init.quant.kernels.base import LayerShape
from lowvram_init.quant.check import find_fault
from lowvram_init.quant.formats import FP8, INT8

# vLLM has these two for CUDA alone.
def scaled_fp8_quant(x, use_per_token_if_dynamic):
    codes, scales = FP8.quantize(x)
    return codes.view(FP8.dtype), scales

ops.scaled_fp8_quant = scaled_fp8_quant
ops.scaled_int8_quant = lambda x: (*INT8.quantize(x), None)

# Neither side is a whole number of tiles.
shapes = [LayerShape(144, 272, bias, torch.bfloat16) for bias in (False, True)]
faults = {
    kernel.format.name: [find_fault(kernel, shape, torch.device("cpu")) for shape in shapes]
    for kernel in (Triton(FP8), Triton(INT8))
}
print(json.dumps([type(scaled_mm_kernel).__name__, faults]))
"""

FP8_FOR_SM_86 = """
import json
import torch
from tests.rig.absent_card import AbsentCard
from lowvram_init.quant.formats import FP8
from lowvram_init.quant.kernels.reference import Reference

card = AbsentCard(86)
with card.tensors:
    x = torch.empty(1, 64, 256, dtype=torch.bfloat16, device="cuda")
    codes = torch.empty(512, 256, dtype=torch.int8, device="cuda")
    scales = torch.empty(512, 1, device="cuda")

def layer(x, codes, scales):
    return Reference(FP8).run(x, (codes, scales), None).relu()

def widen(codes):
    return codes.view(FP8.dtype).float()

torch._inductor.lowering.unsupported_input_tensor = lambda *args: False  # as in torch 2.11, which has no fallback
ours, naive = card.build(layer, x, codes, scales), card.build(widen, codes)
print(json.dumps([[kernel.fault for kernel in built] for built in (ours, naive)]))
"""


def answer_of(program, **env):
    """The last line that a child prints, as JSON."""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=server.environment() | env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


class Immediate(Streams):
    """The CPU has no streams, so each copy is done when it returns."""

    def __init__(self):
        pass

    def copy(self, target, source):
        target.copy_(source)

    def nothing(self, mark=None):
        pass

    mark_copies = mark_compute = copies_wait = compute_waits = host_waits = nothing


@pytest.fixture
def scalar_code():
    """A card has no use for Inductor's vectorized C++, which takes longer to compile."""
    from torch._inductor import config

    with config.patch({"cpp.simdlen": 1}):
        yield


def blocks_on_the_cpu(running):
    """The DiT's blocks, and their arguments in a request's second step. Inductor cannot target the software card."""
    blocks, calls = running.runner.pipeline.transformer.transformer_blocks, {}

    def record(block, args, kwargs):
        calls[block] = tree_map_only(torch.Tensor, torch.Tensor.cpu, kwargs)

    hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in blocks]
    running.paint(64, steps=2)
    for hook in hooks:
        hook.remove()
    for parameter in blocks.parameters():
        parameter.data = parameter.data.cpu()
    return calls


def test_the_real_block_is_bit_equal_under_inductor_wherever_its_weights_are(tiny, scalar_code):
    from torch._dynamo.testing import CompileCounterWithBackend
    from vllm_omni.diffusion.compile import regionally_compile

    with engine(tiny, quantization="int8") as running, torch.no_grad():
        calls = blocks_on_the_cpu(running)

        def outputs():
            return torch.stack([block(**kwargs) for block, kwargs in calls.items()])

        eager = outputs().float()
        counter, prefetcher = CompileCounterWithBackend("inductor"), Prefetcher(CPU, Immediate())
        groups = [
            OffloadGroup(str(i), [block], [*map(HeldTensor, block.parameters())], CPU) for i, block in enumerate(calls)
        ]
        # As after a load that streams every other block. A group of host tensors starts away.
        for group in groups[::2]:
            group.make_resident()
        residency = Residency([groups], groups, prefetcher, host_spare=2**30, looping=[True])
        torch.compiler.reset()
        regionally_compile(running.runner.pipeline.transformer, backend=counter, dynamic=True, fullgraph=True)
        assert not any(map(keeps_state, calls)), "a compiled block may be repeated"
        first = next(iter(calls))
        first(**calls[first])
        compilations = counter.frame_count  # Dynamo may start one graph twice, to fix its floats

        streamed = outputs()
        assert set(prefetcher.moved) == {"1", "3", "5"}
        assert residency.offload(2**30)
        evicted = outputs()
        assert len(prefetcher.moved) == 6
        residency.onload()
        restored = outputs()
        for group in groups[1::2]:
            group.make_resident()
        residency._update_hooks()
        assert not any(block._compiled_call_impl for block in calls)
        resident = outputs()
    torch.compiler.reset()

    assert counter.frame_count == compilations > 0
    assert all(torch.equal(found, resident) for found in (streamed, evicted, restored))
    # Against what a block adds to its input, which is all that its weights decide.
    added = eager - torch.stack([kwargs["hidden_states"] for kwargs in calls.values()])
    assert (resident - eager).norm() < 0.05 * added.norm()


def test_the_real_block_runs_in_chunks_under_inductor(tiny, scalar_code):
    from torch._dynamo.testing import CompileCounterWithBackend
    from vllm_omni.diffusion.compile import regionally_compile

    with engine(tiny, quantization="int8") as running, torch.no_grad():
        calls, counter = blocks_on_the_cpu(running), CompileCounterWithBackend("inductor")

        def added():
            return torch.stack([block(**kwargs) - kwargs["hidden_states"] for block, kwargs in calls.items()]).float()

        eager = added()
        torch.compiler.reset()
        regionally_compile(running.runner.pipeline.transformer, backend=counter, dynamic=True, fullgraph=True)
        with Chunking(tokens=7).applied(running.runner.loaded.requests._workspace):
            chunked = added()
    torch.compiler.reset()
    assert sum(node.target == "copy_" for node in counter.graphs[-1].graph.nodes) == 3, "16 tokens, in three chunks"
    assert (chunked - eager).norm() < 0.05 * eager.norm()


def test_vllms_triton_kernel_passes_our_check_under_the_interpreter():
    # With no card, vLLM replaces Triton by a placeholder, unless the cards seem to be hidden on purpose.
    kind, faults = answer_of(INTERPRETED, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert kind == "InterpretedFunction"
    assert faults == {"fp8": [None, None], "int8": [None, None]}


def test_weight_only_fp8_builds_for_a_card_where_triton_lacks_the_type():
    ours, naive = answer_of(FP8_FOR_SM_86)
    assert set(ours) == {None}
    assert "fp8e4nv not supported" in naive[0]
