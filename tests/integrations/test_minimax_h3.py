"""MiniMax H3 in diffusers, from ComfyUI's files and from the release's."""

import gc
import json
import shutil

import diffusers
import pytest
import torch
from checkpoints import relative_error
from engines import stream_everything
from forcing import input_shapes
from h3_oracles import PROMPT, decoded, dit_inputs, encoded_prompt, run_decoder, run_dit, stand_ins, with_lora
from PIL import Image
from safetensors.torch import load_file
from templates import minimax_h3, writing

from lowvram_init import CheckpointError, load, load_pipeline
from lowvram_init.integrations import saver_traits

pytestmark = pytest.mark.long
PICTURE = Image.effect_mandelbrot((32, 32), (-2, -1.5, 1, 1.5), 50).convert("RGB")
ROW_ORDERS = {"stacked": None, "interleaved": 128}


@pytest.fixture
def h3(tmp_path_factory):
    return stand_ins(tmp_path_factory)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The base's configs and tokenizers, as the Hub gives them."""
    base, weights = stand_ins(tmp_path_factory).base, shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(base, tmp_path_factory.mktemp("bare") / "base", ignore=weights)


def film(pipeline, **request):
    """The video and the sound, as bytes."""
    request |= {"prompt": "a fox", "height": 32, "width": 32, "num_frames": 124, "num_inference_steps": 3}
    made = pipeline(**request, generator=torch.Generator().manual_seed(0), output_type="np", output=["videos", "audio"])
    assert made["videos"].std() > 0.02 and made["audio"].std() > 0
    return made["videos"].tobytes(), made["audio"].cpu().numpy().tobytes()


@pytest.fixture(scope="module")
def stock_film(tmp_path_factory):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(stand_ins(tmp_path_factory).base))
    pipeline.load_components(dtype=torch.bfloat16)
    made = film(pipeline.to("softcard"), image=PICTURE)
    del pipeline
    gc.collect()
    return made


def test_unquantized_files_film_as_diffusers_does_from_the_folder(h3, bare, stock_film):
    pipeline = load_pipeline(bare, components=h3.files)
    assert len(pipeline.text_encoder.model.language_model.layers) == 50
    assert film(pipeline, image=PICTURE) == stock_film


@pytest.mark.exhaustive
@pytest.mark.parametrize("folder", ["base", "release"])
def test_a_folder_films_as_diffusers_does(h3, stock_film, folder):
    assert film(load_pipeline(getattr(h3, folder)), image=PICTURE) == stock_film


@pytest.mark.exhaustive
def test_the_templates_files_stay_quantized_and_stream(h3, bare):
    pipeline = load_pipeline(bare, components=h3.quantized, loras=[h3.lora])
    quantized = {component.name: len(component.quantized) for component in pipeline._lowvram.report.components}
    assert quantized == {"transformer": 3 * 6, "text_encoder": 50 * 7 + 1, "vae": 2 * 6, "audio_vae": 0}
    assert not [note for note in pipeline._lowvram.report.notes if "could not be deferred" in note]
    resident = film(pipeline)
    stream_everything(pipeline._lowvram.requests.residency)
    assert film(pipeline) == resident


def loaded(base, name, file, **options):
    """The reference kernel leaves the activations as they are."""
    kernel = "reference" if "int8" in file.name else None
    return load(base, subfolder=name, weights=file, dtype=torch.float32, device="cpu", kernel=kernel, **options)


@torch.no_grad()
def assert_runs_as(dit, class_name, tensors):
    inputs = dit_inputs()
    for found, expected in zip(dit(**inputs, return_dict=False), run_dit(class_name, tensors, inputs), strict=True):
        assert relative_error(found[0], expected) < 1e-4


def test_the_pruned_dit_with_the_turbo_lora_is_diffsynths(h3, bare):
    tensors = decoded(h3.quantized["transformer"])
    dit = loaded(bare, "transformer", h3.quantized["transformer"])
    assert_runs_as(dit, "MiniMaxH3DiTComfyPruned", tensors)
    dit = loaded(bare, "transformer", h3.quantized["transformer"], loras=[h3.lora])
    assert_runs_as(dit, "MiniMaxH3DiTComfyPruned", with_lora(tensors, h3.lora))


@torch.no_grad()
def test_blocks_in_chunks_give_what_whole_ones_do(h3, bare):
    dit, inputs = loaded(bare, "transformer", h3.quantized["transformer"]), dit_inputs()
    expected = dit(**inputs, return_dict=False)
    with saver_traits.token_chunks(dit)(8), input_shapes([block.ff for block in dit.transformer_blocks]) as shapes:
        torch.testing.assert_close(dit(**inputs, return_dict=False), expected, rtol=1e-4, atol=1e-4)
    assert {shape[1] for shape in shapes} == {7}


@torch.no_grad()
def test_the_int8_decoder_is_diffsynths(h3, bare):
    latents = torch.randn(1, 24, 2, 3, 4)
    found = loaded(bare, "vae", h3.quantized["vae"]).decoder(latents)
    assert relative_error(found, run_decoder(decoded(h3.quantized["vae"]), latents)) < 1e-4


