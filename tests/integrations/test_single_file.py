"""One file as the model, with its encoders and VAE found around it."""

import json
import re
import shlex
import shutil
import time

import diffusers
import makers
import models_folder
import pytest
import torch
from checkpoints import edit_json
from engines import engine, paint_pipeline
from models_folder import negated, read_only, save, weights_in
from safetensors.torch import load_file
from templates import writing

from lowvram_init import CheckpointError, OptionError, load, load_pipeline
from lowvram_init.integrations.single_files import open_configs, with_components
from lowvram_init.planning.options import Options

pytestmark = pytest.mark.long


@pytest.fixture
def comfy(flux, tmp_path):
    return models_folder.write("flux", flux, tmp_path)


@pytest.fixture
def wan(families, tmp_path):
    return models_folder.write("wan", families["wan"], tmp_path)


def wrong_weights(pipeline, original):
    """Against diffusers' own load of the whole folder."""
    stock = diffusers.DiffusionPipeline.from_pretrained(original, torch_dtype=torch.bfloat16)
    wrong = []
    for name, model in stock.components.items():
        if isinstance(model, torch.nn.Module):
            ours = getattr(pipeline, name).state_dict()
            wrong += [f"{name}.{key}" for key, t in model.state_dict().items() if not torch.equal(ours[key], t)]
    return wrong


def loaded(folder, **options):
    return load_pipeline(folder.model, **{"base": folder.base, "device": "cpu"} | options)


def chosen(folder, model=None, **given):
    """The search alone, which is quicker than a load."""
    options = Options.parse({"base": folder.base} | given)
    sources = with_components(options, *open_configs(model or folder.model, None, options.base)).components
    return {name: " and ".join(own) for name, own in sources.items()}


def as_text(files):
    return {name: str(path) for name, path in files.items()}


def flags_in(error):
    return [shlex.split(line.removeprefix("  - "))[1] for line in str(error.value).splitlines() if line[:4] == "  - "]


@pytest.mark.parametrize("family", ["flux", "z-image", "klein", "sd3", "qwen-image", "wan", "ernie"])
def test_each_component_gets_exactly_its_own_weights_from_a_read_only_folder(family, families, tmp_path, caplog):
    folder = models_folder.write(family, families[family], tmp_path)
    if family in ("flux", "z-image", "sd3"):
        twin = "ae" if family == "sd3" else "sd3_vae"
        negated(folder.files["vae"], folder.models / f"vae/{twin}.safetensors")
    with read_only(folder.root):
        pipeline = loaded(folder)
    assert wrong_weights(pipeline, folder.original) == []
    summary = next(message for message in caplog.messages if message.startswith("Loaded in"))
    assert {f"{name}: {file}" for name, file in folder.files.items()} <= set(summary.splitlines())


def test_a_look_alike_alone_is_refused_and_each_flag_in_the_message_works(comfy, reads):
    shutil.rmtree(comfy.models / "vae")
    twin = negated(comfy.original / "vae/diffusion_pytorch_model.safetensors", comfy.models / "vae/sd3_vae.safetensors")
    with pytest.raises(CheckpointError, match=r"No file for the vae .* has a usual name") as refusal:
        loaded(comfy, base=comfy.original)
    assert not reads
    assert flags_in(refusal) == [f"vae={twin}", f"vae={comfy.original}"]
    theirs, own = (loaded(comfy, base=comfy.original, vae=flag.partition("=")[2]) for flag in flags_in(refusal))
    assert wrong_weights(own, comfy.original) == []
    assert torch.equal(theirs.vae.decoder.conv_in.weight, -own.vae.decoder.conv_in.weight)


def test_with_no_candidate_the_bases_own_weights_are_used(comfy, caplog):
    shutil.rmtree(comfy.models / "vae")
    assert wrong_weights(loaded(comfy, base=comfy.original), comfy.original) == []
    assert "\nvae: the base" in caplog.text


def test_a_usual_name_with_other_shapes_is_not_taken(comfy, families):
    save(comfy.models / "vae/ae.safetensors", weights_in(families["sdxl"] / "vae"))
    real = save(comfy.models / "vae/flux_vae.safetensors", weights_in(comfy.original / "vae"))
    assert chosen(comfy)["vae"] == str(real)


