"""The `loras` option, and diffusers' own LoRA methods on a loaded pipeline."""

import functools
import shutil
from types import SimpleNamespace

import diffusers
import makers
import peft
import pytest
import torch
from adapters import (
    DIT,
    RANK,
    fuse_with_diffusers,
    in_peft_names,
    latents,
    miss_of_the_move,
    random_lora,
    with_alphas,
    written,
)
from checkpoints import logits, relative_error, snapshot, stock_lm, write_lm
from engines import stream_everything
from safetensors.torch import load_file

from lowvram_init import CheckpointError, LowVramError, load, load_pipeline

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("one_streaming_check")]
FORMATS = [None, "int8", "fp8", "int8-convrot", "int4", "gguf", "nf4"]
EACH_FORMAT = [f if f in (None, "int8", "gguf") else pytest.param(f, marks=pytest.mark.exhaustive) for f in FORMATS]
TO_V = "single_transformer_blocks.0.attn.to_v"


def stock(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16).to("softcard")


def streaming(pipeline):
    stream_everything(pipeline._lowvram.requests.residency)
    return pipeline


@pytest.fixture(scope="module")
def two(flux, tmp_path_factory):
    """Two LoRAs that share some layers, and what diffusers makes of them."""
    folder = tmp_path_factory.mktemp("loras")
    style = in_peft_names(random_lora(flux / DIT, ["to_v", "proj_mlp", "ff.net.2"]))
    face = in_peft_names(random_lora(flux / DIT, ["to_v", "to_q", "proj_out"], seed=1))
    scaled = [
        (written(folder / "my style.safetensors", style), 0.8),
        (written(folder / "face.safetensors", face), -0.5),
    ]
    reference = stock(flux)
    return SimpleNamespace(
        scaled=scaled,
        option=[{"path": path, "scale": scale} for path, scale in scaled],
        plain=latents(reference),
        fused=latents(fuse_with_diffusers(reference, *scaled)),
    )


@pytest.fixture(scope="module")
def formats(flux, tmp_path_factory):
    """The arguments of `load_pipeline` for each format."""
    folder, dit = tmp_path_factory.mktemp("quantized"), load_file(flux / DIT)
    makers.write_gguf(folder / "gguf.gguf", dit, makers.in_turn(dit, ["Q8_0", "Q5_1"]))
    makers.write_nf4(folder / "nf4.safetensors", dit, [n for n in makers.in_turn(dit, ["nf4"]) if "blocks" in n])
    files = {file.stem: {"components": {"transformer": file}} for file in folder.iterdir()}
    return {name: files.get(name, {"quantization": name}) for name in FORMATS}


@pytest.fixture(scope="module")
def without(flux, formats):
    """A format's output with no LoRA."""
    return functools.cache(lambda format: latents(load_pipeline(flux, **formats[format])))


def most_miss(format):
    """Coarse weights move the output by themselves, and the LoRA then acts on another one."""
    return 0.5 if format in ("int4", "nf4") else 0.2


@pytest.mark.parametrize("format", EACH_FORMAT)
def test_two_scaled_loras_move_the_output_as_diffusers_fusion_does(format, flux, two, formats, without):
    pipeline = load_pipeline(flux, loras=two.option, **formats[format])
    got = latents(pipeline)
    assert miss_of_the_move(got, without(format), two.fused, two.plain) < most_miss(format)
    assert torch.equal(latents(streaming(pipeline)), got)


def test_the_weights_are_the_sum_and_a_scale_of_zero_changes_nothing(flux, two):
    state, expected = load_pipeline(flux, loras=two.option).transformer.state_dict(), load_file(flux / DIT)
    expected = {name: tensor.float() for name, tensor in expected.items()}
    for path, scale in two.scaled:
        lora = {name.removeprefix("transformer."): tensor.float() for name, tensor in load_file(path).items()}
        for name in (name for name in lora if "lora_A" in name):
            expected[name.replace(".lora_A", "")] += scale * lora[name.replace("lora_A", "lora_B")] @ lora[name]
    assert state.keys() == expected.keys()
    assert max(relative_error(state[name].cpu(), expected[name]) for name in state) < 2**-8
    assert torch.equal(latents(load_pipeline(flux, loras=[{"path": two.scaled[0][0], "scale": 0}])), two.plain)


def assert_same_weights(pipeline, reference, components=("transformer",)):
    """Within bfloat16's rounding, which diffusers does twice."""
    for component in components:
        got, expected = (getattr(own, component).state_dict() for own in (pipeline, reference))
        assert got
        assert [name for name in got if relative_error(got[name].cpu(), expected[name].cpu()) > 2**-7] == []


