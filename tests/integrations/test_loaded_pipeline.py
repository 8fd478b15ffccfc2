"""What a diffusers user does with a pipeline or a model once it is loaded, besides LoRAs."""

import contextlib
import copy
import gc
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
import transformers
from adapters import DIT, latents, write_controlnet
from checkpoints import edit_json, edit_tensors, logits, relative_error, stock_lm, write_lm
from engines import stream_everything
from make_family import ENCODER
from PIL import Image
from safetensors.torch import load_file

from lowvram_init import CheckpointError, OptionError, UnsupportedError, load, load_pipeline
from lowvram_init.offload.residency import Residency
from lowvram_init.system.sizes import MIB

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("one_streaming_check")]
FORMATS = [None, "int8", "fp8", "int8-convrot", "int4"]
MOST_ERROR = {None: 0, "int8": 0.03, "fp8": 0.08, "int8-convrot": 0.04, "int4": 0.25}
PICTURE = Image.effect_mandelbrot((32, 32), (-2, -1.5, 1, 1.5), 50).convert("RGB")
CONTROL = {"control_image": PICTURE}
TO_V = "single_transformer_blocks.0.attn.to_v"


def stock(folder, dtype=torch.bfloat16):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype).to("softcard")


def residency(pipeline):
    return pipeline._lowvram.requests.residency


def streaming(pipeline):
    stream_everything(residency(pipeline))
    return pipeline


def resident(pipeline):
    return pipeline


PLACES = (resident, streaming)


@pytest.fixture(params=PLACES)
def placed(request):
    """It comes before every use, since weights return to the card after a request."""
    return request.param


@pytest.fixture(scope="module")
def plain(flux):
    return latents(stock(flux))


@pytest.fixture(scope="module")
def controlnet(tmp_path_factory):
    return write_controlnet(tmp_path_factory.mktemp("controlnet"))


@pytest.fixture(scope="module")
def controlled(flux, controlnet):
    model = diffusers.FluxControlNetModel.from_pretrained(controlnet, dtype=torch.bfloat16).to("softcard")
    pipeline = diffusers.FluxControlNetPipeline(**stock(flux).components, controlnet=model)
    expected = latents(pipeline, **CONTROL)
    assert relative_error(latents(pipeline, **CONTROL, controlnet_conditioning_scale=0.0), expected) > 0.25
    return expected


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_shows_its_shape_and_dtype_and_gives_its_values(format, flux, card):
    pipeline, stored = load_pipeline(flux, quantization=format), load_file(flux / DIT)
    for placed in PLACES:
        dit = placed(pipeline).transformer
        offloaded = [group.offloaded for group in residency(pipeline).groups]
        layers = {f"{name}.weight": layer for name, layer in dit.named_modules() if isinstance(layer, torch.nn.Linear)}
        seen = {name: (layer.weight.shape, layer.weight.dtype, layer.weight.device) for name, layer in layers.items()}
        assert seen == {name: (stored[name].shape, torch.bfloat16, card) for name in layers}
        assert [group.offloaded for group in residency(pipeline).groups] == offloaded, "looking must move nothing"
        assert (
            max(relative_error(layer.weight.cpu(), stored[name]) for name, layer in layers.items())
            <= MOST_ERROR[format]
        )

        x, layer = torch.randn(3, 256).bfloat16().to(card), placed(pipeline).transformer.get_submodule(TO_V)
        expected = torch.nn.functional.linear(x, *(stored[f"{TO_V}.{leaf}"].to(card) for leaf in ("weight", "bias")))
        assert relative_error(layer(x), expected) <= MOST_ERROR[format]
        assert torch.equal(layer.weight.T[5], layer.weight.data[:, 5])


def test_a_streamed_table_can_be_resized_for_new_tokens(flux, placed):
    def with_a_token(pipeline, placed=resident):
        embedding = {"<fox>": torch.linspace(-1, 1, 64)}
        placed(pipeline).load_textual_inversion(embedding, tokenizer=pipeline.tokenizer)
        placed(pipeline).text_encoder_2.resize_token_embeddings(160, mean_resizing=False)
        return latents(placed(pipeline), prompt="a <fox>")

    assert torch.equal(with_a_token(load_pipeline(flux), placed), with_a_token(stock(flux)))


WRITES = {
    "in place": lambda layer: layer.weight.neg_(),
    "through data": lambda layer: layer.weight.data.neg_(),
    "through a view": lambda layer: layer.weight[:128].zero_(),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "a new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight, requires_grad=False)),
    "a state dict": lambda layer: layer.load_state_dict({k: -t for k, t in layer.state_dict().items()}),
}


