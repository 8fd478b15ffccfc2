"""Every adapter under every naming, against arithmetic that the tests do themselves."""

import itertools
import json
import os
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import diffusers
import makers
import peft
import pytest
import torch
import trainers
from adapters import DIT, latents
from checkpoints import join_file, logits, relative_error, stock_lm, write_lm
from engines import stream_everything
from original_names import to_original
from safetensors.torch import load_file, save_file
from trainers import ADAPTERS, adapt, key_of, write

from lowvram_init import CheckpointError, load, load_pipeline
from lowvram_init.integrations.huggingface.layer_names import LayerNames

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


def test_what_runs_beside_a_gguf_is_streamed_and_compiled_with_its_block(flux, wide_flux, tmp_path):
    state, file, tensors = dict(wide_flux[1]), tmp_path / "dit.gguf", {}
    makers.write_gguf(file, state, makers.in_turn(state, ["Q8_0"]))
    kinds = {"to_q": trainers.lokr, "to_k": trainers.loha, "to_v": trainers.dora, "proj_mlp": trainers.difference}
    for ending, adapter in kinds.items():
        tensors |= adapt(state, layers_of(state, f"^single.*{ending}"), adapter, "")
    pipeline = load_pipeline(flux, components={"transformer": file}, loras=[write(tmp_path / "a.safetensors", tensors)])
    expected = latents(pipeline)
    stream_everything(pipeline._lowvram.requests.residency)
    assert torch.equal(latents(pipeline), expected)

    graphs, x = [], torch.randn(3, 256).to("softcard", torch.bfloat16)

    def run(block):
        return torch.cat([block.attn.to_q(x), block.attn.to_k(x), block.attn.to_v(x), block.proj_mlp(x)], 1)

    compiled = torch.compile(run, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for block in pipeline.transformer.single_transformer_blocks:
        with torch.no_grad():
            assert relative_error(compiled(block).cpu(), run(block).cpu()) < 2**-7
    assert len(graphs) == 1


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


def test_a_lora_of_a_rank_that_takes_several_blocks(wide_flux, tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "RANK", 9000)
    base, expected = wide_flux[0], dict(wide_flux[1])
    tensors = adapt(expected, ["transformer_blocks.0.attn.to_q"], trainers.lora, "", alpha=16.0)
    assert_equal(loaded(base, "transformer", loras=[write(tmp_path / "a.safetensors", tensors)]).state_dict(), expected)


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


# For a class that has no tiny pipeline here: an original name, and the layers that it is made of, from top to bottom.
OTHER_FAMILIES = {
    "ChromaTransformer2DModel": ("single_blocks_9_linear1", ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]),
    "HunyuanVideoTransformer3DModel": ("single_blocks_9_linear1", ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]),
    "Lumina2Transformer2DModel": ("layers_9_attention_qkv", ["attn.to_q", "attn.to_k", "attn.to_v"]),
    "LTXVideoTransformer3DModel": ("transformer_blocks_9_attn1_q_norm", ["attn1.norm_q"]),
}


@pytest.mark.parametrize("name", by_default(OTHER_FAMILIES, "Lumina2Transformer2DModel"))
def test_a_family_with_a_converter_needs_no_code_of_ours(name):
    with torch.device("meta"):
        model = getattr(diffusers, name)()
    shapes, (layer, parts) = {name: t.shape for name, t in model.state_dict().items()}, OTHER_FAMILIES[name]
    spans = LayerNames(shapes, {"_class_name": name, **model.config}).find(layer, "weight")
    assert [span.name.partition(".9.")[2] for span in spans] == [f"{part}.weight" for part in parts]
    assert all((span.start, span.size) == (0, shapes[span.name][0]) for span in spans)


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


def hollow(path, shapes):
    """A sparse file of zeros in bfloat16. Gives the length of its header."""
    header, end = {}, 0
    for name, (rows, columns) in shapes.items():
        start, end = end, end + 2 * rows * columns
        header[name] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [start, end]}
    join_file(path, header, b"")
    length = path.stat().st_size
    os.truncate(path, length + end)
    return length


def large_lora(path, state, size):
    """Gives the length of its header, and the bytes of one of its layers in float32."""
    layers = layers_of(state, r"\.attn\.")
    rank = size // len(layers) // (2 * 256 * 2) + 1
    shapes = {f"{layer}.lora_A.weight": (rank, 256) for layer in layers}
    return hollow(path, shapes | {f"{layer}.lora_B.weight": (256, rank) for layer in layers}), 2 * rank * 256 * 4


@pytest.fixture
def furthest_read(monkeypatch):
    """By a file's name, where the furthest read of it ended."""
    ends, stock = {}, os.preadv

    def preadv(descriptor, buffers, offset):
        name = Path(os.readlink(f"/proc/self/fd/{descriptor}")).name
        ends[name] = max(ends.get(name, 0), offset + sum(map(len, buffers)))
        return stock(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    return ends


@pytest.mark.parametrize("stored", ["bfloat16", "gguf"])
def test_a_plan_reads_only_the_header_of_a_lora_of_2_gib(stored, flux, wide_flux, tmp_path, cli, furthest_read):
    state, file = wide_flux[1], tmp_path / "large.safetensors"
    header, _ = large_lora(file, state, 2 << 30)
    flags = ["--backend", "diffusers", "--card", "24GB", "--ram", "20GiB", "--lora", file]
    if stored == "gguf":
        makers.write_gguf(tmp_path / "dit.gguf", state, makers.in_turn(state, ["Q8_0"]))
        flags += ["--component", f"transformer={tmp_path / 'dit.gguf'}"]
    status, text, errors = cli("plan", flux, *flags)
    assert status == 0, errors
    assert furthest_read[file.name] == header
    # Beside a GGUF it takes memory, and the plan knows that.
    assert bool(re.search(r"transformer .* 2,0\d\d", text)) == (stored == "gguf"), text


def test_a_whole_model_that_is_given_as_a_lora_is_refused_from_its_header(flux, tmp_path, furthest_read):
    header = hollow(file := tmp_path / "whole.safetensors", {"blocks.0.to_q.weight": (1 << 17, 1024)})
    with pytest.raises(CheckpointError, match=r"not a LoRA.*components"):
        load_pipeline(flux, loras=[file])
    assert furthest_read[file.name] == header


@pytest.mark.parametrize("mib", by_default([512, 2048], 512))
def test_a_load_holds_less_than_one_layer_of_a_lora_in_float32(mib, wide_flux, tmp_path):
    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def growth(**options):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = status("VmRSS")
        loaded(base, "transformer", **options)
        return status("VmHWM") - before

    (base, state), file = wide_flux, tmp_path / "large.safetensors"
    _, layer = large_lora(file, state, mib << 20)
    with mock.patch.object(os, "sched_getaffinity", lambda pid: {0, 1}):  # Each thread has a chunk of its own.
        growth()
        assert growth(loras=[file]) - growth() < layer
