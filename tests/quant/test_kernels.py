import pytest
import torch
from checkpoints import relative_error
from planted import FAULTS, planted
from softcard.shortages import FORMS

from lowvram_init import UnsupportedError
from lowvram_init.integrations.vllm.kernels import VLLM_KERNELS
from lowvram_init.offload.check import check_streaming
from lowvram_init.offload.prefetcher import Queues
from lowvram_init.quant.check import choose_kernels, find_fault
from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.formats.fp8 import widen
from lowvram_init.quant.kernels.base import Kernel, LayerShape
from lowvram_init.quant.kernels.choice import candidates
from lowvram_init.quant.kernels.reference import reference
from lowvram_init.quant.kernels.scaled_mm import TORCH_KERNELS

CPU = torch.device("cpu")
SQUARE = LayerShape(64, 64, True, torch.bfloat16)
RUNNABLE = [reference(INT8), reference(FP8), *TORCH_KERNELS]


def label(kernel):
    return f"{kernel.format.name}-{kernel.name}"


@pytest.mark.parametrize("kernel", RUNNABLE, ids=label)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 64), (2, 19, 64), (64,)])
def test_a_square_asymmetric_weight_gives_the_unquantized_product(kernel, dtype, shape):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(64, 64).triu(), torch.randn(64).to(dtype), torch.randn(shape).to(dtype)
    got = kernel.run(x, kernel.format.quantize(weight), bias)
    assert (got.shape, got.dtype) == (x.shape, dtype)
    assert relative_error(got, x.float() @ weight.t() + bias) < (0.015 if kernel.format is INT8 else 0.05)


@pytest.mark.parametrize("kernel", RUNNABLE, ids=label)
def test_float16_survives_large_activations_and_zero_rows(kernel):
    weight, x = torch.full((32, 256), 1e-3), torch.full((3, 256), 3e4, dtype=torch.float16)
    weight[0] = x[0] = 0
    got = kernel.run(x, kernel.format.quantize(weight), None)
    assert relative_error(got, x.float() @ weight.t()) < 0.02


@pytest.mark.parametrize("kernel", TORCH_KERNELS, ids=label)
def test_sound_kernels_pass_the_check(kernel, card):
    for device in (CPU, card):
        assert find_fault(kernel, LayerShape(96, 512, True, torch.bfloat16), device) is None


@pytest.mark.parametrize("format", [INT8, FP8], ids=lambda format: format.name)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_kernel_is_passed_over_with_one_line(format, fault, card, caplog):
    shapes = [LayerShape(128, 64, False, torch.bfloat16), SQUARE]
    chosen = choose_kernels(format, candidates(format, "w8a8", None, [planted(format, fault)]), shapes, card)
    assert {kernel.name for kernel in chosen.values()} == {"torch"}
    (line,) = caplog.messages
    assert "'cutlass'" in line
    assert FAULTS[fault] in line


def test_a_shape_that_no_fast_kernel_takes_gets_the_reference(card):
    odd = LayerShape(50, 64, False, torch.bfloat16)
    chosen = choose_kernels(FP8, candidates(FP8, None, None), [odd, SQUARE], card)
    assert (chosen[odd].name, chosen[SQUARE].name) == ("reference", "torch")


def test_the_check_leaves_the_random_state_alone(card):
    before = torch.get_rng_state()
    choose_kernels(FP8, candidates(FP8, None, None), [SQUARE], card)
    assert torch.equal(torch.get_rng_state(), before)


ALL_FP8 = ["cutlass", "torch", "torch-unfused", "triton"]


@pytest.mark.parametrize(
    ("capability", "fp8", "int8"),
    [
        ((7, 5), [], ["cutlass"]),
        ((8, 6), [], ["cutlass", "torch", "triton"]),
        ((8, 9), ALL_FP8, ["cutlass", "torch", "triton"]),
        ((9, 0), ALL_FP8, ["cutlass", "torch", "triton"]),
        ((12, 0), ALL_FP8, ["torch", "triton"]),
    ],
)
def test_candidates_exist_on_the_card(capability, fp8, int8):
    assert [kernel.name for kernel in candidates(FP8, None, capability, VLLM_KERNELS)] == fp8
    assert [kernel.name for kernel in candidates(INT8, "w8a8", capability, VLLM_KERNELS)] == int8
    assert candidates(INT8, None, capability, VLLM_KERNELS) == []
    assert candidates(FP8, "reference", capability, VLLM_KERNELS) == []


@pytest.mark.parametrize("kernel", [*RUNNABLE, *VLLM_KERNELS], ids=label)
def test_a_kernel_traces_as_one_graph(kernel):
    device = "meta" if kernel.nvidia_only else "cpu"  # vLLM's can be traced here, but not run
    tensors = [tensor.to(device) for tensor in kernel.format.quantize(torch.randn(32, 64))]
    x, bias = torch.randn(2, 20, 64, device=device).bfloat16(), torch.randn(32, device=device).bfloat16()
    torch.compiler.reset()
    got = torch.compile(kernel.run, fullgraph=True, dynamic=True, backend="aot_eager")(x, tensors, bias)
    assert got.shape == (2, 20, 32)
    assert kernel.nvidia_only or torch.equal(got, kernel.run(x, tensors, bias))


def test_a_card_that_streams_wrongly_is_refused(card, monkeypatch):
    check_streaming(reference(INT8), torch.bfloat16, card)
    monkeypatch.setattr(Queues, "copy", lambda self, target, source: target[:-64].copy_(source[:-64]))
    with pytest.raises(UnsupportedError, match="streamed layer and a resident one disagree"):
        check_streaming(reference(INT8), torch.bfloat16, card)


@pytest.mark.parametrize("form", FORMS)
def test_a_shortage_is_not_held_against_a_kernel(form, card):
    def run(*args):
        raise FORMS[form]()

    with pytest.raises(type(FORMS[form]())):
        find_fault(Kernel("cutlass", INT8, run), SQUARE, card)


def test_a_kernel_that_leaves_the_card_unusable_stops_the_load_with_a_cure(card, monkeypatch):
    def fail(*args):
        monkeypatch.setattr(torch.accelerator, "synchronize", fail)
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(UnsupportedError, match=r"'cutlass' raised.*illegal memory.*\"kernel\": \"reference\""):
        choose_kernels(INT8, [Kernel("cutlass", INT8, fail)], [SQUARE], card)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_compiled_code_widens_every_8_bit_float_without_naming_its_type(stored):
    codes = torch.arange(-128, 128).to(torch.int8)
    codes = codes[codes.view(stored).float().isfinite()]
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(widen, backend="aot_eager")(codes, stored, torch.bfloat16), codes.view(stored).bfloat16()
    )
