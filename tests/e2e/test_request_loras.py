"""A request's LoRAs, against the same files in the `loras` option, which test_server_loras.py holds to diffusers."""

import itertools
import os

import makers
import pytest
import torch
import trainers
from adapters import DIT, in_peft_names, miss_of_the_move, random_lora, written
from engines import engine, offload_everything, pixels, stream_everything
from original_names import to_original
from safetensors.torch import load_file

from lowvram_init.cli.probes.images import first_picture

pytestmark = pytest.mark.slow


def paint(running, tags="", **params):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    usual = {"seed": 1, "height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 16}
    outputs = running.omni.generate(
        f"a fox {tags}".strip(), OmniDiffusionSamplingParams(**usual | params), use_tqdm=False
    )
    return torch.from_numpy(pixels(first_picture(outputs[0].images)))


@pytest.fixture(scope="module")
def lora_dir(flux, tmp_path_factory):
    """`mixed` has every algorithm under FLUX's original names, on fused and swapped layers, and changes biases."""
    torch.manual_seed(0)
    folder, state = tmp_path_factory.mktemp("loras"), to_original("flux", load_file(flux / DIT))
    layers = [name.removesuffix(".weight") for name, tensor in state.items() if tensor.dim() == 2]
    tensors = {}
    for layer, adapter in zip(layers, itertools.cycle(trainers.ADAPTERS)):
        tensors |= trainers.adapt(dict(state), [layer], adapter, "diffusion_model.")
        tensors[f"diffusion_model.{layer}.diff_b"] = torch.randn(len(state[f"{layer}.weight"])) / 10
    trainers.write(folder / "mixed.safetensors", tensors)
    written(folder / "ink.safetensors", in_peft_names(random_lora(flux / DIT, ["to_q", "to_v"], strength=1)))
    words = random_lora(flux / "text_encoder_2/model.safetensors", ["v", "wo"], strength=1)
    written(folder / "words.safetensors", in_peft_names(words, "text_encoder_2."))
    return folder


def stored_as(format, flux, tmp_path, cli):
    """The model, its options and its config."""
    if format == "gguf":
        state = to_original("flux", load_file(flux / DIT))
        makers.write_gguf(tmp_path / "dit.gguf", state, makers.in_turn(state, ["Q8_0"]))
        return flux, {"components": {"transformer": str(tmp_path / "dit.gguf")}}, {}
    if format == "export":
        assert cli("export", flux, tmp_path / "out", "-q", "int8")[0] == 0
        return tmp_path / "out", {}, {}
    if format == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return flux, {}, {"quantization": Int8WeightOnlyConfig()}
    if format == "cached":
        return flux, {"cache_dir": str(tmp_path / "cache")}, {"quantization": "int8"}
    return flux, {}, {} if format == "bfloat16" else {"quantization": format}


REPEATS = [
    pytest.param(name, marks=pytest.mark.exhaustive) for name in ("bfloat16", "int4", "export", "torchao", "cached")
]


@pytest.mark.parametrize("stored", ["gguf", *REPEATS])
def test_every_algorithm_moves_the_image_as_in_the_loras_option_and_leaves_no_trace(
    stored, flux, lora_dir, tmp_path, cli
):
    """The load has a LoRA of its own, which the request's DoRA must follow."""
    model, options, config = stored_as(stored, flux, tmp_path, cli)
    ink, mixed, words = (str(lora_dir / f"{name}.safetensors") for name in ("ink", "mixed", "words"))
    with engine(model, lowvram=options | {"loras": [ink, {"path": mixed, "scale": 0.7}, words]}, **config) as fused:
        expected = paint(fused)
    tags = "<lora:mixed:0.7><lora:words>"
    with engine(model, lowvram=options | {"loras": [ink], "lora_dir": str(lora_dir)}, **config) as running:
        plain, image = paint(running), paint(running, tags)
        miss = miss_of_the_move(image, plain, expected, plain)
        print(f"{stored}: {miss:.3f}")
        assert miss < 0.1
        assert torch.equal(paint(running), plain)
        stream_everything(running.residency)
        assert torch.equal(paint(running, tags), image)
        assert torch.equal(paint(running), plain)


@pytest.mark.parametrize("family", ["qwen-image", "z-image", "klein", "sd3", "wan"])
def test_each_family_takes_a_lora_on_every_layer_and_encodes_a_prompt_once(family, families, tmp_path):
    model, frames = families[family], {"num_frames": 5} if family == "wan" else {}
    layers = [name.removesuffix(".weight") for name, tensor in load_file(model / DIT).items() if tensor.dim() == 2]
    path = written(tmp_path / "all.safetensors", in_peft_names(random_lora(model / DIT, layers)))
    with engine(model, lowvram={"loras": [path]}) as fused:
        expected = paint(fused, **frames)
    with engine(model, lowvram={"lora_dir": str(tmp_path)}) as running:
        offload_everything(running.residency)
        running.residency.onload = lambda: None
        plain = paint(running, **frames)
        running.residency.prefetcher.moved.clear()
        assert miss_of_the_move(paint(running, "<lora:all>", **frames), plain, expected, plain) < 0.1
        assert torch.equal(paint(running, **frames), plain)
        assert {name.split(".")[0] for name in running.residency.prefetcher.moved} <= {
            "transformer",
            "transformer_2",
            "vae",
        }


def test_compiled_blocks_a_failure_and_a_changed_file_give_no_stale_image(flux, lora_dir, tmp_path):
    from torch.nn.modules.module import register_module_forward_hook

    def fail_once(module, args, output):
        if module is dit.single_transformer_blocks[0] and not failures:
            failures.append(module)
            raise torch.OutOfMemoryError

    file, failures = tmp_path / "own.safetensors", []
    file.write_bytes((lora_dir / "ink.safetensors").read_bytes())
    (tmp_path / "linked").symlink_to(lora_dir)
    with engine(flux, quantization="int8", lowvram={"lora_dir": str(tmp_path)}) as running:
        tags = ("", "<lora:own>", "<lora:own:0.5>", "<lora:linked/words>")
        expected = [paint(running, tag) for tag in tags]
        dit = running.runner.pipeline.transformer
        with register_module_forward_hook(fail_once):
            assert torch.equal(paint(running, tags[1]), expected[1])
        assert failures
        for block in dit.transformer_blocks:
            block.forward = torch.compile(block.forward, backend="eager", dynamic=True)
        for tag, image in zip(tags * 2, expected * 2, strict=True):
            assert torch.equal(paint(running, tag), image), tag
        assert torch.equal(paint(running, tags[1]), expected[1])
        times = file.stat()
        file.write_bytes((lora_dir / "words.safetensors").read_bytes())
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert torch.equal(paint(running, tags[1]), expected[3])


def test_upstreams_caches_of_prompts_do_not_outlive_a_lora_on_the_encoder(tiny, tmp_path):
    """Qwen-Image-2.1 has a cache of its own, and the flag adds another."""
    (file,) = (tiny / "text_encoder").glob("*.safetensors")
    words = {name: pair for name, pair in random_lora(file, ["v_proj"], strength=2).items() if "visual" not in name}
    path = written(tmp_path / "words.safetensors", in_peft_names(words, "text_encoder."))
    with engine(tiny, lowvram={"loras": [path]}) as fused:
        expected = paint(fused, max_sequence_length=None)
    with engine(tiny, enable_prompt_embed_cache=True, lowvram={"lora_dir": str(tmp_path)}) as running:
        plain, image, again = (paint(running, tag, max_sequence_length=None) for tag in ("", "<lora:words>", ""))
    assert miss_of_the_move(image, plain, expected, plain) < 0.1
    assert torch.equal(again, plain)
