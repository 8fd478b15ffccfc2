"""Each phase has its own weights on the card, and a request that runs out of memory goes on from where it can."""

import functools
import gc
import re
import threading
from unittest import mock

import diffusers
import pytest
import torch
from engines import offload_everything, stream_everything
from engines import paint_pipeline as paint
from forcing import estimating, input_shapes, phase_budget, split_into
from safetensors.torch import load_file

from lowvram_init import BudgetError, OptionError, load_pipeline
from lowvram_init.model.kinds import Granularity, Kind
from lowvram_init.offload.state import OffloadGroup
from lowvram_init.planning.activations import Activations
from lowvram_init.planning.request import Request
from lowvram_init.system.sizes import GIB, MIB, mib

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("one_streaming_check")]
SHORT = {name: {"max_sequence_length": 16} for name in ("flux", "klein", "sd3")} | {
    "wan": {"num_frames": 5, "max_sequence_length": 16},
    "krea2": {"max_sequence_length": 64},
}


def residency(pipeline):
    return pipeline._lowvram.requests.residency


def block_names(pipeline):
    return [group.name for group in residency(pipeline).groups if group.kind is Kind.BLOCK]


def taking(layer, size):
    """Each call of `layer` needs `size` bytes of the card, or what `size` makes of its input."""

    def take(module, args):
        torch.empty(size(args[0]) if callable(size) else size, dtype=torch.uint8, device="softcard")

    return layer.register_forward_pre_hook(take)


def paint_unet(pipeline, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    arguments = {"num_inference_steps": 2, "generator": torch.manual_seed(0)} | arguments
    return pipeline("a fox", height=64, width=64, **arguments).images[0].tobytes()


def test_running_out_of_memory_in_the_decode_is_tried_again_from_the_latents(deep, deep_image, clean_card, caplog):
    with estimating():
        pipeline = load_pipeline(deep, quantization="int8", vram=clean_card + 160 * MIB, size="64x64")
        taking(pipeline.vae.decoder.conv_out, 100 * MIB)
        with input_shapes([pipeline.transformer.proj_out]) as passes:
            assert paint(pipeline) == deep_image
        assert len(passes) == 2
        assert "to decode. Trying again from the VAE's input" in caplog.text
        caplog.clear()
        assert paint(pipeline) == deep_image
    assert "ran out of memory" not in caplog.text


def test_tiles_shrink_before_a_refusal_and_the_steps_run_once(flux, clean_card, monkeypatch, caplog):
    stock = diffusers.AutoencoderKL.__init__

    @functools.wraps(stock)
    def with_fluxs_tiles(vae, *args, **kwargs):
        stock(vae, *args, **kwargs)
        vae.tile_sample_min_size, vae.tile_latent_min_size = 1024, 128

    monkeypatch.setattr(diffusers.AutoencoderKL, "__init__", with_fluxs_tiles)
    with estimating():
        pipeline = load_pipeline(flux, vram=clean_card + 120 * MIB, size="64x64")
        with (
            taking(pipeline.vae.decoder, lambda latents: latents.shape[-1] * 4 * MIB),
            input_shapes([pipeline.transformer.proj_out]) as passes,
        ):
            assert len(paint(pipeline, 272)) == 272 * 272 * 3
        assert len(passes) == 2
        assert re.findall(r"in tiles of (\d+)x\d+, which changes pixels", caplog.text) == ["256", "128"]
        assert (pipeline.vae.use_tiling, pipeline.vae.tile_sample_min_size) == (False, 1024)
        with taking(pipeline.vae.decoder, GIB), pytest.raises(BudgetError, match="to decode, it needs more"):
            paint(pipeline, 272)
    assert not {"decode", "encode"} & vars(pipeline.vae).keys()


def test_tiles_that_another_program_made_necessary_go_when_it_does(flux, other_program, caplog):
    with estimating():
        pipeline = load_pipeline(flux, size="64x64")
        taking(pipeline.vae.decoder, lambda latents: latents.shape[-1] * 20 * MIB)
        expected = paint(pipeline)
        other_program(leaving_mib=120)
        assert paint(pipeline) != expected
        other_program(None)
        assert paint(pipeline) == expected


def test_running_out_of_memory_while_a_phase_starts_leaves_nothing_on_the_card(flux, monkeypatch):
    pipeline = load_pipeline(flux)
    offload_everything(residency(pipeline))
    group, before = residency(pipeline).groups[-1], torch.accelerator.memory_allocated()
    monkeypatch.setattr(OffloadGroup, "_state_in", lambda self, buffer: torch.empty(1 << 40, device="softcard"))
    with pytest.raises(torch.OutOfMemoryError):
        residency(pipeline).start_phase([group], 0)
    assert torch.accelerator.memory_allocated() == before


def test_prefetching_follows_the_order_in_which_blocks_really_run(families):
    pipeline = load_pipeline(families["sdxl"])
    expected, prefetcher, missed = paint_unet(pipeline, num_inference_steps=4), residency(pipeline).prefetcher, [[]]
    stock = prefetcher.acquire

    def acquire(group):
        if group.name.startswith("unet.") and all(slot.group is not group for slot in prefetcher._slots):
            missed[-1].append(group.name)
        return stock(group)

    pipeline.unet.register_forward_hook(lambda *call: missed.append([]))
    stream_everything(residency(pipeline))
    with mock.patch.object(prefetcher, "acquire", acquire):
        assert paint_unet(pipeline, num_inference_steps=4) == expected
    assert any("mid_block" in name for name in missed[0]), "it is declared last"
    assert missed[1:] == [["unet.down_blocks.0"], [], [], []], "what follows the last block shows as a pass starts"


def test_a_unet_whose_blocks_are_large_against_the_budget_splits_into_inner_ones(families, clean_card):
    roomy = load_pipeline(families["sdxl"])
    expected = paint_unet(roomy)
    assert "unet.up_blocks.0" in block_names(roomy)
    del roomy
    gc.collect()
    with estimating(lambda request: Activations(denoiser=30 * MIB)):
        tight = load_pipeline(families["sdxl"], vram=clean_card + 64 * MIB, size="64x64")
        assert "unet.up_blocks.0.attentions.0.transformer_blocks.2" in block_names(tight)
        assert paint_unet(tight) == expected
    assert any(".transformer_blocks." in name for name in residency(tight).prefetcher.moved)


def test_blocks_split_into_layers_before_a_refusal(deep, deep_image, clean_card):
    """The budget is whole pages of the allocator's, so that only bytes decide."""

    def load(decoder):
        with estimating(lambda request: Activations(denoiser=decoder)):
            return load_pipeline(deep, quantization="int8", vram=clean_card + 162 * MIB, size="64x64")

    whole = load(0)._lowvram.plan
    room = whole.budget.card - whole.least_card
    gc.collect()
    assert "transformer.transformer_blocks.0" in block_names(load(room - 4 * MIB))
    gc.collect()
    pipeline = load(room + 2 * MIB)
    assert "transformer.transformer_blocks.0.attn" in block_names(pipeline)
    with estimating():
        stream_everything(residency(pipeline))
        assert paint(pipeline) == deep_image


@pytest.mark.parametrize("family", ["flux", "z-image", "wan", "klein", "sd3", "qwen-image", "krea2", "ernie", "sdxl"])
def test_every_family_gives_the_same_bytes_in_layers(family, families):
    def image():
        pipeline.set_progress_bar_config(disable=True)
        arguments = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "output_type": "np"}
        return pipeline(prompt="a fox", height=32, width=32, **arguments, **SHORT.get(family, {}))[0].tobytes()

    with split_into(Granularity.LAYERS):
        pipeline = load_pipeline(families[family], quantization="int8")
    expected = image()
    stream_everything(residency(pipeline))
    assert image() == expected
    assert any(re.search(r"\.\d+\.\w*att", name) for name in residency(pipeline).prefetcher.moved)


