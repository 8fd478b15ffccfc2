"""What a real card needs of `load_pipeline`: a reserve, an empty cache, and a second try when it is full."""

import gc
import platform

import diffusers
import pytest
import torch
from engines import paint_pipeline as paint
from PIL import Image
from softcard.out_of_memory import FORMS

from lowvram_init import BudgetError, load_pipeline
from lowvram_init.planning.activations import ActivationEstimator, Activations
from lowvram_init.system.sizes import MIB

pytestmark = pytest.mark.long
settings, set_settings = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings


def least_free_mib(others):
    return (4000 * MIB - others - torch.accelerator.max_memory_reserved()) / MIB


@pytest.fixture
def wsl(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")


@pytest.mark.parametrize("expandable", [True, False])
def test_the_reserve_stays_free_and_the_cache_is_given_back(expandable, deep, deep_image, other_program):
    set_settings(f"expandable_segments:{expandable}")
    others = other_program(leaving_mib=512 + 110)
    pipeline = load_pipeline(deep, quantization="int8", size="64x64")
    for _ in range(2):
        assert paint(pipeline) == deep_image
        paint(pipeline, 512, num_inference_steps=1)
    assert least_free_mib(others) >= 512
    after = torch.accelerator.memory_reserved()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_reserved() == after < torch.accelerator.max_memory_reserved()


def test_the_default_reserve_shrinks_before_a_refusal_and_the_users_does_not(deep, deep_image, other_program):
    other_program(leaving_mib=200)
    with pytest.raises(BudgetError, match=r"less a reserve of 196 MiB.*set a smaller reserve"):
        load_pipeline(deep, quantization="int8", size="64x64", reserve="196MiB")
    pipeline = load_pipeline(deep, quantization="int8", size="64x64")
    assert 100 * MIB < pipeline._lowvram.plan.budget.reserve < 200 * MIB
    assert paint(pipeline) == deep_image
    assert paint(pipeline, 512, num_inference_steps=1), "a request that needs the reserve gets it"


def test_the_reserve_is_larger_under_wsl_where_nothing_is_pinned_unasked(deep, wsl, other_program, monkeypatch, caplog):
    def load():
        gc.collect()
        return load_pipeline(deep, quantization="int8", size="64x64")._lowvram

    other_program(leaving_mib=1024 + 80)
    loaded = load()
    assert (loaded.plan.budget.reserve, settings()) == (1024 * MIB, "")
    assert not any(group.pinned for group in loaded.requests.residency.groups)
    assert "VLLM_WSL2_ENABLE_PIN_MEMORY=1 is not set" in caplog.text
    del loaded
    monkeypatch.setenv("VLLM_WSL2_ENABLE_PIN_MEMORY", "1")
    assert any(group.pinned for group in load().requests.residency.groups)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:512", "max_split_size_mb:512,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_segments_expand_unless_the_user_chose(before, after, flux):
    set_settings(before)
    load_pipeline(flux)
    assert settings() == after


def test_another_program_comes_and_goes(deep, other_program):
    other_program(leaving_mib=512 + 180)
    pipeline = load_pipeline(deep, quantization="int8", size="256x256")
    gc.collect()  # A load leaves a few KiB of garbage on the card.
    expected, resident = paint(pipeline, 256), torch.accelerator.memory_allocated()
    others = other_program(leaving_mib=512 + 10)
    assert paint(pipeline, 256) == expected
    torch.accelerator.reset_peak_memory_stats()
    assert paint(pipeline, 256) == expected
    assert least_free_mib(others) >= 512
    assert pipeline._lowvram.requests.residency.prefetcher.moved
    other_program(None)
    assert paint(pipeline, 256) == expected
    assert torch.accelerator.memory_allocated() == resident


def scattered_tensors(size):
    """One stays of every ten, so that they keep about 100 MiB reserved."""
    return [torch.empty(size, dtype=torch.uint8, device="softcard") for _ in range(100 * MIB // size)][::10]


@pytest.mark.parametrize("expandable", [True, False])
@pytest.mark.parametrize("size", [MIB // 8, 2 * MIB])
def test_weights_make_way_for_the_gaps_between_the_users_tensors(size, expandable, deep, deep_image, clean_card):
    set_settings("" if expandable else "expandable_segments:False")
    own = scattered_tensors(size)
    vram = torch.accelerator.memory_reserved() + 56 * MIB
    assert paint(load_pipeline(deep, quantization="int8", vram=vram, size="64x64")) == deep_image
    assert sum(tensor.nbytes for tensor in own) < 11 * MIB, "by that count, all the weights would fit"
    assert torch.accelerator.max_memory_reserved() <= vram


@pytest.mark.parametrize(("left_mib", "failure"), [(0, "was loading"), (36, "A request for 64x64 does not fit")])
def test_running_out_of_memory_that_gaps_cause_names_them(left_mib, failure, deep, clean_card):
    own = scattered_tensors(MIB // 8)
    vram = torch.accelerator.memory_reserved() + left_mib * MIB
    with pytest.raises(BudgetError, match=rf"{failure}.*in gaps.*Free those tensors, or raise the vram option"):
        paint(load_pipeline(deep, quantization="int8", vram=vram, size="64x64"))
    own.clear()
    assert paint(load_pipeline(deep, quantization="int8", vram=vram, size="64x64"))


def test_gaps_are_used_where_the_host_cannot_take_the_weights(deep, deep_image, clean_card):
    set_settings("expandable_segments:False")
    torch.empty(200 * MIB, dtype=torch.uint8, device="softcard")
    own = [torch.empty(30 * MIB, dtype=torch.uint8, device="softcard")]  # it keeps that whole segment
    pipeline = load_pipeline(
        deep, quantization="int8", vram=torch.accelerator.memory_reserved() + 44 * MIB, ram="20MiB", size="64x64"
    )
    assert paint(pipeline) == deep_image
    own.clear()


def failing(pipeline, errors):
    def fail(*args):
        if errors:
            raise errors.pop()

    pipeline.transformer.proj_out.register_forward_pre_hook(fail)
    return pipeline


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_out_of_memory_is_tried_again_also_as_another_errors_cause(form, flux):
    wrapped, errors = ValueError("the denoiser failed"), []
    wrapped.__cause__ = FORMS[form]()
    pipeline = failing(load_pipeline(flux, quantization="int8"), errors)
    expected = paint(pipeline)
    for error in (FORMS[form](), wrapped):
        errors.append(error)
        assert paint(pipeline) == expected
        assert not errors


def test_running_out_of_memory_that_never_ends_names_its_cause(flux):
    with pytest.raises(BudgetError, match=r"outside PyTorch's allocator \(RuntimeError: Triton.*larger reserve"):
        paint(failing(load_pipeline(flux), [FORMS["triton"]() for _ in range(20)]))


@pytest.mark.parametrize("text", ["DefaultCPUAllocator: can't allocate memory", "CUDA error: an illegal memory access"])
def test_other_errors_are_not_tried_again(text, flux):
    with pytest.raises(RuntimeError, match=text):
        paint(failing(load_pipeline(flux), [RuntimeError(text)]))


def test_a_workspace_that_was_refused_in_silence_is_reported_and_made_room_for(deep, clean_card, monkeypatch, caplog):
    def borrow(*args):  # as cuDNN does
        try:
            torch.empty(60 * MIB, dtype=torch.uint8, device="softcard")
        except torch.OutOfMemoryError:
            refused.append(True)

    refused = []
    monkeypatch.setattr(ActivationEstimator, "activations", lambda self, request: Activations())
    pipeline = load_pipeline(deep, quantization="int8", vram=clean_card + 130 * MIB, size="64x64")
    pipeline.vae.decoder.register_forward_pre_hook(borrow)
    for _ in range(4):
        paint(pipeline)
    assert 0 < len(refused) < 4
    assert caplog.text.count("a library was refused memory") == len(refused)


def test_a_second_load_unlocks_the_first_ones_pinned_memory(deep, flux, clean_card):
    first = load_pipeline(deep, quantization="int8", vram=clean_card + 64 * MIB, size="64x64")
    del first
    gc.collect()
    locked = torch.ops.softcard.locked_bytes()
    load_pipeline(flux)
    assert torch.ops.softcard.locked_bytes() < locked - 20 * MIB


def test_a_host_too_tight_to_pin_says_so(deep, clean_card, caplog):
    options = {"quantization": "int8", "vram": clean_card + 64 * MIB, "size": "64x64"}
    needed = load_pipeline(deep, **options)._lowvram.plan.host_bytes
    gc.collect()
    load_pipeline(deep, ram=needed + 1000, **options)
    assert "is too small to pin" in caplog.text


def test_the_picture_that_is_repainted_is_not_counted_as_a_reference(flux, clean_card):
    pipeline = load_pipeline(flux, vram=clean_card + 64 * MIB, size="64x64")
    repainter = diffusers.FluxImg2ImgPipeline.from_pipe(pipeline)
    assert len(paint(repainter, 32, image=Image.new("RGB", (32, 32), "red"), strength=1.0)) == 32 * 32 * 3