def test_a_copy_of_a_file_is_no_rival_but_another_of_its_name_is(comfy):
    other = comfy.models / "text_encoders/pony/clip_l.safetensors"
    other.parent.mkdir()
    shutil.copy(comfy.files["text_encoder"], other)
    assert chosen(comfy) == as_text(comfy.files)
    negated(comfy.files["text_encoder"], other)
    with pytest.raises(CheckpointError, match=r"Different files called clip_l\.safetensors") as refusal:
        chosen(comfy)
    assert flags_in(refusal)[:2] == [f"text_encoder={file}" for file in (comfy.files["text_encoder"], other)]


def test_what_the_file_holds_comes_before_its_neighbours(comfy):
    prefixes = {"transformer": "model.diffusion_model.", "text_encoder": "text_encoders.clip_l.transformer."}
    tensors = {prefix + key: t for name, prefix in prefixes.items() for key, t in load_file(comfy.files[name]).items()}
    tensors |= writing.prefixed("vae.", load_file(comfy.files["vae"]))
    whole = save(comfy.models / "checkpoints/no t5.safetensors", tensors)
    for name in ("text_encoder", "vae"):
        negated(comfy.files[name], comfy.files[name].with_suffix(".tmp")).replace(comfy.files[name])
    assert wrong_weights(load_pipeline(whole, base=comfy.base, device="cpu"), comfy.original) == []


def test_sd3s_clip_l_needs_no_projection(families, tmp_path):
    import transformers

    folder = models_folder.write("sd3", families["sd3"], tmp_path)
    edit_json(folder.base / "text_encoder/config.json", projection_dim=64)
    edit_json(folder.base / "text_encoder_2/config.json", hidden_act="gelu")
    assert transformers.AutoConfig.from_pretrained(folder.base / "text_encoder").hidden_act == "quick_gelu"
    state = weights_in(folder.original / "text_encoder")
    save(folder.files["text_encoder"], {name: t for name, t in state.items() if "projection" not in name})
    assert torch.equal(loaded(folder).text_encoder.text_projection.weight, torch.eye(64).bfloat16())


def test_ggufs_are_found_by_their_names_with_their_vision_tower(families, tmp_path):
    folder = models_folder.write("qwen-image", families["qwen-image"], tmp_path)
    state = load(folder.original, subfolder="text_encoder", device="cpu").state_dict()
    text = folder.files["text_encoder"].with_name("Qwen2.5-VL-7B-Instruct-UD-Q4_K_XL.gguf")
    makers.write_gguf(text, {n: t for n, t in state.items() if "visual" not in n}, {}, makers.llama_cpp_name)
    tower = makers.vision_tower_as_mmproj(state)
    makers.write_gguf(text.with_name("Qwen2.5-VL-7B-Instruct-mmproj-BF16.gguf"), tower, {})
    makers.write_gguf(text.with_name("Another-VL-mmproj-BF16.gguf"), {n: -t for n, t in tower.items()}, {})
    folder.files["text_encoder"].unlink()
    makers.write_gguf(dit := folder.model.with_name("qwen-image-Q8_0.gguf"), load_file(folder.model), {})
    assert wrong_weights(load_pipeline(dit, base=folder.base, device="cpu"), folder.original) == []


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("Wan2.2-T2V-A14B-HighNoise-Q8_0", "Wan2.2-T2V-A14B-LowNoise-Q4_K_M"),
        ("Wan2_2-T2V-A14B_HIGH_fp8_e4m3fn_scaled_KJ", "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ"),
        ("flowMix_t2vHighV2", "flowMix_t2vLowV2"),
    ],
)
def test_either_of_two_dits_finds_the_other(high, low, wan):
    names = {"transformer": high, "transformer_2": low}
    pair = {key: shutil.copy(wan.files[key], wan.model.with_name(f"{name}.safetensors")) for key, name in names.items()}
    for file in pair.values():
        assert chosen(wan, file) == as_text(wan.files | pair)


def test_another_models_second_dit_is_not_taken_in_silence(wan):
    other = wan.files["transformer_2"].rename(wan.model.with_name("wan2.2_bernini_r_low_noise_fp16.safetensors"))
    with pytest.raises(CheckpointError, match="has the name of the model's other half") as refusal:
        chosen(wan)
    assert flags_in(refusal) == [f"transformer_2={other}", f"transformer_2={wan.base}"]
    unnamed = wan.model.rename(wan.model.with_name("my_wan_lowvram.safetensors"))
    with pytest.raises(CheckpointError, match="does not say which this is"):
        chosen(wan, unnamed)
    assert chosen(wan, unnamed, components={"transformer_2": other})["transformer"] == str(unnamed)