@pytest.mark.parametrize("budget", [0, GIB], ids=["streamed", "onloaded"])
@pytest.mark.parametrize("how", ["in place", "through data", "replaced"])
def test_a_weight_that_a_callback_changes_stays_changed(how, budget, flux):
    def change(pipeline, step, timestep, values):
        dit = pipeline.transformer
        for weight in (dit.proj_out.weight, dit.transformer_blocks[1].ff.net[2].weight) if step == 0 else ():
            if how == "replaced":
                weight.data = -weight.data
            else:
                (weight if how == "in place" else weight.data).neg_()
        return values

    stock = diffusers.DiffusionPipeline.from_pretrained(flux, dtype=torch.bfloat16).to("softcard")
    expected = paint(stock, callback_on_step_end=change), paint(stock)
    pipeline = load_pipeline(flux)
    offload_everything(residency(pipeline))
    with phase_budget(budget):
        assert (paint(pipeline, callback_on_step_end=change), paint(pipeline)) == expected


def test_a_callback_may_decode_a_preview(flux):
    def preview(pipeline, step, timestep, values):
        previews.append(pipeline.vae.decode(values["latents"].view(1, 16, 8, 8)).sample.cpu())
        return values

    pipeline, previews = load_pipeline(flux), []
    expected = paint(pipeline, callback_on_step_end=preview)
    offload_everything(residency(pipeline))
    assert paint(pipeline, callback_on_step_end=preview) == expected
    assert torch.equal(torch.cat(previews[:2]), torch.cat(previews[2:]))


