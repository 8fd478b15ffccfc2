"""The `loras` option through vLLM-Omni, against the stock loader on weights that diffusers has fused in bfloat16."""

import shutil
from types import SimpleNamespace

import diffusers
import makers
import pytest
import torch
import trainers
from adapters import DIT, fuse_with_diffusers, in_peft_names, miss_of_the_move, random_lora, with_alphas, written
from engines import engine, pixels, stream_everything
from original_names import to_original
from safetensors.torch import load_file

pytestmark = pytest.mark.slow


def paint(running):
    return torch.from_numpy(pixels(running.paint(size=64)))


def streamed_image(model, **config):
    with engine(model, **config) as running:
        assert running.quantized["transformer"]
        stream_everything(running.residency)
        return paint(running)


@pytest.fixture(scope="module")
def two(families, tmp_path_factory):
    """One in PEFT's names and one in ComfyUI's. Both change parts of the layer that vLLM-Omni fuses from q, k and v."""
    base, folder = families["qwen-image"], tmp_path_factory.mktemp("loras")
    style = in_peft_names(random_lora(base / DIT, ["to_q", "to_v", "img_mlp.net.2"], strength=1))
    face = random_lora(base / DIT, ["to_v", "add_k_proj", "to_out.0"], seed=1, strength=1)
    scaled = [
        (written(folder / "style.safetensors", style), 0.8),
        (written(folder / "face.safetensors", with_alphas(face, "diffusion_model.{}".format)), 0.5),
    ]
    reference = diffusers.DiffusionPipeline.from_pretrained(base, dtype=torch.bfloat16)
    fuse_with_diffusers(reference, *scaled).save_pretrained(folder / "fused")
    images = []
    for model in (folder / "fused", base):
        with engine(model, stock=True) as stock:
            images.append(paint(stock))
    loras = [{"path": path, "scale": scale} for path, scale in scaled]
    return SimpleNamespace(base=base, loras=loras, fused=images[0], plain=images[1])


def assert_moves_as_the_fusion(image, two):
    """What quantizing loses counts against it too."""
    miss = miss_of_the_move(image, two.plain, two.fused, two.plain)

    assert miss < 0.2


def test_two_scaled_loras_in_int8_with_every_block_streamed_and_from_an_export(two, tmp_path, cli):
    image = streamed_image(two.base, quantization="int8", lowvram={"loras": two.loras})
    assert_moves_as_the_fusion(image, two)
    flags = [word for lora in two.loras for word in ("--lora", "{path}:{scale}".format(**lora))]
    status, _, errors = cli("export", two.base, tmp_path / "out", "-q", "int8", *flags)
    assert status == 0, errors
    assert torch.equal(streamed_image(tmp_path / "out"), image)


def test_two_scaled_loras_on_a_gguf_dit(two, tmp_path):
    dit, file = load_file(two.base / DIT), tmp_path / "dit.gguf"
    makers.write_gguf(file, dit, makers.in_turn(dit, ["Q8_0"]))
    options = {"components": {"transformer": str(file)}, "loras": two.loras}
    assert_moves_as_the_fusion(streamed_image(two.base, lowvram=options), two)


def kohyas_and_a_lokr(state, folder):
    """Each file, with FLUX's original `state` after it. Both change fused layers, and the LoRA the swapped last one."""
    torch.manual_seed(0)
    layers = [name[:-7] for name, tensor in state.items() if tensor.dim() == 2 and "mod" not in name]
    kinds = {
        "kohya": (trainers.lora, "lora_unet_", [*layers, "final_layer.adaLN_modulation.1"]),
        "lokr": (trainers.lokr, "diffusion_model.", [layer for layer in layers if "blocks" in layer]),
    }
    for kind, (adapter, prefix, own) in kinds.items():
        merged = dict(state)
        tensors = trainers.adapt(merged, own, adapter, prefix, alpha=2.0)
        yield kind, trainers.write(folder / f"{kind}.safetensors", tensors), merged


def stock_image(flux, original, folder):
    """The stock server's, on a copy of the pipeline that has these weights under diffusers' names."""
    state = load_file(flux / DIT)
    counts = [tensor.numel() for tensor in state.values()]
    places = zip(state.items(), torch.arange(sum(counts)).split(counts), strict=True)
    values = torch.empty(sum(counts))
    for name, place in to_original("flux", {name: at.view(t.shape) for (name, t), at in places}).items():
        values[place] = original[name].float()
    shutil.copytree(flux, folder)
    parts = zip(state.items(), values.bfloat16().split(counts), strict=True)
    written(folder / DIT, {name: part.view(tensor.shape).clone() for (name, tensor), part in parts})
    with engine(folder, stock=True) as stock:
        return paint(stock)


@pytest.mark.parametrize("stored", [pytest.param("bfloat16", marks=pytest.mark.exhaustive), "gguf"])
def test_kohyas_lora_and_a_lokr_give_the_merged_models_image_resident_and_streamed(stored, flux, tmp_path):
    state, options = to_original("flux", load_file(flux / DIT)), {}
    if stored == "gguf":
        state = makers.write_gguf(tmp_path / "dit.gguf", state, makers.in_turn(state, ["Q8_0"]))
        options = {"components": {"transformer": str(tmp_path / "dit.gguf")}}
    plain = stock_image(flux, state, tmp_path / "plain")
    for kind, file, merged in kohyas_and_a_lokr(state, tmp_path):
        expected = stock_image(flux, merged, tmp_path / kind)
        with engine(flux, lowvram=options | {"loras": [file]}) as running:
            assert bool(running.quantized["transformer"]) == (stored == "gguf")
            image = paint(running)
            stream_everything(running.residency)
            assert torch.equal(paint(running), image)
        assert miss_of_the_move(image, plain, expected, plain) < 0.06, kind
