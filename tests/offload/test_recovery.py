"""Running out of memory and Ctrl-C never change an image, and what is added to a loaded pipeline is looked after."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import make_family
import pytest
import torch
from adapters import DIT, in_peft_names, latents, random_lora, write_controlnet
from engines import stream_everything
from forcing import estimating
from PIL import Image
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lowvram_init import BudgetError, NonFiniteError, UnsupportedError, load_pipeline
from lowvram_init.offload.snapshot import CallSnapshot
from lowvram_init.offload.state import MOVES, HeldTensor, OffloadGroup, State
from lowvram_init.system import host_memory
from lowvram_init.system.sizes import GIB, MIB

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("one_streaming_check")]
CACHES = {
    "first block": lambda pipeline: diffusers.FirstBlockCacheConfig(threshold=1e9),
    "mag": lambda pipeline: diffusers.MagCacheConfig(threshold=0.5, num_inference_steps=6, mag_ratios=[1.0] * 6),
    "taylor": lambda pipeline: diffusers.TaylorSeerCacheConfig(cache_interval=3, disable_cache_before_step=2),
    "pyramid": lambda pipeline: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 1001),
        current_timestep_callback=lambda: pipeline.current_timestep,
    ),
}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Far narrower than the usual one, since one test makes a thousand requests."""
    torch.manual_seed(0)
    pipeline, folder = make_family.flux(), tmp_path_factory.mktemp("narrow")
    pipeline.transformer = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=1,
        num_attention_heads=1,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        joint_attention_dim=64,
        pooled_projection_dim=64,
    )
    pipeline.vae = diffusers.AutoencoderKL(
        block_out_channels=[8], norm_num_groups=4, latent_channels=16, shift_factor=0.1, mid_block_add_attention=False
    )
    make_family.enliven(pipeline).to(torch.bfloat16).save_pretrained(folder)
    return folder


def stock(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16).to("softcard")


def residency(pipeline):
    return pipeline._lowvram.requests.residency


@contextlib.contextmanager
def raising(error=torch.OutOfMemoryError, at=0, layer=None):
    """At this call of `layer`, or of any module. The hook is global, so the product sees none on its modules."""
    calls = []

    def hook(module, args):
        if layer is None or module is layer:
            calls.append(module)
            if at is not None and len(calls) == at + 1:
                raise error

    with register_module_forward_pre_hook(hook):
        yield calls
    assert at is None or len(calls) > at


def with_a_lora(pipeline, narrow):
    encoder = random_lora(narrow / "text_encoder/model.safetensors", ["q_proj"])
    dit = random_lora(narrow / DIT, ["to_v"])
    pipeline.load_lora_weights(in_peft_names(dit) | in_peft_names(encoder, "text_encoder."))


@pytest.mark.parametrize("points", [8, pytest.param(None, marks=pytest.mark.exhaustive)], ids=["some", "all"])
@pytest.mark.parametrize("extra", ["nothing", "a step cache", "a callback", "a LoRA scale"])
def test_a_failure_at_each_module_call_gives_the_image_or_a_clear_error(extra, points, narrow, monkeypatch):
    def prepared(pipeline):
        if extra == "a step cache":
            pipeline.transformer.enable_cache(CACHES["first block"](pipeline))
        if extra == "a LoRA scale":
            with_a_lora(pipeline, narrow)
        return pipeline

    def callback(pipeline, step, timestep, values):
        steps.append(step)
        return {"latents": values["latents"] + len(steps)}

    def paint(pipeline):
        steps.clear()
        arguments = {"height": 4, "width": 4, "num_inference_steps": 2, "output_type": "pt"}
        if extra == "a callback":
            arguments["callback_on_step_end"] = callback
        if extra == "a LoRA scale":
            arguments["joint_attention_kwargs"] = {"scale": 0.5}
        return latents(pipeline, **arguments)

    monkeypatch.setattr(gc, "collect", lambda: 0)  # These two would be most of the test's time.
    monkeypatch.setattr(host_memory, "trim", lambda: None)
    steps, rescued = [], 0
    expected, pipeline = paint(prepared(stock(narrow))), prepared(load_pipeline(narrow))
    with raising(at=None) as calls:
        assert torch.equal(paint(pipeline), expected)
    chosen = random.Random(extra).sample(range(len(calls)), points or len(calls))
    with ThreadPoolExecutor(1) as other_thread:
        for at in chosen:
            for error in (torch.OutOfMemoryError, KeyboardInterrupt):
                if at % 2:
                    stream_everything(residency(pipeline))
                try:
                    with raising(error, at):
                        assert torch.equal(paint(pipeline), expected), at
                    rescued += 1
                except BudgetError:
                    assert extra in ("a step cache", "a callback"), at
                except KeyboardInterrupt:
                    assert error is KeyboardInterrupt
                assert torch.equal(other_thread.submit(paint, pipeline).result(timeout=60), expected), at
    print(f"{extra}: {rescued} of {len(chosen)} rescued")
    assert 0.75 * len(chosen) <= rescued <= len(chosen)


