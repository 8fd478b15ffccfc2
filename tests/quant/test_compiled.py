"""The kernels whose PyTorch steps are compiled by themselves, under Inductor on the CPU."""

import pytest
import torch
from stored_formats import STORED_FORMATS
from torch._dynamo.utils import counters

from lowvram_init.quant.check import Sample, find_fault
from lowvram_init.quant.kernels import LayerShape
from lowvram_init.quant.kernels.compiled import Compiled
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.quant.kernels.torch_mm import TorchInt8

CPU = torch.device("cpu")


def in_a_buffer(tensor):
    """As a streamed parameter is."""
    buffer = torch.zeros(256 + tensor.nbytes, dtype=torch.uint8)
    return torch.nn.Parameter(buffer[256:].view(tensor.dtype).view(tensor.shape).copy_(tensor), requires_grad=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "nvfp4"])
def test_a_compiled_decoder_gives_the_eager_ones_values(name):
    format = STORED_FORMATS[name]
    sample = Sample(Reference(format), LayerShape(48, 512, True, torch.bfloat16), CPU)
    x, tensors = sample.input(5), [in_a_buffer(tensor) for tensor in sample.tensors]
    (kernel,) = Compiled.for_format(format)
    assert torch.equal(kernel.run(x, tensors, sample.bias), Reference(format).run(x, tensors, sample.bias))


@pytest.fixture
def traced_only(monkeypatch):
    """Inductor's C++ takes seconds a graph."""
    from lowvram_init.quant.compiling import compiled

    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: stock(function, backend="eager", fullgraph=True))
    compiled.cache_clear()
    yield
    compiled.cache_clear()


@pytest.mark.long
def test_any_number_of_formats_and_shapes_stays_compiled(traced_only):
    counters.clear()
    for name in [name for name in STORED_FORMATS if name.startswith("Q")]:
        (kernel,) = Compiled.for_format(STORED_FORMATS[name])
        for size in range(2, 12 if name == "Q8_0" else 3):
            tensors = kernel.format.random_tensors(3 * size, 256 * size, torch.Generator())
            x = torch.ones(1, 256 * size)
            assert torch.equal(
                kernel.run(x, [*map(in_a_buffer, tensors)], None), Reference(kernel.format).run(x, tensors, None)
            )
    assert counters["stats"]["unique_graphs"] == 11


@pytest.mark.long
def test_a_w8a8_kernel_passes_the_check_with_its_steps_compiled(traced_only):
    counters.clear()
    kernel, _ = TorchInt8.for_format(STORED_FORMATS["int4"])
    assert find_fault(kernel, LayerShape(64, 512, True, torch.bfloat16), CPU) is None
    assert counters["stats"]["unique_graphs"] >= 4  # the codes, the rotation, the tokens and the scales
