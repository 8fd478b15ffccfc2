"""Every adapter under every naming, against arithmetic that the tests do themselves."""

import itertools
import json
import random
import re
import shutil

import diffusers
import makers
import peft
import pytest
import torch
import trainers
from adapters import DIT
from checkpoints import logits, relative_error, stock_lm, write_lm
from original_names import to_original
from safetensors.torch import load_file, save_file
from trainers import ADAPTERS, adapt, key_of, write

from lowvram_init import CheckpointError, load, load_pipeline

pytestmark = pytest.mark.long
DIT_PREFIXES = [
    "", "transformer.", "unet.", "diffusion_model.", "model.diffusion_model.", "base_model.model.", "lora_unet_",
    "lora_transformer_", "lycoris_",
]  # fmt: skip
# For each place of alpha: its value, what the rank is raised to, whether it is a tensor, the settings and the header.
ALPHAS = {
    "nowhere": (None, 1, False, None, {}),
    "tensor": (2.0, 1, True, None, {}),
    "tensor and settings": (2.0, 1, True, {"r": 4, "lora_alpha": 2}, {"ss_network_alpha": "2"}),
    "settings": (12.0, 1, False, {"r": 4, "lora_alpha": 12}, {}),
    "pattern with rsLoRA": (3.0, 0.5, False, {"lora_alpha": 9, "use_rslora": True, "alpha_pattern": {".*": 3}}, {}),
    "header": (1.0, 1, False, None, {"alpha": "1"}),
    "kohya's header": (8.0, 1, False, None, {"ss_network_alpha": "8.0"}),
}
# The family, the component, the name of its original spelling, and its trainers' prefixes.
MODELS = {
    "flux": ("flux", "transformer", "flux", DIT_PREFIXES),
    "sdxl": ("sdxl", "unet", "sdxl", DIT_PREFIXES),
    **{
        family: (family, "transformer", family, DIT_PREFIXES)
        for family in ("klein", "z-image", "wan", "sd3", "qwen-image", "krea2", "ernie")
    },
    "clip": ("sdxl", "text_encoder", "clip", ["text_encoder.", "lora_te_", "lora_te1_", "text_encoders.clip_l."]),
    "open-clip": ("sdxl", "text_encoder_2", "open-clip", ["text_encoder_2.", "lora_te2_", "text_encoders.clip_g."]),
    "t5": ("flux", "text_encoder_2", None, ["lora_te2_", "lora_te3_", "text_encoders.t5xxl.transformer."]),
    "sd3's t5": ("sd3", "text_encoder_3", None, ["text_encoder_3.", "lora_te3_", "text_encoders.t5xxl.transformer."]),
    "umt5": ("wan", "text_encoder", None, ["lora_te_", "text_encoders.umt5xxl.transformer."]),
    "qwen3": ("z-image", "text_encoder", None, ["text_encoder.", "lora_te_", "text_encoders.qwen3_4b.transformer."]),
    "qwen2.5-vl": ("qwen-image", "text_encoder", None, ["text_encoder.", "lora_te_", "text_encoders.qwen25_7b."]),
}
if hasattr(diffusers, "QwenImage21Transformer2DModel"):
    MODELS["qwen-image-2.1"] = (None, "transformer", "qwen-image-2.1", DIT_PREFIXES)