@torch.no_grad()
def test_a_write_lasts_through_evictions(flux, plain, placed):
    """With no quantization, eviction would otherwise go back to the checkpoint."""
    reference, pipeline, before = stock(flux), load_pipeline(flux), plain
    for name, write in WRITES.items():
        for own in (reference, placed(pipeline)):
            write(own.transformer.get_submodule(TO_V))
        expected = latents(reference)
        assert not torch.equal(expected, before), name
        assert torch.equal(latents(streaming(pipeline)), expected), name
        before = expected
    assert torch.equal(latents(streaming(pipeline)), expected)


@pytest.mark.parametrize("format", FORMATS[1:])
@torch.no_grad()
def test_a_write_to_a_quantized_weight_is_refused_and_a_new_parameter_is_taken(format, flux):
    pipeline = load_pipeline(flux, quantization=format)
    expected, layer = latents(pipeline), pipeline.transformer.get_submodule(TO_V)
    for placed, write in itertools.product(PLACES, ("in place", "through data", "through a view", "new data")):
        placed(pipeline)
        with pytest.raises(UnsupportedError, match="can be read but not changed"):
            WRITES[write](layer)
    assert torch.equal(latents(pipeline), expected)
    values = layer.weight.clone()
    streaming(pipeline)
    WRITES["a new parameter"](layer)
    changed = latents(pipeline)
    assert not torch.equal(changed, expected)
    assert torch.equal(latents(streaming(pipeline)), changed)
    assert torch.equal(layer.weight, -values)


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_cast_or_a_move_is_refused_with_the_pipeline_intact(format, flux, card):
    pipeline = load_pipeline(flux, quantization=format)
    expected = latents(pipeline)
    streaming(pipeline)
    with pytest.raises(UnsupportedError, match="cannot be moved or cast"):
        diffusers.FluxImg2ImgPipeline.from_pipe(pipeline, dtype=torch.float32)
    for target in ("cpu", torch.float16):
        with pytest.raises(UnsupportedError, match="cannot be moved or cast"):
            pipeline.to(target)
    assert pipeline.to(card, torch.bfloat16) is pipeline
    assert torch.equal(latents(pipeline), expected)


def test_a_cast_of_one_component_reaches_the_copies_off_the_card(flux, card, placed):
    ids, pipeline = torch.arange(3, 11)[None].to(card), load_pipeline(flux)
    expected = stock(flux).text_encoder_2.float()(ids)[0]
    encoder = placed(pipeline).text_encoder_2.float()
    assert torch.equal(encoder(ids)[0], expected)
    assert torch.equal(streaming(pipeline).text_encoder_2(ids)[0], expected)


@pytest.mark.parametrize("format", [None, "int8"])
def test_pipelines_that_are_made_of_its_components_share_the_placement(format, flux):
    reference = diffusers.FluxImg2ImgPipeline(**stock(flux).components)
    expected, pipeline = latents(reference, image=PICTURE, strength=1.0), load_pipeline(flux, quantization=format)
    before = latents(pipeline)
    for other in (
        diffusers.FluxImg2ImgPipeline.from_pipe(streaming(pipeline)),
        diffusers.FluxImg2ImgPipeline(**pipeline.components),
    ):
        assert relative_error(latents(streaming(other), image=PICTURE, strength=1.0), expected) <= MOST_ERROR[format]
        assert residency(pipeline).displaced_bytes == 0, "its request must bring the blocks back"
    assert torch.equal(latents(streaming(pipeline)), before)
    assert type(reference) is diffusers.FluxImg2ImgPipeline


def test_four_threads_with_forty_mixed_requests_get_what_one_thread_gets(flux, tmp_path, clean_card, monkeypatch):
    folder, dit = shutil.copytree(flux, tmp_path / "flux"), diffusers.FluxTransformer2DModel
    deeper = dit.from_config(dit.load_config(flux / "transformer"), num_layers=1, num_single_layers=12)
    deeper.bfloat16().save_pretrained(folder / "transformer")
    kinds = [(seed, size, seed % 2) for seed, size in enumerate([16, 32, 48, 32, 16, 32, 16, 16, 32, 320])]

    def serve(pipeline, seed, size, is_own):
        request = {"seed": seed, "prompt": "fox " * seed, "height": size, "width": size, "num_inference_steps": 1}
        if is_own:
            pipeline = diffusers.FluxPipeline(**pipeline.components | {"scheduler": copy.deepcopy(scheduler)})
        return latents(pipeline, output_type="pt", **request)

    pipeline = load_pipeline(folder, quantization="int8", vram=clean_card + 44 * MIB, size="32x32")
    assert pipeline._lowvram.plan.step_bytes > 0
    scheduler = copy.deepcopy(pipeline.scheduler)
    expected = [serve(pipeline, *kind) for kind in kinds]
    evictions, evict = [], Residency.offload
    monkeypatch.setattr(Residency, "offload", lambda *args: evictions.append(evict(*args)) or evictions[-1])
    order = [(7 * number) % 10 for number in range(40)]
    with ThreadPoolExecutor(4) as threads:
        images = list(threads.map(lambda kind: serve(pipeline, *kinds[kind]), order))
    assert [kind for kind, image in zip(order, images, strict=True) if not torch.equal(image, expected[kind])] == []
    assert sum(evictions) >= 4


