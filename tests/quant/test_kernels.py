import pytest
import torch
from checkpoints import relative_error
from planted import FAULTS, kernel_class, planted
from softcard.out_of_memory import FORMS
from stored_formats import STORED_FORMATS

from lowvram_init import UnsupportedError, load_pipeline
from lowvram_init.integrations.kernels.cutlass import Cutlass
from lowvram_init.integrations.kernels.triton import Triton
from lowvram_init.offload.prefetcher import Streams
from lowvram_init.quant.check import find_fault
from lowvram_init.quant.choice import candidates, choose_kernels, on_device
from lowvram_init.quant.formats import FP8, INT8
from lowvram_init.quant.formats.fp8 import widen
from lowvram_init.quant.kernels import LayerShape
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.quant.kernels.torch_mm import TorchFp8, TorchInt8
from lowvram_init.quant.kernels.torch_unfused import TorchUnfused

CPU = torch.device("cpu")
SQUARE = LayerShape(64, 64, True, torch.bfloat16)
TORCH_KERNELS = [TorchFp8(FP8), TorchUnfused(FP8), TorchInt8(INT8)]
VLLM_KERNELS = [cls(format) for cls in (Cutlass, Triton) for format in (FP8, INT8)]
RUNNABLE = [Reference(INT8), Reference(FP8), *TORCH_KERNELS]


def tried(format, capability, choice=None, **how):
    """The names of the kernels that a card would try, in order."""
    kernels = candidates(STORED_FORMATS[format], choice, **how)
    return " ".join(dict.fromkeys(kernel.name for kernel in kernels if kernel.cards.include(capability)))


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
    chosen = choose_kernels([planted(fault)(format), *on_device(candidates(format, "w8a8"), card)], shapes, card)
    assert {kernel.name for kernel in chosen.values()} == {"torch"}
    (line,) = caplog.messages
    assert "'cutlass'" in line
    assert FAULTS[fault] in line


def test_a_shape_that_no_fast_kernel_takes_gets_the_reference(card):
    odd = LayerShape(50, 64, False, torch.bfloat16)
    chosen = choose_kernels(on_device(candidates(FP8), card), [odd, SQUARE], card)
    assert (chosen[odd].name, chosen[SQUARE].name) == ("reference", "torch")


def test_the_check_leaves_the_random_state_alone(card):
    before = torch.get_rng_state()
    choose_kernels(on_device(candidates(FP8), card), [SQUARE], card)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("format", "choice", "capability", "names"),
    [
        ("fp8", None, (7, 5), "comfy-kitchen reference"),
        ("fp8", None, (8, 6), "comfy-kitchen compiled reference"),
        ("fp8", None, (8, 9), "cutlass torch torch-unfused triton comfy-kitchen compiled reference"),
        ("fp8", None, (12, 0), "cutlass torch torch-unfused triton comfy-kitchen compiled reference"),
        ("fp8", "reference", (8, 9), "reference"),
        ("fp8", "compiled", (8, 9), "compiled comfy-kitchen reference"),
        ("int8", None, (8, 6), "compiled reference"),
        ("int8", "w8a8", (7, 5), "comfy-kitchen cutlass reference"),
        ("int8", "w8a8", (9, 0), "comfy-kitchen cutlass torch triton compiled reference"),
        ("int8", "w8a8", (12, 0), "comfy-kitchen torch triton compiled reference"),
        ("int8-convrot", None, (7, 5), "comfy-kitchen cutlass reference"),
        ("int8-convrot", None, (12, 0), "comfy-kitchen triton compiled reference"),
        ("int4", None, (8, 6), "comfy-kitchen cutlass triton compiled reference"),
        ("int4", None, None, "reference"),
        ("nvfp4", None, (8, 6), "comfy-kitchen compiled reference"),
        ("Q4_K", "w8a8", (8, 6), "compiled reference"),
    ],
)
def test_candidates_exist_on_the_card(format, choice, capability, names):
    assert tried(format, capability, choice, in_vllm=True) == names


def test_python_has_none_of_vllms_kernels_and_an_encoder_only_weight_only_ones():
    assert tried("int8-convrot", (8, 6)) == "comfy-kitchen compiled reference"
    assert tried("fp8", (8, 9), "w8a8", in_vllm=True, weight_only=True) == "comfy-kitchen compiled reference"


@pytest.mark.parametrize("name", STORED_FORMATS)
def test_the_check_needs_no_encoder(name):
    format, shape = STORED_FORMATS[name], LayerShape(64, 256, True, torch.float16)

    def shifted(format, x, tensors, bias):
        return Reference(format).run(x, [tensors[0].roll(1, 0), *tensors[1:]], bias)

    assert find_fault(Reference(format), shape, CPU) is None
    faulty = type("Faulty", (kernel_class(shifted),), {"activations": None})(format)
    assert "off the reference" in find_fault(faulty, shape, CPU)


@pytest.mark.parametrize("name", ["int8-convrot", "int4", "int6"])
def test_a_w8a8_kernel_passes_the_check_on_rotated_and_packed_formats(name):
    assert find_fault(TorchInt8(STORED_FORMATS[name]), LayerShape(64, 512, True, torch.bfloat16), CPU) is None


@pytest.mark.parametrize("kernel", [*RUNNABLE, *VLLM_KERNELS], ids=label)
def test_a_kernel_traces_as_one_graph(kernel):
    device = "meta" if kernel.cards.nvidia_only else "cpu"  # vLLM's can be traced here, but not run
    tensors = [tensor.to(device) for tensor in kernel.format.quantize(torch.randn(32, 64))]
    x, bias = torch.randn(2, 20, 64, device=device).bfloat16(), torch.randn(32, device=device).bfloat16()
    torch.compiler.reset()
    got = torch.compile(kernel.run, fullgraph=True, dynamic=True, backend="aot_eager")(x, tensors, bias)
    assert got.shape == (2, 20, 32)
    assert kernel.cards.nvidia_only or torch.equal(got, kernel.run(x, tensors, bias))


def test_a_card_that_streams_wrongly_is_refused(flux, monkeypatch):
    load_pipeline(flux, quantization="int8")
    monkeypatch.setattr(Streams, "copy", lambda self, target, source: target[:-64].copy_(source[:-64]))
    with pytest.raises(UnsupportedError, match="streamed layer and a resident one disagree"):
        load_pipeline(flux, quantization="int8")


@pytest.mark.parametrize("form", FORMS)
def test_running_out_of_memory_is_not_held_against_a_kernel(form, card):
    def run(*args):
        raise FORMS[form]()

    with pytest.raises(type(FORMS[form]())):
        find_fault(kernel_class(run)(INT8), SQUARE, card)


def test_a_kernel_that_leaves_the_card_unusable_stops_the_load_with_a_cure(card, monkeypatch):
    def fail(*args):
        monkeypatch.setattr(torch.accelerator, "synchronize", fail)
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(UnsupportedError, match=r"'cutlass' raised.*illegal memory.*\"kernel\": \"reference\""):
        choose_kernels([kernel_class(fail)(INT8), Reference(INT8)], [SQUARE], card)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_compiled_code_widens_every_8_bit_float_without_naming_its_type(stored):
    codes = torch.arange(-128, 128).to(torch.int8)
    codes = codes[codes.view(stored).float().isfinite()]
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(widen, backend="aot_eager")(codes, stored, torch.bfloat16), codes.view(stored).bfloat16()
    )