def test_another_threads_decode_does_not_join_the_request(flux, card):
    def decode_elsewhere(pipeline, step, timestep, values):
        thread = threading.Thread(target=pipeline.vae.decode, args=[torch.zeros(1, 16, 4, 4, device=card).bfloat16()])
        thread.start()
        thread.join(timeout=20)
        assert not thread.is_alive()
        return values

    paint(load_pipeline(flux), callback_on_step_end=decode_elsewhere)


def test_a_vae_that_the_pipeline_casts_for_the_decode_may_be_off_the_card(families):
    pipeline = load_pipeline(families["sdxl"], dtype=torch.float16)
    with pipeline.vae.decoder.register_forward_pre_hook(lambda _, args: dtypes.append(args[0].dtype)):
        dtypes = []
        expected = paint_unet(pipeline)
        for _ in range(2):
            offload_everything(residency(pipeline))
            assert paint_unet(pipeline) == expected
    assert (dtypes, pipeline.vae.dtype) == ([torch.float32] * 3, torch.float16)


@torch.no_grad()
def test_components_work_outside_a_request_while_their_non_block_layers_are_off_the_card(flux, card):
    def uses():
        embeds = pipeline.encode_prompt("a fox", None, max_sequence_length=16)[:2]
        return [pipeline.vae.decode(latents).sample, *embeds, pipeline.vae.encode(picture).latent_dist.mean]

    pipeline, latents = load_pipeline(flux), torch.randn(1, 16, 4, 4).bfloat16().to(card)
    picture = torch.randn(1, 3, 32, 32).bfloat16().to(card)
    expected, image = uses(), paint(pipeline)
    offload_everything(residency(pipeline))
    for name in ("vae", "transformer"):
        state, stored = (
            getattr(pipeline, name).state_dict(),
            load_file(flux / name / "diffusion_pytorch_model.safetensors"),
        )
        assert all(torch.equal(state[key].cpu(), stored[key]) for key in stored)
    assert all(group.offloaded for group in residency(pipeline).groups)
    assert all(map(torch.equal, uses(), expected))
    assert residency(pipeline).offloadable_bytes() > 0, "another model must be able to have what they fetched"
    offload_everything(residency(pipeline))
    assert paint(pipeline) == image


def test_a_measured_peak_corrects_the_estimate_at_other_sizes(flux, clean_card):
    with estimating(lambda request: Activations(denoiser=request.width * 2 * MIB)):
        pipeline = load_pipeline(flux)
        taking(pipeline.transformer.proj_out, 400 * MIB)
        paint(pipeline)
        estimates = [pipeline._lowvram.requests.estimate(Request(side, side)).denoise for side in (64, 128)]
    assert 380 * MIB < estimates[0] < 440 * MIB
    assert estimates[1] == 2 * estimates[0]


def test_a_measured_peak_never_changes_which_savers_run(flux, clean_card, caplog):
    def decoder(request):
        return Activations(decoder=request.width**2 * 32 * 1024, pixels=request.width**2)

    with estimating(decoder):
        pipeline = load_pipeline(flux, vram=clean_card + 200 * MIB, size="64x64")
        first = paint(pipeline, 96)
        assert "in tiles" in caplog.text
        paint(pipeline, 64)
        assert pipeline._lowvram.requests.estimate(Request(96, 96)).decode < 175 * MIB, "it would fit untiled"
        assert paint(pipeline, 96) == first


@pytest.mark.parametrize("decoder", [0, 60 * MIB])
def test_the_log_counts_the_bytes_that_the_plan_said_a_step_would_move(decoder, deep, deep_image, clean_card, caplog):
    with estimating(lambda request: Activations(denoiser=20 * MIB, decoder=decoder)):
        pipeline = load_pipeline(deep, quantization="int8", vram=clean_card + 100 * MIB, size="64x64")
        assert [paint(pipeline) for _ in range(2)] == [deep_image] * 2
    plan = pipeline._lowvram.plan
    assert plan.step_bytes > 0
    assert bool(plan.onloaded) or not decoder
    assert re.findall(r"Weights moved in each denoising step: (.*)", caplog.text) == [mib(plan.step_bytes)] * 2


def test_the_references_option_plans_for_them(flux, caplog):
    with estimating(lambda request: Activations(denoiser=request.references * 100 * MIB)):
        plan = load_pipeline(flux, size="64x64", references=3)._lowvram.plan
    assert (plan.request, plan.activations.denoise) == (Request(64, 64, references=3), 300 * MIB)
    assert "64x64 with 3 reference images" in caplog.text


@pytest.mark.parametrize("value", [-1, 1.5, "many", True, 100])
def test_references_must_be_a_count(value, flux):
    with pytest.raises(OptionError, match="number of reference images"):
        load_pipeline(flux, references=value)
