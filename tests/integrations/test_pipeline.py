"""`lowvram_init.load_pipeline`: placement, and weights that give way."""

import gc
import shutil

import diffusers
import pytest
import torch
from checkpoints import TOKENS, edit_json, relative_error, with_marks
from engines import paint_pipeline as paint
from engines import stream_everything
from torchao.quantization import Int8WeightOnlyConfig

from lowvram_init import BudgetError, CheckpointError, load_pipeline
from lowvram_init.planning.activations import ActivationEstimator, Activations
from lowvram_init.planning.plan import Place
from lowvram_init.system import allocator, host_memory
from lowvram_init.system.sizes import MIB

pytestmark = pytest.mark.long


def hooked(pipeline):
    modules = [m for part in pipeline.components.values() if isinstance(part, torch.nn.Module) for m in part.modules()]
    return [
        module
        for module in modules
        if module._forward_pre_hooks or module._compiled_call_impl or "forward" in vars(module)
    ]


def residency(pipeline):
    return pipeline._lowvram.requests.residency


def tight(deep, clean_card, spare_mib=64, **arguments):
    return load_pipeline(deep, quantization="int8", vram=clean_card + spare_mib * MIB, size="64x64", **arguments)


@pytest.mark.parametrize("family", ["flux", "sd3", "z-image", "qwen-image", "klein"])
def test_with_no_quantization_it_equals_diffusers_and_has_no_hooks(family, families, card):
    stock = diffusers.DiffusionPipeline.from_pretrained(families[family], dtype=torch.bfloat16).to(card)
    pipeline = load_pipeline(families[family])
    assert isinstance(pipeline, type(stock))
    assert not hooked(pipeline)
    expected = paint(stock, max_sequence_length=48)
    assert paint(pipeline, max_sequence_length=48) == expected
    stream_everything(residency(pipeline))
    assert paint(pipeline, max_sequence_length=48) == expected


def test_a_partly_resident_pipeline_gives_the_same_image_inside_its_budget(deep, deep_image, clean_card):
    pipeline = tight(deep, clean_card)
    plan = pipeline._lowvram.plan
    offloaded = [
        group for group in residency(pipeline).groups if group.offloaded and group.name.startswith("transformer")
    ]
    assert 0 < len(offloaded) < 13
    assert all(group.pinned for group in offloaded)
    assert abs(torch.accelerator.memory_allocated() - clean_card - plan.resident_bytes) < 0.02 * plan.resident_bytes
    assert paint(pipeline) == deep_image
    assert torch.accelerator.max_memory_reserved() - clean_card <= 64 * MIB
    moved = sum(count for name, count in residency(pipeline).prefetcher.moved.items() if name.startswith("transformer"))
    assert 2 * plan.step_bytes <= moved <= 2 * plan.step_bytes + 1.01 * max(group.nbytes for group in offloaded)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(64 * MIB, dtype=torch.uint8, device="softcard")
    del pipeline, offloaded
    gc.collect()
    torch.empty(64 * MIB, dtype=torch.uint8, device="softcard")  # the cap goes with the pipeline


@pytest.mark.parametrize("estimate", ["sound", "far too low"])
def test_a_larger_request_evicts_and_the_blocks_come_back(estimate, deep, clean_card, monkeypatch, caplog):
    def activations(self, request):
        return Activations(denoiser=220 * MIB if request.width > 64 and estimate == "sound" else 0)

    def hungry(module, args):  # by far more than the allocator's pages, so that they decide nothing
        if args[0].shape[1] > 16:
            torch.empty(200 * MIB, dtype=torch.uint8, device="softcard")

    expected = paint(load_pipeline(deep), 128)
    gc.collect()
    monkeypatch.setattr(ActivationEstimator, "activations", activations)
    pipeline = load_pipeline(deep, vram=clean_card + 300 * MIB, size="64x64")
    pipeline.transformer.proj_out.register_forward_pre_hook(hungry)
    gc.collect()  # A load leaves a few KiB of garbage on the card.
    paint(pipeline)  # the scheduler keeps its timesteps on the card from now on
    before, hooks = torch.accelerator.memory_allocated(), len(hooked(pipeline))
    for attempt in range(2):
        caplog.clear()
        assert paint(pipeline, 128) == expected
        assert (torch.accelerator.memory_allocated(), len(hooked(pipeline))) == (before, hooks)
        # The second time, it knows.
        assert ("Trying again" in caplog.text) == (estimate == "far too low" and attempt == 0)
    assert sum(residency(pipeline).prefetcher.moved.values()) > 0


def test_freed_host_memory_goes_back_to_the_system_after_a_request(deep):
    pipeline = load_pipeline(deep, quantization="int8")
    paint(pipeline)
    blocks = [b"x" * (64 << 10) for _ in range(2048)]
    del blocks[::2]  # 64 MiB of holes, which free() cannot return
    before = host_memory.resident()[0]
    paint(pipeline)
    assert host_memory.resident()[0] < before - 32 * MIB