@pytest.mark.parametrize("cache", CACHES)
def test_a_call_is_repeated_beneath_a_step_cache(cache, narrow):
    def cached(pipeline):
        pipeline.transformer.enable_cache(CACHES[cache](pipeline))
        return pipeline

    expected, pipeline = latents(cached(stock(narrow)), num_inference_steps=6), cached(load_pipeline(narrow))
    for layer in (pipeline.transformer.transformer_blocks[0].attn.to_v, pipeline.transformer.norm_out):
        stream_everything(residency(pipeline))
        with raising(layer=layer, at=1):
            assert torch.equal(latents(pipeline, num_inference_steps=6), expected)


def test_only_the_block_that_failed_runs_again(narrow):
    pipeline = load_pipeline(narrow)
    expected, (first, second) = latents(pipeline), pipeline.transformer.transformer_blocks
    with raising(at=None) as calls, raising(layer=second.ff):
        assert torch.equal(latents(pipeline), expected)
    assert (calls.count(pipeline.transformer), calls.count(first), calls.count(second)) == (1, 1, 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("habit", ["changes its input", "draws random numbers", "counts its calls"])
def test_a_block_with_side_effects_gives_the_same_image_or_an_error(habit, mode, narrow):
    def effects(module, args, kwargs, output):
        """It is global, and so stands for the layers' own code."""
        if module is block.norm1 and habit == "changes its input":
            kwargs["emb"].mul_(2)
        elif module is block.ff and habit == "draws random numbers":
            return output + torch.rand(()).item()
        elif module is block:
            after()

    def counting(x):
        counts.append(None)
        return type(block.ff).forward(block.ff, x) * len(counts)

    def paint():
        torch.manual_seed(0)
        counts.clear()
        with mode(), register_module_forward_hook(effects, with_kwargs=True):
            return latents(pipeline, callback_on_step_end=lambda pipeline, step, timestep, values: values)

    pipeline, counts, after = load_pipeline(narrow), [], mock.Mock()
    block = pipeline.transformer.transformer_blocks[1]
    if habit == "counts its calls":
        block.ff.forward = counting
    expected = paint()
    after = mock.Mock(side_effect=[torch.OutOfMemoryError, None])
    if habit == "counts its calls":
        with pytest.raises(BudgetError, match="could have changed the image"):
            paint()
    assert torch.equal(paint(), expected)
    assert after.call_count == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("hooked", "failing", "is_rescued"),
    [
        ("transformer.transformer_blocks.1.attn", "transformer.transformer_blocks.1.ff", True),
        ("transformer.transformer_blocks.0", "transformer.transformer_blocks.1.ff", True),
        ("transformer.transformer_blocks.0", "text_encoder_2.encoder", True),
        ("text_encoder_2.encoder.block.0", "text_encoder_2.encoder.final_layer_norm", False),
        ("vae.decoder.conv_in", "vae.decoder.conv_out", False),
    ],
)
def test_a_hook_that_counts_its_calls_never_runs_twice(hooked, failing, is_rescued, mode, narrow):
    def count(module, args):
        counts.append(None)

    def paint():
        counts.clear()
        with mode():
            return latents(pipeline, output_type="pt", height=4, width=4)

    pipeline, counts = load_pipeline(narrow), []
    parts = torch.nn.ModuleDict({name: getattr(pipeline, name) for name in ("transformer", "text_encoder_2", "vae")})
    parts.get_submodule(hooked).register_forward_pre_hook(count)
    refusal = contextlib.nullcontext() if is_rescued else pytest.raises(BudgetError, match="a hook")
    with raising(layer=parts.get_submodule(failing)), refusal:
        image = paint()
    assert len(counts) == 1
    assert not is_rescued or torch.equal(image, paint())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_snapshot_notices_a_write_and_a_new_entry(mode, card):
    with mode():
        arguments = {"x": torch.ones(4, device=card), "cache": {}}
        for change in (lambda: arguments["x"].add_(1), lambda: arguments["cache"].update(key=1)):
            snapshot = CallSnapshot(arguments, card)
            assert snapshot.is_unchanged()
            change()
            assert not snapshot.is_unchanged()
    assert not CallSnapshot([object()], card).sees_everything