def test_threads_share_a_pipeline_on_the_cpu_too(flux):
    pipeline = load_pipeline(flux, device="cpu")

    def serve(steps):
        return latents(pipeline, num_inference_steps=steps)

    expected = torch.stack([serve(steps) for steps in range(1, 9)])
    with ThreadPoolExecutor(4) as threads:
        assert torch.equal(torch.stack(list(threads.map(serve, range(1, 9)))), expected)


@pytest.mark.parametrize("format", [None, "int8"])
def test_threads_may_call_a_streamed_component_directly(format, flux, card):
    pipeline = load_pipeline(flux, quantization=format)

    @torch.no_grad()
    def encode(start):
        return pipeline.text_encoder_2(torch.arange(start, start + 16)[None].to(card))[0]

    expected = torch.stack([encode(start) for start in range(40)])
    streaming(pipeline)
    with ThreadPoolExecutor(4) as threads:
        assert torch.equal(torch.stack(list(threads.map(encode, range(40)))), expected)


def test_a_saved_pipeline_is_whole_with_the_parts_that_were_deferred(families, tmp_path):
    streaming(load_pipeline(families["qwen-image"])).save_pretrained(tmp_path)
    expected, got = stock(families["qwen-image"]).components, stock(tmp_path).components
    for name in (name for name, part in expected.items() if isinstance(part, torch.nn.Module)):
        torch.testing.assert_close(got[name].state_dict(), expected[name].state_dict(), rtol=0, atol=0)


def test_saving_quantized_weights_is_refused_with_nothing_written(flux, lm, tmp_path):
    pipeline = load_pipeline(flux, quantization="int8")
    for model in (pipeline, pipeline.transformer, load(lm, quantization="fp8")):
        with pytest.raises(UnsupportedError, match="lowvram export"):
            model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_a_controlnet_is_quantized_and_streamed(format, flux, controlnet, controlled):
    pipeline = load_pipeline(flux, controlnet=controlnet, quantization=format)
    got = latents(pipeline, **CONTROL)
    assert relative_error(got, controlled) <= MOST_ERROR[format]
    states = pipeline.controlnet.state_dict(), load_file(controlnet / "diffusion_pytorch_model.safetensors")
    sizes = [sum(tensor.nbytes for tensor in state.values()) for state in states]
    assert sizes[0] < 0.9 * sizes[1] if format else sizes[0] == sizes[1]
    assert torch.equal(latents(streaming(pipeline), **CONTROL), got)
    assert any(name.startswith("controlnet") for name in residency(pipeline).prefetcher.moved)


def test_components_may_be_objects_or_none(flux, controlnet, card):
    model = diffusers.FluxControlNetModel.from_pretrained(controlnet, dtype=torch.bfloat16)
    other = load_pipeline(flux, controlnet=controlnet)
    with torch.no_grad():
        embeds, pooled, _ = other.encode_prompt("a fox", None, max_sequence_length=8)
    pipeline = load_pipeline(flux, controlnet=model, text_encoder_2=None, local_files_only=True)
    assert (pipeline.controlnet, pipeline.text_encoder_2, model.device) == (model, None, card)
    request = CONTROL | {"prompt": None, "prompt_embeds": embeds, "pooled_prompt_embeds": pooled}
    assert torch.equal(latents(streaming(pipeline), **request), latents(other, **CONTROL))
    with pytest.raises(OptionError, match="belongs to another loaded pipeline"):
        load_pipeline(flux, transformer=other.transformer)
    with pytest.raises(OptionError, match="no component 'tranformer'"):
        load_pipeline(flux, tranformer=None)