def test_blocks_stay_away_while_another_program_holds_their_memory(deep, deep_image, other_program):
    pipeline = load_pipeline(deep, quantization="int8", size="64x64", reserve=0)
    residency(pipeline).offload(2**40)
    other_program(leaving_mib=0)
    residency(pipeline).onload()
    assert hooked(pipeline)
    other_program(leaving_mib=64)
    assert paint(pipeline) == deep_image
    other_program(None)
    assert paint(pipeline) == deep_image
    assert not hooked(pipeline)


def test_a_request_that_cannot_fit_is_refused_and_the_next_is_served(deep, deep_image, clean_card):
    pipeline = tight(deep, clean_card)
    for size in (4096, 1024):  # refused by the estimate, and after running out
        with pytest.raises(BudgetError, match=rf"{size}x{size} does not fit.*smaller size"):
            paint(pipeline, size)
    assert paint(pipeline) == deep_image


def test_pinning_that_fails_part_way_changes_nothing(deep, deep_image, clean_card, monkeypatch, caplog):
    left, stock = [45 * MIB], allocator.pinned_bytes

    def capped(size):
        left[0] -= size
        return stock(size) if left[0] > 0 else None

    monkeypatch.setattr(allocator, "pinned_bytes", capped)
    pipeline = tight(deep, clean_card, 48)
    assert {group.pinned for group in residency(pipeline).groups if group.offloaded} == {True, False}
    assert "pins no more than" in caplog.text
    assert paint(pipeline) == deep_image


def test_a_short_host_streams_unquantized_weights_from_their_files(deep, clean_card):
    expected = paint(load_pipeline(deep))
    gc.collect()
    pipeline = load_pipeline(deep, vram=clean_card + 64 * MIB, ram="10MiB", size="64x64")
    assert pipeline._lowvram.plan.bytes_in(Place.FILE) > 50 * MIB
    assert paint(pipeline) == expected


def test_a_budget_that_cannot_work_is_refused_unread(deep, reads, clean_card):
    with pytest.raises(BudgetError, match=r"needs \d+ MiB.*there are 10 MiB.*raise the vram option"):
        load_pipeline(deep, quantization="int8", vram=clean_card + 10 * MIB)
    with pytest.raises(BudgetError, match=r"does not fit the host.*cache_dir"):
        load_pipeline(deep, quantization="int8", vram=clean_card + 48 * MIB, ram="2MiB", size="64x64")
    assert not reads


def test_a_streamed_model_still_saves_its_weights(deep, clean_card):
    expected = {name: t.cpu() for name, t in load_pipeline(deep, quantization="int8").transformer.state_dict().items()}
    gc.collect()
    state = tight(deep, clean_card).transformer.state_dict()
    assert [name for name in expected if not torch.equal(state[name].cpu(), expected[name])] == []


def test_torchao_layers_stream_too(deep, clean_card):
    config = Int8WeightOnlyConfig(set_inductor_config=False)
    expected = paint(load_pipeline(deep, quantization=config))
    gc.collect()
    pipeline = load_pipeline(deep, quantization=config, vram=clean_card + 64 * MIB, size="64x64")
    assert pipeline._lowvram.plan.step_bytes > 0
    assert paint(pipeline) == expected


def test_lm_head_costs_nothing_until_its_logits_are_read(families, card, reads):
    encoder = load_pipeline(families["qwen-image"]).text_encoder
    stock = type(encoder).from_pretrained(families["qwen-image"] / "text_encoder").to(card)
    output = encoder(input_ids=TOKENS.to(card))
    assert "lm_head.weight" not in {tensor.name for tensor, _, _ in reads} | set(dict(encoder.named_parameters()))
    assert relative_error(output.logits[:, -1], stock(input_ids=TOKENS.to(card)).logits[:, -1]) == 0
    generated = [model.generate(TOKENS.to(card), max_new_tokens=3, do_sample=False) for model in (encoder, stock)]
    assert torch.equal(*generated)


def test_phases_and_transfers_are_profiler_ranges(deep, clean_card):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pipeline = tight(deep, clean_card)
        residency(pipeline).prefetcher.onload(next(p for p in reversed(residency(pipeline).groups) if p.offloaded))
    names = {event.name() for event in profile.profiler.kineto_results.events()}
    assert {f"lowvram.{name}" for name in ("build", "plan", "check", "load.transformer", "place")} <= names
    assert any(name.startswith("lowvram.transfer.transformer.") for name in names)


def test_byte_order_marks_and_a_variant_for_some_components(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    (folder / "text_encoder/model.safetensors").rename(folder / "text_encoder/model.fp16.safetensors")
    (folder / "text_encoder/model.safetensors").write_bytes(b"must not be opened")
    for part in (folder, *filter(lambda path: path.is_dir(), folder.iterdir())):
        with_marks(part)
    assert paint(load_pipeline(folder, variant="fp16")) == paint(load_pipeline(flux))


def test_a_models_own_code_is_never_run(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    (folder / "transformer/mine.py").write_text("raise SystemExit('it ran')")
    edit_json(folder / "model_index.json", transformer=["mine", "Mine"])
    with pytest.raises(CheckpointError, match="own code"):
        load_pipeline(folder)