def test_where_nothing_is_safe_to_repeat_the_same_call_succeeds_after_the_error(deep, clean_card):
    def hungry(pipeline, step, timestep, values):
        steps.append(step)
        torch.empty(120 * MIB, dtype=torch.uint8, device="softcard")
        return values

    with estimating():
        pipeline, steps = load_pipeline(deep, vram=clean_card + 200 * MIB, size="32x32"), []
        expected, generator = latents(pipeline), torch.Generator().manual_seed(0)
        with pytest.raises(BudgetError, match="send the same request again"):
            latents(pipeline, generator=generator, callback_on_step_end=hungry)
        assert steps == [0]
        assert torch.equal(latents(pipeline, generator=generator, callback_on_step_end=hungry), expected)


def test_a_plain_request_starts_again_after_a_failure_in_the_pipelines_own_code(narrow):
    pipeline, scaled = load_pipeline(narrow), {"joint_attention_kwargs": {"scale": 0.5}}
    with_a_lora(pipeline, narrow)
    expected = latents(pipeline, **scaled)
    for owner, name in ((pipeline.scheduler, "step"), (pipeline, "_get_t5_prompt_embeds")):
        failing = mock.Mock(wraps=getattr(owner, name), side_effect=[torch.OutOfMemoryError, mock.DEFAULT])
        with mock.patch.object(owner, name, failing):
            assert torch.equal(latents(pipeline, **scaled), expected)
        assert failing.call_count == 2


def test_a_group_makes_only_the_moves_in_the_table(card):
    group = OffloadGroup("block", [], [HeldTensor(torch.nn.Parameter(torch.ones(4)))], card)
    assert {target for _, target in MOVES.values()} == set(State)
    group.fetch()
    with pytest.raises(RuntimeError, match="fetched, so it cannot stream"):
        group.stream(None)
    assert (group.state, group.tensors[0].tolist()) == (State.FETCHED, [1] * 4)


def test_a_gradient_is_right_through_resident_blocks_and_refused_through_streamed_ones(narrow, card):
    def gradient(pipeline):
        x = torch.linspace(-1, 1, 512).view(1, 8, 64).bfloat16().to(card).requires_grad_()
        return torch.autograd.grad(pipeline.text_encoder_2(inputs_embeds=x)[0].float().sum(), x)[0]

    pipeline = load_pipeline(narrow)
    assert torch.equal(gradient(pipeline), gradient(stock(narrow)))
    stream_everything(residency(pipeline))
    with pytest.raises(UnsupportedError, match=r"gradient cannot be taken through text_encoder_2\.encoder\.block"):
        gradient(pipeline)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["blocks", "whole"])