@torch.no_grad()
def test_the_awq_encoder_is_the_whole_one_with_its_decoded_columns_scaled(h3, bare):
    others = dict.fromkeys(("transformer", "vae", "audio_vae"))
    options = {"dtype": torch.float32, "device": "cpu", "kernel": "reference"}
    encoder = load_pipeline(bare, text_encoder=h3.quantized["text_encoder"], **others, **options).text_encoder
    found = encoder.model(input_ids=PROMPT[None], output_hidden_states=True).hidden_states[50][0]
    assert relative_error(found, encoded_prompt(h3.base, h3.quantized["text_encoder"])[torch.float32]) < 1e-4


def assert_has_the_rows(dit, state):
    names = [name for name in state if ".attn.to_" in name]
    assert names and all(torch.equal(dit.get_parameter(name), state[name].float()) for name in names)


@pytest.mark.parametrize("order", ROW_ORDERS)
def test_a_row_order_is_told_by_the_base_or_the_name_or_else_refused(h3, bare, tmp_path, order):
    state = h3.states["transformer"]
    file = writing.publish(tmp_path, "my tune", minimax_h3.original_dit(state, ROW_ORDERS[order]))
    with pytest.raises(CheckpointError, match=r"my tune\.safetensors: nothing shows the order.*qkv_stacked"):
        loaded(bare, "transformer", file)
    assert_has_the_rows(loaded(h3.base, "transformer", file), state)
    (link := tmp_path / f"tune_qkv_{order}.safetensors").symlink_to(file)
    assert_has_the_rows(loaded(bare, "transformer", link), state)


@pytest.mark.parametrize("order", ROW_ORDERS)
@pytest.mark.parametrize("is_trained", [True, False])
def test_magnitudes_show_a_row_order_unless_only_the_heads_differ(bare, tmp_path, order, is_trained):
    """With the published count of heads. The name of ComfyUI's own file counts for less than the values."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 56, "attention_head_dim": 4, "hidden_size": 32, "num_layers": 16, "text_dim": 8}
    config = json.loads((bare / "transformer/config.json").read_text())
    dit = diffusers.MiniMaxH3Transformer3DModel.from_config(config | sizes).requires_grad_(False)
    dit.save_config(tmp_path / "base/transformer")
    for block in dit.transformer_blocks:
        heads = (0.3 * torch.randn(56)).exp().repeat_interleave(4)[:, None]
        for layer, factor in ((block.attn.to_q, 1), (block.attn.to_k, 1.2), (block.attn.to_v, 0.5)):
            layer.weight *= heads * (factor if is_trained else 1)
    tensors = minimax_h3.original_dit(dit.state_dict(), ROW_ORDERS[order] and 4)
    if is_trained:
        file = writing.publish(tmp_path, "minimax_h3_fl2va_bf16", tensors)
        assert_has_the_rows(loaded(tmp_path / "base", "transformer", file), dit.state_dict())
    else:
        with pytest.raises(CheckpointError, match="nothing shows the order"):
            loaded(tmp_path / "base", "transformer", writing.publish(tmp_path, "tune", tensors))


def test_a_quantized_file_in_the_releases_order_keeps_its_format(h3, tmp_path):
    tensors = writing.quantized(minimax_h3.original_dit(h3.states["transformer"], 128), r"^blocks\.", "convrot")
    file = writing.publish(tmp_path, "tune_int8", tensors)
    dit = loaded(h3.base, "transformer", file)
    assert "format=int8-convrot" in repr(dit.transformer_blocks[0].attn.to_k)
    assert_runs_as(dit, "MiniMaxH3DiT", decoded(file))


def test_a_lora_in_the_releases_order_is_put_in_order_if_it_says_so(h3, bare, tmp_path):
    lora = load_file(h3.lora)
    expected = loaded(bare, "transformer", h3.files["transformer"], loras=[h3.lora]).state_dict()
    for name in [name for name in lora if "qkv_proj.lora_B" in name]:
        lora[name] = lora[name].unflatten(0, (3, -1, 128)).transpose(0, 1).flatten(0, 2)
    stated = writing.publish(tmp_path, "stated", lora, {"qkv_layout": "grouped"})
    found = loaded(bare, "transformer", h3.files["transformer"], loras=[stated]).state_dict()
    torch.testing.assert_close(found, expected)
    diffsynths = writing.publish(tmp_path, "epoch-4", writing.renamed(lora, {r"(lora_[AB])": r"\1.default"}))
    with pytest.raises(CheckpointError, match=r"epoch-4\.safetensors: nothing shows the order"):
        loaded(bare, "transformer", h3.files["transformer"], loras=[diffsynths])


@pytest.mark.parametrize(("header", "alpha"), [(None, 8), ({"alpha": "32"}, 32)])
def test_lightx2vs_first_turbo_lora_gets_the_alpha_that_its_own_script_gives_it(h3, tmp_path, header, alpha):
    layer, down, up = "transformer_blocks.0.attn.to_q", torch.randn(128, 256), torch.randn(512, 128)
    tensors = {f"{layer}.lora_A.default.weight": down, f"{layer}.lora_B.default.weight": up}
    file = writing.publish(tmp_path, "minimax_h3_fl2v_turbo_4step_v0.1", tensors, header)
    dit = load(h3.base, subfolder="transformer", loras=[file], dtype=torch.float32, device="cpu")
    change = dit.get_submodule(layer).weight - h3.states["transformer"][f"{layer}.weight"]
    assert relative_error(change, alpha / 128 * up @ down) < 0.01