def moved(folder, name, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    folder.files[name] = folder.files[name].rename(path)


def test_links_and_extra_model_paths_are_followed(comfy, tmp_path, monkeypatch):
    moved(comfy, "vae", tmp_path / "big disk/vae/ae.sft")
    (comfy.models / "vae/linked").symlink_to(tmp_path / "big disk/vae")
    (comfy.models / "vae/loop").symlink_to(comfy.models)
    (comfy.models / "vae/ae.safetensors").symlink_to(tmp_path / "gone")
    moved(comfy, "text_encoder", tmp_path / "forge/models/text_encoder/CLIP-L.safetensors")
    moved(comfy, "text_encoder_2", tmp_path / "shared/b/t5-v1_1-xxl-encoder-bf16 (1).safetensors")
    monkeypatch.setenv("SHARED", str(tmp_path / "shared"))
    (comfy.root / "extra_model_paths.yaml").write_text(
        "\ufeff# two programs\r\nforge:\r\n  base_path: ../forge\r\n  clip: models\\text_encoder\r\nunused:\r\n"
        "other:\r\n  base_path: $SHARED\r\n  is_default: true\r\n  text_encoders: |\r\n    a\r\n    b/\r\n"
    )
    assert chosen(comfy) == as_text(comfy.files | {"vae": comfy.models / "vae/linked/ae.sft"})
    (comfy.root / "extra_model_paths.yaml").write_text("base_path: ../forge\nclip: models\n")
    with pytest.raises(CheckpointError, match=r"extra_model_paths\.yaml must have a name for each program"):
        chosen(comfy)


@pytest.mark.parametrize("places", [("Stable-diffusion/flux", "text_encoder", "text_encoder", "VAE"), ("",) * 4])
def test_forges_folders_and_a_plain_folder_are_searched(places, comfy, tmp_path):
    for (name, file), place in zip(comfy.files.items(), places, strict=True):
        moved(comfy, name, tmp_path / "webui/models" / place / file.name)
    assert chosen(comfy) == as_text(comfy.files)


def test_models_dir_serves_a_file_that_lies_elsewhere(comfy, tmp_path):
    moved(comfy, "transformer", tmp_path / "Downloads/tune.safetensors")
    assert chosen(comfy) == {"transformer": str(comfy.model)}
    assert chosen(comfy, models_dir=comfy.root) == chosen(comfy, models_dir=comfy.models) == as_text(comfy.files)
    with pytest.raises(OptionError, match=r"models_dir=.*is not a folder"):
        chosen(comfy, models_dir=tmp_path / "gone")
    with pytest.raises(OptionError, match="models_dir is for a model that is one file"):
        load_pipeline(comfy.original, models_dir=comfy.root)


def test_damaged_and_unfinished_neighbours_are_passed_over(comfy, caplog):
    data, vaes = comfy.files["vae"].read_bytes(), comfy.models / "vae"
    moved(comfy, "vae", vaes / "z/flux1_vae.safetensors")
    (vaes / "ae.safetensors").write_bytes(data[:-100])
    (vaes / "flux_ae.safetensors").write_bytes(data[:-1000] + bytes(1000))
    (vaes / "flux_ae.safetensors.aria2").touch()
    (vaes / "ae.safetensors.part").write_bytes(data)
    (vaes / "flux1_ae.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (vaes / "flux_vae.safetensors").touch()
    (vaes / "ae.gguf").write_bytes(b"GGUF" + b"\xff" * 60)
    (vaes / "._ae.safetensors").write_bytes(data)
    assert wrong_weights(loaded(comfy), comfy.original) == []
    assert re.search(r"Passed over for vae: \S.*/ae\.safetensors is cut off", caplog.text)


def test_500_files_are_searched_in_under_two_seconds_from_their_headers(comfy, reads):
    """No encoder or VAE has a usual name or the right shapes, so none can be left out. The files are sparse."""
    for kind in ("vae", "text_encoders"):
        shutil.rmtree(comfy.models / kind)
    kinds = {  # Each has its tensors' names, their number, and the number of architectures among its 100 files.
        "vae": ("decoder.up.{}.conv.weight", 250, 10),
        "text_encoders": ("model.layers.{}.embed_tokens.weight", 400, 20),
        "checkpoints": ("model.diffusion_model.input_blocks.{}.weight", 2500, 1),
        "loras": ("lora_unet_blocks_{}.lora_up.weight", 900, 1),
        "unsorted": ("diffusion_model.blocks.{}.lora_A.weight", 900, 1),
    }
    for kind, (name, count, architectures) in kinds.items():
        for number in range(100):
            path = comfy.models / kind / f"{number}.safetensors"
            if number < architectures:
                hole = torch.empty(1024, 1024 + number, device="meta")
                writing.save(path, dict.fromkeys(map(name.format, range(count)), hole), {"title": "000"})
                size = path.stat().st_size
                with path.open("rb") as file:
                    header = file.read(8 + int.from_bytes(file.peek(8)[:8], "little"))
            with path.open("wb") as file:
                file.write(header.replace(b'"000"', b'"%03d"' % number))
                file.truncate(size)
    started = time.process_time()
    assert chosen(comfy) == {"transformer": str(comfy.model)}
    seconds = time.process_time() - started
    print(f"The search took {seconds:.2f} s.")
    assert seconds < 2
    assert not reads


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("lora", r"this is a LoRA for FLUX\.1\. .*--lora '"),
        ("vae", "this is a VAE.*--component 'vae="),
        ("text_encoder_2", "this is a text encoder"),
        ("controlnet", "this is a ControlNet"),
        ("unknown", "is a model of no family that lowvram knows. Give base"),
        ("cut", "is cut off"),
    ],
)
def test_a_file_of_the_wrong_kind_is_called_what_it_is(kind, message, comfy):
    dit, file = load_file(comfy.model), comfy.files.get(kind, comfy.models / "loras/a file.safetensors")
    if kind == "cut":
        file.write_bytes(comfy.model.read_bytes()[:-9])
    elif kind not in comfy.files:
        controlnet = dit | {"controlnet_blocks.0.weight": torch.ones(2)}
        save(file, {"lora": writing.lora(dit, "blocks", 2), "controlnet": controlnet}.get(kind, {"w": torch.ones(2)}))
    with pytest.raises(CheckpointError, match=message):
        load_pipeline(file)