QWEN_NAMINGS = {
    "peft": in_peft_names,
    "peft, with no component": lambda halves: in_peft_names(halves, ""),
    "comfyui": lambda halves: in_peft_names(halves, "diffusion_model."),
    "comfyui with alphas": lambda halves: with_alphas(halves, lambda layer: f"diffusion_model.{layer}"),
    "kohya": lambda halves: with_alphas(halves, lambda layer: "lora_unet_" + layer.replace(".", "_")),
}


@pytest.mark.parametrize("naming", QWEN_NAMINGS)
def test_every_naming_gives_the_weights_of_diffusers_fusion(naming, families, tmp_path):
    base = families["qwen-image"]
    halves = random_lora(base / DIT, ["to_q", "add_k_proj", "to_out.0", "img_mlp.net.2"])
    file = written(tmp_path / "lora.safetensors", QWEN_NAMINGS[naming](halves))
    reference = fuse_with_diffusers(stock(base), (in_peft_names(halves), 0.7))
    assert_same_weights(load_pipeline(base, loras=[{"path": file, "scale": 0.7}]), reference)


@pytest.mark.parametrize("naming", ["kohya", "comfyui"])
def test_a_flux_lora_under_the_original_names_splits_its_fused_layer_and_reaches_the_encoder(naming, flux, tmp_path):
    halves = random_lora(flux / DIT, ["transformer_blocks.1.attn.to_q", "transformer_blocks.1.attn.to_out.0"])
    down, up = halves["transformer_blocks.1.attn.to_q"]
    thirds = {"to_q": up, "to_k": up.flip(0), "to_v": -up}
    original = {
        "double_blocks.1.img_attn.qkv": (down, torch.cat(list(thirds.values()))),
        "double_blocks.1.img_attn.proj": halves["transformer_blocks.1.attn.to_out.0"],
    }
    split = {f"transformer_blocks.1.attn.{name}": (down, third) for name, third in thirds.items()}
    split["transformer_blocks.1.attn.to_out.0"] = original["double_blocks.1.img_attn.proj"]
    clip = random_lora(flux / "text_encoder/model.safetensors", ["q_proj", "fc1"])
    if naming == "kohya":
        tensors = with_alphas(original, lambda layer: "lora_unet_" + layer.replace(".", "_"))
        clip_name = "lora_te1_text_model_{}".format
        tensors |= with_alphas(clip, lambda layer: clip_name(layer.removeprefix("text_model.").replace(".", "_")))
    else:
        tensors = with_alphas(original, lambda layer: f"diffusion_model.{layer}")
        clip_name = "text_encoders.clip_l.transformer.text_model.{}".format
        tensors |= with_alphas(clip, lambda layer: clip_name(layer.removeprefix("text_model.")))
    reference = fuse_with_diffusers(stock(flux), (in_peft_names(split) | in_peft_names(clip, "text_encoder."), 1.0))
    pipeline = load_pipeline(flux, loras=[written(tmp_path / "lora.safetensors", tensors)])
    assert_same_weights(pipeline, reference, ["transformer", "text_encoder"])


