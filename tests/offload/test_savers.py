"""The savers that change rounding or pixels, under diffusers."""

import functools

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from forcing import ROUNDING_DB, forced, input_shapes, psnr
from softcard.out_of_memory import FORMS

from lowvram_init import load_pipeline

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("one_streaming_check")]
ARGUMENTS = {
    "flux": {"max_sequence_length": 16},
    "z-image": {},
    "wan": {"num_frames": 5, "max_sequence_length": 16},
    "klein": {"max_sequence_length": 16},
    "sd3": {"max_sequence_length": 16},
    "qwen-image": {},
    "krea2": {"max_sequence_length": 64},
    "ernie": {},
    "sdxl": {},
}
ROWWISE = [family for family in ARGUMENTS if family not in ("krea2", "ernie")]
# Their guidance magnifies the rounding of a batch of one: in bfloat16 they reach only 44 to 47 dB.
TOUCHY = ("sd3", "sdxl")
PROMPTS = ["a red fox that sits in the snow, at the edge of a wood", "a heron in a pond, on a grey day in autumn"]


def paint(pipeline, prompt=PROMPTS, size=64, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    arguments = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "output_type": "np"} | arguments
    return pipeline(prompt=prompt, height=size, width=size, **arguments)[0]


def denoiser(pipeline):
    return next(c for c in pipeline._lowvram.requests._workspace.components if c.name in ("transformer", "unet"))


@pytest.fixture(scope="module")
def loaded(families):
    """A family's pipeline, a way to paint with it, and its images on a roomy card."""

    @functools.cache
    def load(family, dtype=torch.bfloat16):
        pipeline = load_pipeline(families[family], quantization="int8", dtype=dtype)
        again = functools.partial(paint, pipeline, **ARGUMENTS[family])
        return pipeline, again, again()

    yield load
    load.cache_clear()


@pytest.mark.parametrize("family", ARGUMENTS)
def test_chunking_changes_pixels_only_by_rounding(family, loaded, caplog):
    pipeline, again, _ = loaded(family)
    again = functools.partial(again, prompt=PROMPTS[:1], size=128)
    expected, layers = again(), denoiser(pipeline).traits.feed_forwards
    classes = list(map(type, layers))
    with input_shapes(layers) as whole, input_shapes(layers, inside=True) as chunks, forced(chunking={"tokens": 31}):
        distance = psnr(expected, again())
    print(f"{family}: {distance:.1f} dB")
    assert distance > ROUNDING_DB
    assert max(max(shape[:-1]) for shape in chunks) <= 31 < max(max(shape[:-1]) for shape in whole)
    assert list(map(type, layers)) == classes
    assert "Feed-forward layers run 31 tokens at a time, which can change pixels by rounding." in caplog.text


@pytest.mark.parametrize("family", ROWWISE)
def test_the_sequential_batch_changes_pixels_only_by_rounding(family, loaded, caplog):
    pipeline, again, expected = loaded(family, *[torch.float32] * (family in TOUCHY))
    blocks = denoiser(pipeline).traits.rowwise_blocks()
    with input_shapes(blocks, inside=True) as shapes, forced(sequential_batch={}):
        distance = psnr(expected, again())
    print(f"{family}: {distance:.1f} dB")
    assert distance > ROUNDING_DB
    assert {shape[0] for shape in shapes} == {1}
    assert not any("forward" in vars(block) for block in blocks)
    assert "go through each block one after another, which can change pixels by rounding." in caplog.text


@pytest.mark.parametrize("family", ARGUMENTS)
def test_vae_slicing_changes_pixels_only_by_rounding(family, loaded, caplog):
    pipeline, again, expected = loaded(family)
    with input_shapes([pipeline.vae.decoder]) as shapes, forced(vae_slicing={}):
        distance = psnr(expected, again())
    print(f"{family}: {distance:.1f} dB")
    assert distance > ROUNDING_DB
    assert {shape[0] for shape in shapes} == {1}
    assert not pipeline.vae.use_slicing
    assert "The VAE decodes 2 images of 64x64" in caplog.text