def by_default(cases, *chosen):
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def widened(source, component, folder):
    """A copy of the pipeline's configs, with one component's weights in float32, so that rounding hides nothing."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in (source / component).glob("*.safetensors"):
        tensors = {name: t.float() + 0.02 * torch.randn(t.shape) for name, t in load_file(file).items()}
        save_file(tensors, folder / component / file.name)
    return folder


def loaded(folder, component, **options):
    return load(folder, subfolder=component, device="cpu", dtype=torch.float32, **options)


def from_a_file(folder, component, file, **options):
    pipeline = load_pipeline(folder, components={component: file}, device="cpu", dtype=torch.float32, **options)
    return getattr(pipeline, component)


def spelled(original, state):
    return to_original(original, state) if original else dict(state)


def layers_of(state, pattern=""):
    tables = "shared|embed_tokens|token_embedding|position_embedding|attention_bias|lm_head"
    names = [name for name, tensor in state.items() if name.endswith(".weight") and tensor.dim() > 1]
    return sorted(name[:-7] for name in names if re.search(pattern, name) and not re.search(tables, name))


def assert_equal(got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    assert [name for name in got if (got[name] - expected[name]).norm() > tolerance * expected[name].norm()] == []


def crossed_files(state, prefixes, folder, places=ALPHAS):
    """Files that cross each prefix, adapter and place for alpha, a layer for each. `state` gets their changes."""
    chance, files, layers = random.Random(0), [], layers_of(state)
    vectors = [name for name, tensor in state.items() if tensor.dim() == 1 and re.search("(weight|bias|scale)$", name)]
    for place in places:
        alpha, power, is_tensor, settings, header = ALPHAS[place]
        pairs = list(itertools.product(prefixes, ADAPTERS))
        chance.shuffle(pairs)
        for start in range(0, len(pairs), len(layers)):
            tensors, strength = {}, chance.choice([1.0, 0.6, -0.5])
            keys = {}
            for layer, (prefix, adapter) in zip(chance.sample(layers, len(layers)), pairs[start:], strict=False):
                weight, keys[layer] = state[f"{layer}.weight"], key_of(prefix, layer)
                own, change = adapter(weight, lambda rank, a=alpha, p=power: (a or rank) / rank**p)
                own |= {"alpha": torch.tensor(alpha)} if is_tensor else {}
                tensors |= {f"{keys[layer]}.{ending}": tensor for ending, tensor in own.items()}
                state[f"{layer}.weight"] = weight + strength * change
            for name in vectors:
                layer, _, leaf = name.rpartition(".")
                ending = chance.choice(["diff_b", "b_norm"] if leaf == "bias" else ["diff", "w_norm"])
                change = 0.1 * torch.randn_like(state[name])
                tensors[f"{key_of(chance.choice(prefixes), layer)}.{ending}"] = change
                state[name] = state[name] + strength * change
            path = write(folder / f"{len(files)}.safetensors", tensors, settings, **header)
            files.append({"path": path, "scale": strength})
    return files


@pytest.mark.parametrize("name", by_default(MODELS, "flux", "open-clip", "t5"))
def test_every_naming_adapter_and_place_for_alpha_gives_its_own_arithmetic(name, families, request, tmp_path):
    family, component, original, prefixes = MODELS[name]
    torch.manual_seed(0)
    base = widened(families[family] if family else request.getfixturevalue("tiny"), component, tmp_path / "base")
    plain = loaded(base, component).state_dict()
    for spelling in dict.fromkeys([original, None]):
        expected = spelled(spelling, plain)
        files = crossed_files(expected, prefixes, tmp_path)
        assert_equal(spelled(spelling, loaded(base, component, loras=files).state_dict()), expected)

        tensors = load_file(random.Random(name).choice(files)["path"])
        key = next(name for name in tensors if name.endswith(("diff", "w_norm"))).rpartition(".")[0]
        layer = key_of(prefixes[-1], layers_of(expected, "qkv|to_q|_proj|\\.w?q\\.")[0])
        strays = {
            f"{key}.unknown": torch.ones(4),
            f"{key}_more.alpha": torch.tensor(1.0),
            f"{layer}_more.lora_down.weight": torch.ones(4, 4),
            f"{prefixes[-1]}blocks.99.diff": torch.ones(4),
        }
        with pytest.raises(CheckpointError, match="only in part") as error:
            loaded(base, component, loras=[write(tmp_path / "strays.safetensors", tensors | strays)])
        assert sorted(re.findall(r"\n  - '(.*?)' ", str(error.value))) == sorted(strays)


@pytest.fixture(scope="module")
def wide_flux(flux, tmp_path_factory):
    torch.manual_seed(0)
    base = widened(flux, "transformer", tmp_path_factory.mktemp("wide") / "flux")
    return base, load_file(base / DIT)


def outputs(model, layers):
    """What the layers compute, and what their weights read as."""
    found = {}
    for name in layers:
        layer = model.get_submodule(name)
        found[f"{name}.weight"] = (layer(torch.eye(layer.in_features)) - layer.bias).T
        assert relative_error(layer.weight.clone(), found[f"{name}.weight"]) < 1e-4
    return found


@pytest.mark.parametrize("names", by_default(itertools.product(["flux", None], repeat=2), ("flux", "flux")), ids=str)
def test_every_adapter_runs_beside_the_codes_of_a_gguf(names, flux, wide_flux, tmp_path):
    (stored, spelling), state, file = names, wide_flux[1], tmp_path / "dit.gguf"
    tensors = spelled(stored, state)
    makers.write_gguf(file, tensors, makers.in_turn(tensors, ["Q8_0", "Q5_1"]))
    plain, layers = from_a_file(flux, "transformer", file), layers_of(state)
    expected = spelled(spelling, outputs(plain, layers))
    torch.manual_seed(0)
    files = crossed_files(expected, ["lora_unet_", "diffusion_model."], tmp_path, ["tensor", "settings"])
    model = from_a_file(flux, "transformer", file, loras=files)
    assert_equal(spelled(spelling, outputs(model, layers)), expected)
    codes = {name: tensor for name, tensor in plain.state_dict().items() if not tensor.is_floating_point()}
    assert codes
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in codes.items())


def test_kohyas_lora_for_sdxl_reaches_the_unet_and_both_encoders(families, tmp_path):
    parts = {"unet": ("sdxl", "unet"), "text_encoder": ("clip", "te1"), "text_encoder_2": ("clip", "te2")}
    plain, expected, tensors = load_pipeline(families["sdxl"], device="cpu"), {}, {}
    for name, (original, prefix) in parts.items():
        expected[name] = to_original(original, getattr(plain, name).state_dict())
        tensors |= adapt(expected[name], layers_of(expected[name]), trainers.tucker_lora, f"lora_{prefix}_", alpha=1.0)
    pipeline = load_pipeline(families["sdxl"], device="cpu", loras=[write(tmp_path / "lora.safetensors", tensors)])
    for name, (original, _) in parts.items():
        assert_equal(to_original(original, getattr(pipeline, name).state_dict()), expected[name], 2**-8)


def test_the_error_names_the_family_and_gives_globs_that_pass_over_just_the_misfits(families, tmp_path):
    base = widened(families["wan"], "transformer", tmp_path / "wan")
    expected = to_original("wan", load_file(base / DIT))
    tensors = adapt(expected, layers_of(expected, "attn"), trainers.lora, "diffusion_model.")
    tensors |= adapt(expected, layers_of(expected, "ffn|embedding"), trainers.lora, "lora_unet_")
    for name in [name for name in expected if name.endswith("modulation")]:
        tensors[f"diffusion_model.{name.removesuffix('modulation')}diff_m"] = torch.ones_like(expected[name])
        expected[name] = expected[name] + 1
    tensors |= {name.replace(".k.", ".k_img."): t for name, t in tensors.items() if "cross_attn.k." in name}
    file = write(tmp_path / "lora.safetensors", tensors)
    with pytest.raises(CheckpointError, match=r"(?s)blocks\.0\.cross_attn\.k_img.*those of Wan") as error:
        loaded(base, "transformer", loras=[file])
    globs = json.loads(re.search(r'"unused": (\[.*\])', str(error.value))[1])
    assert globs == ["diffusion_model.blocks.*.cross_attn.k_img.*"]
    for unused in (globs, ["*"]):
        model = loaded(base, "transformer", loras=[file], unused=unused)
        assert_equal(to_original("wan", model.state_dict()), expected)
    with pytest.raises(CheckpointError, match=r"(?s)another model.*those of Wan"):
        loaded(families["flux"], "transformer", loras=[file], unused=["*"])


def test_a_change_that_is_stored_fused_and_split_counts_once_and_two_that_differ_are_refused(wide_flux, tmp_path):
    base, expected = wide_flux[0], dict(wide_flux[1])
    layers = [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]
    tensors = adapt(expected, layers, trainers.lora, "", alpha=2.0)
    downs, ups = ([tensors[f"{layer}.lora_{side}.weight"] for layer in layers] for side in ("down", "up"))
    fused = "lora_unet_double_blocks_0_img_attn_qkv"
    tensors |= {f"{fused}.lora_down.weight": torch.cat(downs), f"{fused}.lora_up.weight": torch.block_diag(*ups)}
    same = write(tmp_path / "same.safetensors", tensors | {f"{fused}.alpha": torch.tensor(6.0)})
    assert_equal(loaded(base, "transformer", loras=[same]).state_dict(), expected)
    other = write(tmp_path / "other.safetensors", tensors)
    with pytest.raises(CheckpointError, match=f"two different ways.*{fused}"):
        loaded(base, "transformer", loras=[other])
    assert_equal(loaded(base, "transformer", loras=[other], unused=[f"{fused}.*"]).state_dict(), expected)


def test_the_names_of_xlabs_and_of_older_diffusers(wide_flux, families, tmp_path):
    base, expected = wide_flux[0], to_original("flux", wide_flux[1])
    expected["qkv.weight"], mlp = expected["single_blocks.1.linear1.weight"].split([768, 1024])
    processors = {
        "double_blocks.0.img_attn.qkv": "double_blocks.0.processor.qkv_lora1",
        "double_blocks.1.txt_attn.proj": "double_blocks.1.processor.proj_lora2",
        "single_blocks.1.linear2": "single_blocks.1.processor.proj_lora",
        "qkv": "single_blocks.1.processor.qkv_lora",
    }

    def file_of(state, keys):
        tensors = {}
        for layer, key in keys.items():
            own = adapt(state, [layer], trainers.lora, "")
            tensors |= {name.replace(f"{layer}.lora_", f"{key}."): tensor for name, tensor in own.items()}
        return write(tmp_path / "lora.safetensors", tensors)

    model = loaded(base, "transformer", loras=[file_of(expected, processors)])
    expected["single_blocks.1.linear1.weight"] = torch.cat([expected.pop("qkv.weight"), mlp])
    assert_equal(to_original("flux", model.state_dict()), expected)

    base = widened(families["sdxl"], "unet", tmp_path / "sdxl")
    expected = load_file(base / DIT.replace("transformer", "unet"))
    attention = "mid_block.attentions.0.transformer_blocks.0.attn1"
    keys = {"to_q": "processor.to_q_lora", "to_out.0": "processor.to_out_lora", "to_v": "to_v.lora"}
    file = file_of(expected, {f"{attention}.{layer}": f"unet.{attention}.{key}" for layer, key in keys.items()})
    assert_equal(loaded(base, "unet", loras=[file]).state_dict(), expected)


def test_a_converted_file_that_kept_its_trainers_header_has_alpha_in_its_tensors_already(wide_flux, tmp_path):
    base, expected = wide_flux[0], dict(wide_flux[1])
    tensors = adapt(expected, layers_of(expected, "to_v"), trainers.peft_lora, "diffusion_model.")
    file = write(tmp_path / "lora.safetensors", tensors, ss_network_alpha="1.0", ss_network_module="networks.lora")
    assert_equal(loaded(base, "transformer", loras=[file]).state_dict(), expected)


PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"^model\.layers\.1\..*_proj": 20}}
PEFT_CONFIGS = {
    "patterns": (peft.LoraConfig, {"lora_alpha": 12, "use_rslora": True, "lora_bias": True, **PATTERNS}),
    "dora": (peft.LoraConfig, {"lora_alpha": 12, "use_dora": True}),
    "embedding": (peft.LoraConfig, {"lora_alpha": 12, "target_modules": ["embed_tokens"]}),
    "lokr": (peft.LoKrConfig, {"alpha": 12, **PATTERNS}),
    "loha": (peft.LoHaConfig, {"alpha": 12, **PATTERNS}),
}


@pytest.mark.parametrize("kind", PEFT_CONFIGS)
def test_what_peft_saves_gives_what_peft_computes(kind, tmp_path):
    lm, (config, settings) = write_lm(tmp_path / "lm", torch.float32), PEFT_CONFIGS[kind]
    adapted = peft.get_peft_model(stock_lm(lm), config(r=4, **{"target_modules": ["q_proj", "v_proj"]} | settings))
    for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    got = logits(load(lm, device="cpu", loras=[tmp_path / "adapter"]))
    assert relative_error(got, logits(adapted.eval())) < 1e-4
    assert relative_error(got, logits(stock_lm(lm))) > 0.02


@pytest.mark.parametrize("adapter", [trainers.lora, trainers.lokr])
def test_an_adapter_runs_beside_an_embedding_that_is_stored_quantized(adapter, families, tmp_path):
    base, file = families["z-image"], tmp_path / "encoder.gguf"
    state = {name: t.float() for name, t in load_file(base / "text_encoder/model.safetensors").items()}
    makers.write_gguf(file, state, {"model.embed_tokens.weight": "Q8_0"})
    tokens = torch.arange(576)
    plain = from_a_file(base, "text_encoder", file).model.embed_tokens
    assert not plain.state_dict()["weight"].is_floating_point()
    expected = {"model.embed_tokens.weight": plain(tokens)}
    lora = write(tmp_path / "lora.safetensors", adapt(expected, ["model.embed_tokens"], adapter, "text_encoder."))
    got = from_a_file(base, "text_encoder", file, loras=[lora]).model.embed_tokens(tokens)
    assert_equal({"model.embed_tokens.weight": got}, expected)