def test_a_base_of_the_wrong_kind_is_refused(comfy, families):
    for base, message in {
        families["z-image"]: "is a FLUX.1 model, and does not fit the base .* a ZImagePipeline",
        comfy.original / "vae": "has no model_index.json. Give base",
        comfy.root / "gone": "The base cannot be opened: There is no folder",
        comfy.files["vae"]: "is a file of weights. Give base",
    }.items():
        with pytest.raises((CheckpointError, OptionError), match=message):
            loaded(comfy, base=base)


def test_the_commands_take_a_file(comfy, cli, tmp_path):
    flags = (comfy.model, "--base", comfy.base, "-q", "int8", "--backend", "diffusers")
    with read_only(comfy.root):
        status, out, _ = cli("plan", *flags, "--card", "8GB")
        assert (status, f"vae: {comfy.files['vae']}" in out) == (0, True)
        words = shlex.split(out.splitlines()[-1])
        assert (words[2], json.loads(words[-1])) == (str(comfy.model), {"lowvram": {"base": str(comfy.base)}})
        assert cli("export", *flags, tmp_path / "out")[0] == 0
        assert cli("verify", *flags, "--size", "64x64", "--steps", "2", "--out", tmp_path / "a.png")[0] == 0
    expected = paint_pipeline(load_pipeline(comfy.original, quantization="int8"))
    assert paint_pipeline(load_pipeline(tmp_path / "out")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen-image-2.1", "flux", "z-image", "ernie"])
def test_the_engine_paints_from_a_file_as_from_its_folder(family, families, request, tmp_path):
    original = request.getfixturevalue("tiny") if family == "qwen-image-2.1" else families[family]
    folder = models_folder.write(family, original, tmp_path)
    base = shutil.copytree(original, tmp_path / "another model")
    for path in base.glob("vae/*.safetensors"):
        negated(path, path.with_suffix(".tmp")).replace(path)
    images = []
    with read_only(folder.root):
        for model, options in ((folder.model, {"base": str(base)}), (original, None), (base, None)):
            with engine(model, lowvram=options) as running:
                images.append(running.paint(size=64).tobytes())
                assert (f"vae: {folder.files['vae']}" in running.runner.loaded.report.notes) == bool(options)
    assert images[0] == images[1] != images[2]


@pytest.mark.slow
def test_the_engine_never_drops_a_files_options_in_silence(comfy):
    overrides = {"0": {"additional_config": {"lowvram": {"models_dir": "elsewhere"}}}}
    with (
        pytest.raises(OptionError, match="Give it in --additional-config"),
        engine(comfy.model, lowvram={"base": str(comfy.base)}, stage_overrides=overrides),
    ):
        pass
    with pytest.raises(OptionError, match="base is for a model that is one file"):
        engine(comfy.original, lowvram={"base": str(comfy.base)}).__enter__()
