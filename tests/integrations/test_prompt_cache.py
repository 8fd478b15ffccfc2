"""A repeated prompt in `load_pipeline`. Each image is compared with that of a pipeline that has no such cache."""

import diffusers
import pytest
import torch
from adapters import in_peft_names, latents, random_lora
from engines import offload_everything

from lowvram_init import load_pipeline
from lowvram_init.integrations import prompt_cache

pytestmark = pytest.mark.long


def encoders_moved(pipeline):
    moved = pipeline._lowvram.requests.residency.prefetcher.moved
    return sum(size for name, size in moved.items() if name.startswith("text_encoder"))


def runs_the_encoders(pipeline, **arguments):
    offload_everything(pipeline._lowvram.requests.residency)
    pipeline._lowvram.requests.residency.onload = lambda: None
    before = encoders_moved(pipeline)
    latents(pipeline, **arguments)
    return encoders_moved(pipeline) > before


@pytest.mark.parametrize("family", ["flux", "z-image", "klein", "qwen-image", "sd3", "sdxl", "wan"])
def test_a_repeated_prompt_gives_the_same_image_and_moves_no_encoder(family, families):
    pipeline = load_pipeline(families[family])
    own = {"sdxl": {"max_sequence_length": None}, "wan": {"num_frames": 5}}.get(family, {})
    assert runs_the_encoders(pipeline, **own)
    assert not runs_the_encoders(pipeline, seed=1, **own)
    assert runs_the_encoders(pipeline, prompt="an owl", **own)
    stock = diffusers.DiffusionPipeline.from_pretrained(families[family], dtype=torch.bfloat16).to("softcard")
    assert torch.equal(latents(pipeline, seed=2, **own), latents(stock, seed=2, **own))


def changes(pipeline, flux):
    """Each turn of the loop makes one more, and gives the call's arguments."""
    encoder = pipeline.text_encoder
    weight = encoder.get_parameter(next(name for name, _ in encoder.named_parameters() if "fc1.weight" in name))
    name = next(name for name, own in encoder.named_parameters() if own is weight)
    yield {}
    yield {"max_sequence_length": 4}
    weight.data.mul_(-1)
    yield {}
    state = encoder.state_dict()
    yield None
    state[name].mul_(2)
    yield {}
    encoder.load_state_dict({name: torch.ones(weight.shape) / 64}, strict=False)
    yield {}
    words = random_lora(flux / "text_encoder/model.safetensors", ["v_proj"], strength=2)
    pipeline.load_lora_weights(in_peft_names(words, "text_encoder."), adapter_name="words")
    yield {}
    yield {"joint_attention_kwargs": {"scale": 0.5}}
    pipeline.set_adapters("words", 0.3)
    yield {}
    pipeline.disable_lora()
    yield {}
    pipeline.tokenizer.add_tokens(["fox"])
    yield {}
    scale = [2]
    encoder.get_input_embeddings().register_forward_hook(lambda module, args, output: output * scale[0])
    yield {}
    scale[0] = -1
    yield {}


@pytest.mark.parametrize("place", ["card", "host"])
def test_no_change_to_an_encoder_or_a_tokenizer_is_missed(place, flux):
    pipeline = load_pipeline(flux)
    stock = diffusers.DiffusionPipeline.from_pretrained(flux, dtype=torch.bfloat16).to("softcard")
    if place == "host":
        runs_the_encoders(pipeline)
    before = None
    for number, (arguments, _) in enumerate(zip(changes(pipeline, flux), changes(stock, flux), strict=True)):
        expected = latents(stock, **arguments or {})
        assert torch.equal(latents(pipeline, **arguments or {}), expected), number
        assert arguments is None or before is None or not torch.equal(expected, before), number
        before = latents(stock) if arguments else expected
        assert torch.equal(latents(pipeline), before), number


@pytest.mark.parametrize("bound", [("MOST_ENTRIES", 2), ("MOST_BYTES", 3000)])
def test_the_least_recently_used_prompt_makes_way(bound, flux, monkeypatch):
    monkeypatch.setattr(prompt_cache, *bound)
    pipeline = load_pipeline(flux)
    ran = [runs_the_encoders(pipeline, prompt=prompt) for prompt in "abacab"]
    assert ran == [True, True, False, True, False, True]