def test_each_component_may_have_a_dtype_of_its_own(families, card):
    dtypes = {"vae": torch.float32, "default": torch.bfloat16}
    request = {"prompt": None, "prompt_embeds": torch.linspace(-1, 1, 512).view(1, 8, 64).to(card), "num_frames": 5}
    request |= {"guidance_scale": 1.0, "output_type": "pt"}
    pipeline = load_pipeline(families["wan"], torch_dtype=dtypes)
    assert (pipeline.vae.dtype, pipeline.text_encoder.dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(latents(streaming(pipeline), **request), latents(stock(families["wan"], dtypes), **request))
    with pytest.raises(OptionError, match="'vea', which is no component"):
        load_pipeline(families["wan"], dtype={"vea": torch.float32})


LANGUAGE_MODELS = {
    "GPT2": {},  # Conv1D
    "Falcon": {},  # a subclass of Linear that reads its own weight
    "GPTJ": {"rotary_dim": 16, "n_positions": 64},  # a computed table
    "Jamba": {"num_key_value_heads": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1,
              "use_mamba_kernels": False},  # its code multiplies by a layer's weight
    "Qwen3Moe": {"num_key_value_heads": 1, "num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 128},
}  # fmt: skip


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_unusual_layers_equal_from_pretrained_and_shrink_in_every_format(name, tmp_path, card):
    torch.manual_seed(0)
    sizes = ENCODER | {"vocab_size": 32, "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 0}
    config = getattr(transformers, f"{name}Config")(**sizes | LANGUAGE_MODELS[name])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    device = "cpu" if "Moe" in name else card  # transformers counts tokens in a way that the software card lacks
    reference = stock_lm(tmp_path).to(device)
    whole = sum(parameter.nbytes for parameter in reference.parameters())
    for format in FORMATS:
        model = load(tmp_path, quantization=format, device=device)
        assert relative_error(logits(model), logits(reference)) <= MOST_ERROR[format], format
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
        assert format is None or sum(parameter.nbytes for parameter in model.parameters()) < 0.75 * whole, format


def test_the_summary_says_where_most_of_a_component_cannot_be_quantized(tmp_path, caplog):
    with caplog.at_level("INFO", "lowvram_init"):
        load(write_lm(tmp_path, vocab_size=8192), quantization="int8")
    assert "cannot be quantized" in caplog.text


def test_a_deleted_pipeline_leaves_its_memory_to_the_next(deep, clean_card):
    with contextlib.ExitStack() as undo:
        gc.disable()
        undo.callback(gc.enable)
        plans = []
        for _ in range(2):
            pipeline = load_pipeline(deep, vram=clean_card + 72 * MIB, size="64x64")
            plans.append((pipeline._lowvram.plan.device_bytes, latents(pipeline).tolist()))
            del pipeline
    assert plans[0] == plans[1]


def test_models_in_one_process_share_the_card_and_an_idle_one_gives_way(deep, lm, other_program):
    other_program(leaving_mib=200)
    first = load_pipeline(deep, size="64x64", reserve=0)
    expected = latents(first)
    assert first._lowvram.plan.step_bytes == 0
    second = load_pipeline(deep, size="64x64", reserve=0)
    assert torch.equal(latents(second), expected)
    assert residency(first).displaced_bytes > 0
    assert torch.equal(logits(load(lm)), logits(stock_lm(lm).to("softcard")))
    assert torch.equal(latents(first), expected)
    assert residency(first).displaced_bytes == 0


def test_a_later_load_neither_breaks_nor_lifts_a_pipelines_budget(deep, clean_card):
    pipeline = load_pipeline(deep, vram=clean_card + 72 * MIB, size="64x64")
    expected = latents(pipeline)
    other = load(deep, subfolder="transformer")
    assert sum(parameter.nbytes for parameter in other.parameters()) > 72 * MIB
    assert torch.equal(latents(pipeline), expected)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(72 * MIB, dtype=torch.uint8, device="softcard")


def test_another_tasks_head_loads_with_a_note_and_a_surplus_block_is_an_error(lm, tmp_path, card, caplog):
    expected, folder = logits(stock_lm(lm).to(card)), shutil.copytree(lm, tmp_path / "with a head")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({"score.weight": torch.ones(2, 64)}))
    with caplog.at_level("INFO", "lowvram_init"):
        assert torch.equal(logits(load(folder)), expected)
    assert "1 tensors of another task, such as score.weight" in caplog.text
    edit_json(folder / "config.json", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    with pytest.raises(CheckpointError, match=r"layers\.2\."):
        load(folder)


def test_nan_loads_with_a_note_only_in_a_parameter_that_is_never_used(tmp_path, card, caplog):
    sizes = ENCODER | {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 16}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors["masked_spec_embed"].fill_(torch.nan))
    sound = torch.linspace(-1, 1, 200)[None].to(card)
    with caplog.at_level("INFO", "lowvram_init"):
        got = load(tmp_path)(sound)[0]
    assert torch.equal(got, transformers.Wav2Vec2Model.from_pretrained(tmp_path).to(card)(sound)[0])
    assert "masked_spec_embed is used only in training" in caplog.text
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors["encoder.layer_norm.bias"].fill_(torch.nan))
    with pytest.raises(CheckpointError, match="NaN"):
        load(tmp_path)