def test_a_second_attempt_gets_the_prompts_that_the_first_one_got(loaded):
    def fail_once(*call):
        hook.remove()
        raise FORMS["triton"]()

    pipeline, again, expected = loaded("z-image")  # its pipeline rewrites the list
    hook = pipeline.transformer.register_forward_pre_hook(fail_once)
    assert np.array_equal(again(), expected)


def test_a_prompt_with_as_many_tokens_as_there_are_images_keeps_its_positions(loaded, card):
    pipeline, again, _ = loaded("qwen-image")
    embeds = torch.randn(3, 3, 64, generator=torch.manual_seed(0)).bfloat16().to(card)
    prompt = {"prompt": None, "prompt_embeds": embeds, "prompt_embeds_mask": torch.ones(3, 3, device=card).long()}
    expected = again(**prompt)
    with input_shapes(denoiser(pipeline).traits.rowwise_blocks(), inside=True) as shapes, forced(sequential_batch={}):
        assert psnr(expected, again(**prompt)) > 50
    assert {shape[0] for shape in shapes} == {1}


class SharedAttention(AttnProcessor2_0):
    """Every image takes on some of the others, as in style alignment."""

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        mixed = (hidden_states + hidden_states.mean(0)) / 2
        return super().__call__(attn, mixed, encoder_hidden_states, attention_mask)


def test_a_processor_that_mixes_rows_keeps_its_block_whole(loaded, monkeypatch):
    pipeline, again, _ = loaded("sdxl", torch.float32)
    mixing, plain = pipeline.unet.mid_block.attentions[0].transformer_blocks[:2]
    monkeypatch.setattr(mixing.attn1, "processor", SharedAttention())
    expected = again()
    with input_shapes([mixing.attn1, plain.attn1]) as shapes, forced(sequential_batch={}):
        assert psnr(expected, again()) > 50
    assert [shape[0] for shape in shapes[:5]] == [4, 1, 1, 1, 1]


def test_so_does_one_that_the_pipeline_sets_during_the_call(loaded):
    guided = diffusers.StableDiffusionXLPAGPipeline.from_pipe(
        loaded("sdxl", torch.float32)[0], pag_applied_layers="mid"
    )
    expected = paint(guided, "a fox", pag_scale=3.0)
    with forced(sequential_batch={}):
        assert psnr(expected, paint(guided, "a fox", pag_scale=3.0)) > 50


def test_a_cache_of_diffusers_keeps_its_blocks_whole(families):
    pipeline = load_pipeline(families["flux"])
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    again = functools.partial(paint, pipeline, **ARGUMENTS["flux"], num_inference_steps=3)
    expected = again()
    with input_shapes([pipeline.transformer.single_transformer_blocks[0].norm]) as shapes, forced(sequential_batch={}):
        assert np.array_equal(again(), expected)
    assert [shape[0] for shape in shapes] == [2], "the cache skips it after the first step"


@pytest.mark.parametrize(("name", "fields"), [("chunking", {"tokens": 24}), ("sequential_batch", {})])
def test_compiled_blocks_take_a_saver_with_no_graph_for_each_size(name, fields, families):
    from torch._dynamo.testing import CompileCounter

    def again(size):
        return paint(
            pipeline, size=size, num_inference_steps=1, guidance_scale=1.0, **ARGUMENTS["wan"] | {"num_frames": 1}
        )

    pipeline, counter, counts = load_pipeline(families["wan"]), CompileCounter(), []
    expected = {size: again(size) for size in (80, 96)}
    pipeline.transformer.compile_repeated_blocks(backend=counter, dynamic=True, fullgraph=True)
    again(80)
    whole = counter.op_count
    with forced(**{name: fields}):
        for size, image in expected.items():
            assert psnr(image, again(size)) > 50
            counts.append(counter.op_count)
    torch.compiler.reset()
    assert 0 < 2 * whole < counts[0] == counts[1], "one more graph, and a longer one"