@pytest.mark.parametrize("settings", [{"lora_alpha": 12}, {"use_rslora": True, "alpha_pattern": {"v_proj": 2}}])
def test_a_folder_that_peft_saved_gives_the_model_that_peft_merges(settings, tmp_path):
    lm = write_lm(tmp_path / "lm", torch.float32)
    config = peft.LoraConfig(r=RANK, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(stock_lm(lm), config)
    adapted.save_pretrained(tmp_path / "adapter")
    got = logits(load(lm, loras=[tmp_path / "adapter"]))
    assert relative_error(got, logits(adapted.merge_and_unload())) < 1e-4
    assert relative_error(got, logits(stock_lm(lm))) > 0.02


def test_the_alpha_that_diffusers_records_in_a_file_counts(flux, tmp_path):
    halves = random_lora(flux / DIT, ["to_v"])
    settings = {"r": RANK, "lora_alpha": 3 * RANK, "target_modules": ["to_v"]}
    diffusers.FluxPipeline.save_lora_weights(
        tmp_path, in_peft_names(halves, ""), transformer_lora_adapter_metadata=settings
    )
    reference = fuse_with_diffusers(stock(flux), (in_peft_names(halves), 3.0))
    assert_same_weights(load_pipeline(flux, loras=[tmp_path]), reference)


def test_on_a_gguf_the_codes_stay_and_the_lora_is_a_branch(flux, two, formats):
    plain = load_pipeline(flux, **formats["gguf"]).transformer
    adapted = load_pipeline(flux, loras=two.option, **formats["gguf"]).transformer
    before, after = (model.get_submodule(TO_V).state_dict() for model in (plain, adapted))
    assert all(torch.equal(after[name], before[name]) for name in before)
    assert {name: list(after[name].shape) for name in after.keys() - before.keys()} == {
        "branch_down": [2 * RANK, 256],
        "branch_up": [256, 2 * RANK],
    }
    change = 0
    for path, scale in two.scaled:
        down, up = (load_file(path)[f"transformer.{TO_V}.lora_{side}.weight"].float() for side in "AB")
        change += scale * up @ down
    got = adapted.get_submodule(TO_V).weight.float() - plain.get_submodule(TO_V).weight.float()
    assert relative_error(got.cpu(), change) < 0.02


def test_an_export_holds_the_loras_and_needs_their_files_no_more(flux, two, tmp_path, cli):
    copies = [(shutil.copy(path, tmp_path), scale) for path, scale in two.scaled]
    flags = [word for path, scale in copies for word in ("--lora", f"{path}:{scale}")]
    status, _, errors = cli("export", flux, tmp_path / "out", "-q", "int8", "--backend", "diffusers", *flags)
    assert status == 0, errors
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    expected = latents(load_pipeline(flux, quantization="int8", loras=two.option))
    assert torch.equal(latents(streaming(load_pipeline(tmp_path / "out"))), expected)


def test_the_cache_tells_loras_their_scales_and_their_contents_apart(lm, tmp_path):
    file, cache = tmp_path / "lora.safetensors", tmp_path / "cache"

    def check(*loras):
        got, expected = (load(lm, quantization="int8", loras=loras, cache_dir=folder) for folder in (cache, None))
        assert torch.equal(logits(got), logits(expected))

    written(file, in_peft_names(random_lora(lm / "model.safetensors", ["v_proj"]), ""))
    check(file)
    first = snapshot(cache)
    check(file)
    assert (
        {path: state for path, state in snapshot(cache).items() if path.suffix == ".safetensors"}
        == {path: state for path, state in first.items() if path.suffix == ".safetensors"}
        != {}
    )
    check({"path": file, "scale": 0.5})
    written(file, {name: tensor.flip(0) for name, tensor in load_file(file).items()})
    check(file)
    check()


def spoiled(lora):
    stem, narrow = f"transformer.{TO_V}", torch.ones(RANK, 128)
    beyond = {name.replace("blocks.0", "blocks.7"): t.clone() for name, t in lora.items() if name.startswith(stem)}
    return {
        "another width": ({n: t[:128, :128].clone() for n, t in lora.items()}, "made for another model"),
        "another family": ({n.replace("attn", "attn1"): t for n, t in lora.items()}, "made for another model"),
        "a deeper model": (lora | beyond, r"(?s)only in part.*blocks\.7\.attn\.to_v\.weight does not exist"),
        "one narrow layer": (lora | {f"{stem}.lora_A.weight": narrow}, r"(?s)only in part.*\[256, 256\], not"),
        "a missing half": ({n: t for n, t in lora.items() if n != f"{stem}.lora_B.weight"}, "lacks its up tensor"),
        "unequal ranks": (lora | {f"{stem}.lora_A.weight": torch.ones(2, 256)}, "different ranks"),
        "a short DoRA": (lora | {f"{stem}.lora_magnitude_vector": torch.ones(128)}, "128 lengths"),
        "an OFT": (lora | {f"{stem}.oft_blocks": torch.ones(4, 64, 64)}, "oft_blocks' is no part of an adapter"),
        "integers": (lora | {f"{stem}.lora_A.weight": torch.ones(RANK, 256, dtype=torch.int8)}, "int8"),
        "NaN": (lora | {f"{stem}.lora_A.weight": torch.full((RANK, 256), torch.nan)}, "NaN"),
        "a fine-tune": ({f"{TO_V}.weight": torch.ones(256, 256)}, "not a LoRA.*components"),
        "an encoder that is not there": (
            lora | in_peft_names({"encoder.layers.0.mlp.fc1": (narrow, narrow.T.contiguous())}, "text_encoder_3."),
            "only in part",
        ),
        "kohya's for a UNet": (
            with_alphas({"down_blocks_0_attentions_0_proj_in": (narrow, torch.ones(128, RANK))}, "lora_unet_{}".format),
            "(?s)another model.*SDXL",
        ),
    }


def test_a_lora_that_does_not_match_is_an_error_that_names_it_before_any_weight_is_read(flux, tmp_path, reads):
    for kind, (tensors, message) in spoiled(in_peft_names(random_lora(flux / DIT, ["to_v"]))).items():
        file = written(tmp_path / f"{kind}.safetensors", tensors)
        with pytest.raises(CheckpointError, match=message) as error:
            load_pipeline(flux, quantization="int8", loras=[file])
        assert file in str(error.value)
    assert not reads


def test_a_source_that_is_not_one_whole_file_is_an_error(flux, two, tmp_path):
    for path, _ in two.scaled:
        shutil.copy(path, tmp_path)
    with pytest.raises(CheckpointError, match=r"one safetensors file.*face\.safetensors"):
        load_pipeline(flux, loras=[tmp_path])
    file = tmp_path / "face.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    for source in (file, tmp_path / "absent.safetensors"):
        with pytest.raises(LowVramError, match=source.name):
            load_pipeline(flux, loras=[source])


@pytest.mark.parametrize("format", EACH_FORMAT)
def test_diffusers_own_methods_work_streamed_as_they_do_resident(format, flux, two, formats):
    def stages(pipeline, placed=lambda pipeline: pipeline):
        """`placed` comes before every call, since weights return to the card after a request."""
        found = {"plain": latents(placed(pipeline))}
        for name, (path, _) in zip("ab", two.scaled, strict=True):
            placed(pipeline).load_lora_weights(load_file(path), adapter_name=name)
        placed(pipeline).set_adapters(["a", "b"], [scale for _, scale in two.scaled])
        found["loaded"] = latents(placed(pipeline))
        placed(pipeline).fuse_lora()
        found["fused"] = latents(placed(pipeline))
        placed(pipeline).unfuse_lora()
        placed(pipeline).disable_lora()
        found["unfused and off"] = latents(placed(pipeline))
        placed(pipeline).enable_lora()
        placed(pipeline).fuse_lora()
        placed(pipeline).unload_lora_weights()
        found["fused and unloaded"] = latents(placed(pipeline))
        return found

    got = stages(load_pipeline(flux, **formats[format]), streaming)
    others = [stages(load_pipeline(flux, **formats[format]))] if format in (None, "int8", "gguf") else []
    if format is None:
        others.append(stages(stock(flux)))
    for other in others:
        assert [stage for stage in got if not torch.equal(got[stage], other[stage])] == []
    for stage in ("loaded", "fused", "fused and unloaded"):
        assert miss_of_the_move(got[stage], got["plain"], two.fused, two.plain) < most_miss(format), stage
    # In a layer that is not quantized, unfusing leaves bfloat16's rounding behind, as it does in diffusers.
    assert (got["unfused and off"] - got["plain"]).norm() < 0.15 * (got["fused"] - got["plain"]).norm()


@pytest.mark.parametrize("format", [None, "int8"])
def test_unloading_leaves_no_trace_in_the_output_or_on_the_card(format, flux, two, formats):
    pipeline = load_pipeline(flux, **formats[format])
    expected, names = latents(pipeline), list(pipeline.transformer.state_dict())
    before = torch.accelerator.memory_allocated()
    streaming(pipeline).load_lora_weights(load_file(two.scaled[0][0]))
    assert not torch.equal(latents(streaming(pipeline)), expected)
    streaming(pipeline).unload_lora_weights()
    assert torch.equal(latents(streaming(pipeline)), expected)
    assert list(pipeline.transformer.state_dict()) == names
    assert torch.accelerator.memory_allocated() <= before


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_fused_lora_lasts_where_eviction_would_go_back_to_the_cache(format, flux, two, tmp_path):
    pipeline = load_pipeline(flux, quantization=format, cache_dir=tmp_path)
    before = latents(pipeline)
    got = latents(fuse_with_diffusers(pipeline, *two.scaled))
    assert miss_of_the_move(got, before, two.fused, two.plain) < most_miss(format)
    for _ in range(2):
        assert torch.equal(latents(streaming(pipeline)), got)
    assert torch.equal(latents(load_pipeline(flux, quantization=format, cache_dir=tmp_path)), before)


def test_unfusing_takes_away_only_its_own_part_of_a_branch(flux, two, formats):
    pipeline = load_pipeline(flux, loras=two.option, **formats["gguf"])
    expected = latents(pipeline)
    pipeline.load_lora_weights(in_peft_names(random_lora(flux / DIT, [TO_V], seed=2)))
    streaming(pipeline).fuse_lora()
    fused = latents(streaming(pipeline))
    assert not torch.equal(fused, expected)
    assert torch.equal(latents(pipeline), fused)
    streaming(pipeline).unfuse_lora()
    pipeline.unload_lora_weights()
    assert torch.equal(latents(streaming(pipeline)), expected)


def test_blocks_are_evicted_to_make_room_for_an_adapter(deep, clean_card):
    budget = 140 << 20
    pipeline = load_pipeline(deep, vram=clean_card + budget, size="64x64")
    expected = latents(pipeline)
    changes_nothing = (torch.ones(512, 512).bfloat16(), torch.zeros(2048, 512).bfloat16())
    layers = {f"single_transformer_blocks.{index}.proj_mlp": changes_nothing for index in range(12)}
    pipeline.load_lora_weights(in_peft_names(layers))
    assert torch.equal(latents(pipeline), expected)
    assert torch.accelerator.max_memory_reserved() <= clean_card + budget