def test_streamed_blocks_may_be_compiled_and_need_no_graph_of_their_own(whole, narrow):
    from torch._dynamo.testing import CompileCounter

    def compiled(pipeline):
        torch.compiler.reset()
        counter = CompileCounter()
        if whole:
            pipeline.transformer = torch.compile(pipeline.transformer, backend=counter)
        else:
            pipeline.transformer.compile_repeated_blocks(backend=counter, fullgraph=True)
        return latents(pipeline), counter

    (expected, stock_counter), pipeline = compiled(stock(narrow)), load_pipeline(narrow)
    stream_everything(residency(pipeline))
    streamed, counter = compiled(pipeline)
    resident = latents(pipeline)
    stream_everything(residency(pipeline))
    assert all(torch.equal(image, expected) for image in (streamed, resident, latents(pipeline)))
    torch.compiler.reset()
    assert whole or counter.frame_count == stock_counter.frame_count > 0


@pytest.mark.parametrize("how", ["assigned", "from_pipe"])
def test_a_vae_that_was_swapped_in_is_placed_watched_and_repeated(how, narrow):
    pipeline = load_pipeline(narrow)
    expected = latents(pipeline, output_type="pt")
    vae = diffusers.AutoencoderKL.from_pretrained(narrow / "vae", dtype=torch.bfloat16)
    if how == "assigned":
        pipeline.vae = vae
    else:
        pipeline = diffusers.FluxPipeline.from_pipe(pipeline, vae=vae)
    with raising(at=None, layer=pipeline.transformer) as passes, raising(layer=vae.decoder):
        assert torch.equal(latents(pipeline, output_type="pt"), expected)
    assert len(passes) == 1
    vae.decoder.conv_out.register_forward_hook(lambda module, args, output: output * torch.nan)
    with pytest.raises(NonFiniteError, match="vae gave NaN"):
        latents(pipeline, output_type="pt")


def test_weights_make_way_for_a_later_controlnet_and_one_that_cannot_fit_is_refused(families, tmp_path, clean_card):
    def controlled(pipeline, ballast):
        model = diffusers.FluxControlNetModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
        model.register_buffer("ballast", torch.empty(ballast, dtype=torch.uint8))
        other = diffusers.FluxControlNetPipeline.from_pipe(pipeline, controlnet=model)
        return latents(other, control_image=Image.new("RGB", (32, 32), "red"))

    write_controlnet(tmp_path)
    pipeline = load_pipeline(families["flux"], vram=clean_card + 100 * MIB, size="32x32")
    assert controlled(pipeline, 30 * MIB).isfinite().all()
    with pytest.raises(BudgetError, match=r"controlnet does not fit.*give it to load_pipeline"):
        controlled(pipeline, GIB)


def test_an_adapter_that_cannot_fit_is_refused_and_leaves_the_pipeline_as_it_was(narrow, clean_card):
    pipeline = load_pipeline(narrow, vram=clean_card + 48 * MIB, size="32x32")
    expected, rank = latents(pipeline), 1 << 18
    halves = torch.zeros(rank, 32).bfloat16(), torch.zeros(32, rank).bfloat16()
    layers = {f"single_transformer_blocks.0.attn.to_{name}": halves for name in "qk"}
    with pytest.raises(BudgetError, match="The adapter does not fit"):
        pipeline.load_lora_weights(in_peft_names(layers))
    assert torch.equal(latents(pipeline), expected)


@pytest.mark.parametrize("vram", [None, 100 * MIB])
def test_the_budget_grows_when_another_program_leaves_and_stays_under_vram(vram, deep, other_program, caplog):
    def taking(size):
        def take(module, args):
            torch.empty(size, dtype=torch.uint8, device="softcard")

        return pipeline.transformer.proj_out.register_forward_pre_hook(take)

    gc.collect()
    other_program(leaving_mib=64)
    vram = vram and torch.accelerator.memory_reserved() + vram
    pipeline = load_pipeline(deep, size="32x32", reserve=0, vram=vram)
    expected = latents(pipeline)
    assert "each denoising step: 0 MiB" not in caplog.text
    other_program(None)
    assert torch.equal(latents(pipeline), expected)
    assert ("each denoising step: 0 MiB" in caplog.text) == (vram is None)
    with taking(200 * MIB), pytest.raises(BudgetError) if vram else contextlib.nullcontext():
        assert torch.equal(latents(pipeline), expected)
    assert vram is None or torch.accelerator.max_memory_reserved() <= vram
