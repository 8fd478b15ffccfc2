"""Weights from single files, under whatever names their makers gave them."""

import json

import diffusers
import makers
import pytest
import torch
import transformers
from checkpoints import TOKENS, relative_error
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from engines import paint_pipeline, stream_everything, without_weights
from makers import in_turn, llama_cpp_name
from original_names import to_original
from safetensors.torch import load_file, save_file

from lowvram_init import CheckpointError, OptionError, load, load_pipeline
from lowvram_init.model.kinds import Kind

pytestmark = pytest.mark.long
DIT = "transformer/diffusion_pytorch_model.safetensors"


def differences(model, expected):
    state = model.state_dict()
    assert state.keys() == expected.state_dict().keys()
    return [name for name, tensor in expected.state_dict().items() if not torch.equal(state[name], tensor)]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", ["flux", "klein", "z-image", "wan", "sd3", "qwen-image"])
def test_a_dit_loads_under_its_original_names(family, quantization, families, tmp_path):
    state = to_original(family, load_file(families[family] / DIT))
    save_file({f"model.diffusion_model.{name}": t for name, t in state.items()}, tmp_path / "tune.safetensors")
    options = {"subfolder": "transformer", "quantization": quantization, "device": "cpu"}
    bare = without_weights(families[family], tmp_path, "transformer")
    ours = load(bare, weights=tmp_path / "tune.safetensors", **options)
    assert differences(ours, load(families[family], **options)) == []


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_a_gguf_under_original_names_is_split_and_reshaped_without_being_decoded(family, families, tmp_path):
    state = load_file(families[family] / DIT)
    original = to_original(family, state)
    makers.write_gguf(tmp_path / "original.gguf", original, in_turn(original, ["Q8_0"]))
    values = makers.write_gguf(tmp_path / "renamed.gguf", state, in_turn(state, ["Q8_0"]))
    options = {"subfolder": "transformer", "device": "cpu"}
    ours, renamed = (load(families[family], weights=tmp_path / f"{n}.gguf", **options) for n in ("original", "renamed"))
    assert differences(ours, renamed) == []
    assert torch.equal(ours.proj_out.weight, values["proj_out.weight"].bfloat16())
    names = [name for name in in_turn(state, ["Q8_0"]) if "blocks" in name]
    assert [ours.state_dict()[name].nbytes for name in names] == [state[name].numel() * 34 // 32 for name in names]


def test_an_all_in_one_file_fills_each_component_and_can_be_cached_and_exported(flux, tmp_path, cli):
    parts = {
        "model.diffusion_model.": to_original("flux", load_file(flux / DIT)),
        "text_encoders.clip_l.transformer.": load_file(flux / "text_encoder/model.safetensors"),
        "text_encoders.t5xxl.transformer.": load_file(flux / "text_encoder_2/model.safetensors"),
        "vae.": load_file(flux / "vae/diffusion_pytorch_model.safetensors"),
    }
    tensors = {prefix + name: tensor.float() for prefix, state in parts.items() for name, tensor in state.items()}
    file = tmp_path / "all in one.safetensors"
    save_file(tensors | {"text_encoders.clip_l.logit_scale": torch.ones(())}, file)
    names = ("transformer", "text_encoder", "text_encoder_2", "vae")
    bare, options = without_weights(flux, tmp_path, *names), {"components": dict.fromkeys(names, file)}
    assert paint_pipeline(load_pipeline(bare, **options)) == paint_pipeline(load_pipeline(flux))
    expected = paint_pipeline(load_pipeline(flux, quantization="int8", include=["*"]))
    for _ in range(2):
        cached = load_pipeline(bare, quantization="int8", include=["*"], cache_dir=tmp_path / "cache", **options)
        assert paint_pipeline(cached) == expected
    flags = [f"--component={name}={file}" for name in names]
    assert cli("export", bare, tmp_path / "out", "-q", "int8", "--include=*", "--backend", "diffusers", *flags)[0] == 0
    assert paint_pipeline(load_pipeline(tmp_path / "out")) == expected


def test_a_changed_replacement_rebuilds_the_cache(flux, tmp_path):
    state, file = load_file(flux / DIT), tmp_path / "tune.safetensors"
    options, images = {"quantization": "int8", "components": {"transformer": file}}, []
    for sign in (1, -1):
        save_file({name: sign * tensor for name, tensor in state.items()}, file)
        images.append(paint_pipeline(load_pipeline(flux, cache_dir=tmp_path / "cache", **options)))
    assert images[0] != images[1] == paint_pipeline(load_pipeline(flux, **options))


def test_quantized_files_stream_from_where_they_are(flux, tmp_path):
    dit, t5 = to_original("flux", load_file(flux / DIT)), load_file(flux / "text_encoder_2/model.safetensors")
    makers.write_comfy(tmp_path / "dit.safetensors", dit, in_turn(dit, ["int8-convrot", "w4a8"]))
    makers.write_gguf(tmp_path / "t5.gguf", t5, in_turn(t5, ["Q8_0"], 32), lambda name: llama_cpp_name(name, "t5"))
    components = {"transformer": tmp_path / "dit.safetensors", "text_encoder_2": tmp_path / "t5.gguf"}
    pipeline = load_pipeline(flux, components=components)
    expected, residency = paint_pipeline(pipeline), pipeline._lowvram.requests.residency
    stream_everything(residency)
    replaced = [group for group in residency.groups if group.name.partition(".")[0] in components]
    replaced = [
        group for group in replaced if group.kind is not Kind.NON_BLOCK
    ]  # whose weights are decoded as they load
    assert sum(group.host_cost for group in replaced) < 0.01 * sum(group.nbytes for group in replaced)
    assert paint_pipeline(pipeline) == expected


@pytest.mark.parametrize(("family", "part"), [("flux", "text_encoder_2"), ("wan", "text_encoder")])
def test_a_t5_loads_from_llama_cpps_names(family, part, families, tmp_path):
    state = load_file(families[family] / part / "model.safetensors")
    kinds = in_turn(state, ["Q5_1"], 32)
    values = makers.write_gguf(tmp_path / "t5.gguf", state, kinds, lambda name: llama_cpp_name(name, "t5"))
    options = {"subfolder": part, "device": "cpu", "dtype": torch.float32}
    ours, stock = load(families[family], weights=tmp_path / "t5.gguf", **options), load(families[family], **options)
    stock.load_state_dict(values, strict=False)
    assert relative_error(ours(TOKENS)[0], stock(TOKENS)[0]) < 1e-5


@pytest.mark.parametrize("family", ["qwen-image", pytest.param("qwen-image-2.1", marks=pytest.mark.slow)])
def test_a_qwen_vl_loads_from_a_gguf_and_its_mmproj_or_from_comfys_names(family, families, tmp_path, request):
    base = families[family] if family == "qwen-image" else request.getfixturevalue("tiny")
    options = {"subfolder": "text_encoder", "device": "cpu"}
    expected = load(base, **options)
    state = expected.state_dict()
    makers.write_gguf(tmp_path / "text.gguf", {n: t for n, t in state.items() if "visual" not in n}, {}, llama_cpp_name)
    makers.write_gguf(tmp_path / "mmproj.gguf", makers.vision_tower_as_mmproj(state, [8] * ("2.1" in family)), {})
    assert (
        differences(load(base, weights=[tmp_path / "text.gguf", tmp_path / "mmproj.gguf"], **options), expected) == []
    )
    with pytest.raises(CheckpointError, match=r"text\.gguf lacks the vision tower.*mmproj"):
        load(base, weights=tmp_path / "text.gguf", **options)
    comfy = {name.replace("language_model.", "").replace("model.visual", "visual"): t for name, t in state.items()}
    save_file(comfy, tmp_path / "comfy.safetensors")
    assert differences(load(base, weights=tmp_path / "comfy.safetensors", **options), expected) == []


def test_an_encoder_file_needs_no_head_until_logits_are_read(families, tmp_path, card, cli):
    base, file = families["qwen-image"], tmp_path / "encoder.safetensors"
    save_file({n: t for n, t in load_file(base / "text_encoder/model.safetensors").items() if "lm_head" not in n}, file)
    pipeline = load_pipeline(base, components={"text_encoder": file})
    assert paint_pipeline(pipeline, max_sequence_length=48) == paint_pipeline(
        load_pipeline(base), max_sequence_length=48
    )
    flags = (f"--component=text_encoder={file}", "-q", "int8", "--backend", "diffusers")
    assert cli("export", base, tmp_path / "out", *flags)[0] == 0
    cached = load_pipeline(base, components={"text_encoder": file}, quantization="int8", cache_dir=tmp_path / "cache")
    stored = [load_pipeline(tmp_path / "out"), cached]
    expected = paint_pipeline(load_pipeline(base, quantization="int8"), max_sequence_length=48)
    assert [paint_pipeline(own, max_sequence_length=48) for own in stored] == [expected] * 2
    for own in (pipeline, *stored):
        with pytest.raises(CheckpointError, match=r"lacks 'lm_head\.weight'"):
            own.text_encoder(input_ids=TOKENS.to(card)).logits.sum()


def test_a_folder_or_a_whole_pipeline_can_be_the_source(flux, tmp_path):
    bare, expected = without_weights(flux, tmp_path, "transformer"), paint_pipeline(load_pipeline(flux))
    for source in (flux, flux / "transformer"):
        assert paint_pipeline(load_pipeline(bare, components={"transformer": source})) == expected


@pytest.mark.parametrize(
    ("component", "source", "message"),
    [
        ("transformer", f"klein/{DIT}", "is not a FluxTransformer2DModel"),
        ("transformer", "flux/text_encoder_2/model.safetensors", "is not a FluxTransformer2DModel"),
        ("text_encoder", "flux/text_encoder_2/model.safetensors", "is not a CLIPTextModel"),
        ("transformer", "flux/gone.gguf", "There is no file or folder"),
        ("unet", f"flux/{DIT}", "has no component 'unet'.*text_encoder_2, tokenizer"),
    ],
)
def test_a_file_for_another_model_or_component_is_refused_unread(component, source, message, families, reads):
    family, _, name = source.partition("/")
    with pytest.raises((CheckpointError, OptionError), match=message):
        load_pipeline(families["flux"], components={component: families[family] / name})
    assert not reads


def test_a_tensor_that_the_converter_would_drop_is_not_dropped_in_silence(flux, tmp_path):
    state = to_original("flux", load_file(flux / DIT)) | {"distilled_layer.weight": torch.ones(4, 4)}
    save_file(state, tmp_path / "tune.safetensors")
    with pytest.raises(CheckpointError, match=r"no place for 'distilled_layer\.weight'"):
        load(flux, subfolder="transformer", weights=tmp_path / "tune.safetensors")


def test_verify_compares_a_quantized_file_with_the_base_models_own_weights(flux, tmp_path, cli):
    state = load_file(flux / DIT)
    makers.write_comfy(tmp_path / "dit.safetensors", state, in_turn(state, ["int8-convrot"]))
    flags = ["--size", "64x64", "--steps", "2", "--json", "--backend", "diffusers", "--out", tmp_path / "a.png"]
    status, out, _ = cli("verify", flux, f"--component=transformer={tmp_path / 'dit.safetensors'}", *flags)
    assert (status, 30 < json.loads(out)["psnr_db"] < 100) == (0, True)


@pytest.mark.parametrize(("family", "part"), [("z-image", "x_pad_token"), ("wan", "scale_shift_table")])
def test_a_gguf_that_dropped_leading_dimensions_of_one_gets_them_back(family, part, families, tmp_path):
    state = load_file(families[family] / DIT)
    assert len(state[part]) == 1
    makers.write_gguf(tmp_path / "dit.gguf", to_original(family, state), {}, shapes="squeezed")
    options = {"subfolder": "transformer", "device": "cpu"}
    ours = load(families[family], weights=tmp_path / "dit.gguf", dtype=torch.bfloat16, **options)
    assert differences(ours, load(families[family], dtype=torch.bfloat16, **options)) == []


VAES = {
    "ldm-vae": lambda: diffusers.AutoencoderKLFlux2(block_out_channels=[8] * 4, norm_num_groups=4),
    "wan-vae": lambda: diffusers.AutoencoderKLWan(base_dim=4),
    "wan2.2-vae": lambda: diffusers.AutoencoderKLWan(
        base_dim=4, decoder_base_dim=8, is_residual=True, in_channels=12, out_channels=12, patch_size=2
    ),
}


@pytest.mark.parametrize("names", VAES)
def test_a_vae_loads_under_its_original_names(names, tmp_path):
    vae = VAES[names]()
    for parameter in vae.parameters():  # Two norms that changed places would otherwise be equal.
        torch.nn.init.normal_(parameter)
    vae.save_config(tmp_path / "vae")
    original = to_original(names, vae.state_dict())
    if names == "wan-vae":  # diffusers knows these names, for the published depth.
        torch.testing.assert_close(convert_wan_vae_to_diffusers(dict(original)), vae.state_dict())
    save_file(original, tmp_path / "original.safetensors")
    assert differences(load(tmp_path / "vae", weights=tmp_path / "original.safetensors", device="cpu"), vae) == []


def test_gemma_3_loads_from_a_gguf_whose_norms_have_one_added(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 96, "head_dim": 16, "num_key_value_heads": 1}
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4)
    )
    for parameter in model.parameters():
        parameter.data = torch.randint(-8, 8, parameter.shape) / 16
    model.save_pretrained(tmp_path / "gemma")
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    stored = {name: t + name.endswith("norm.weight") for name, t in state.items() if "language_model" in name}
    makers.write_gguf(tmp_path / "text.gguf", stored, {}, lambda name: llama_cpp_name(name, "gemma3"))
    save_file({name: t for name, t in state.items() if name not in stored}, tmp_path / "tower.safetensors")
    ours = load(tmp_path / "gemma", weights=[tmp_path / "text.gguf", tmp_path / "tower.safetensors"], device="cpu")
    assert differences(ours, model) == []
