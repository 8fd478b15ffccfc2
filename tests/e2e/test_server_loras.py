"""The `loras` option through vLLM-Omni, against the stock loader on weights that diffusers has fused in bfloat16."""

from types import SimpleNamespace

import diffusers
import makers
import pytest
import torch
from adapters import DIT, fuse_with_diffusers, in_peft_names, miss_of_the_move, random_lora, with_alphas, written
from engines import engine, pixels, stream_everything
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
