"""Other people's files and our rotated formats, through vLLM-Omni."""

import re
import shutil

import makers
import pytest
from checkpoints import edit_json
from engines import engine, stream_everything, without_weights
from makers import in_turn, llama_cpp_name
from original_names import to_original
from safetensors.torch import load_file, save_file

from lowvram_init.cli.probes.images import psnr

pytestmark = pytest.mark.slow
DIT, ENCODER = "transformer/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"


def stock_image(base, folder, values):
    """From the stock loader, with these values in place of the base model's, by file."""
    shutil.copytree(base, folder)
    for file, state in values.items():
        save_file({name: tensor.bfloat16().contiguous() for name, tensor in state.items()}, folder / file)
    with engine(folder, stock=True) as stock:
        return stock.paint()


def assert_serves(expected, model, least_db, **config):
    with engine(model, **config) as running:
        image = running.paint()
        print(f"{psnr(expected, image):.1f} dB")
        assert psnr(expected, image) >= least_db
        stream_everything(running.residency)
        assert running.paint().tobytes() == image.tobytes()
        groups = [
            group for group in running.residency.groups if group.name.startswith("transformer") and group.kind.streams
        ]
        assert sum(group.host_cost for group in groups) < 0.07 * sum(group.nbytes for group in groups)
    return image


def test_every_gguf_type_mixed_within_fused_layers_and_a_gguf_encoder(families, tmp_path):
    base = families["qwen-image"]
    dit, encoder = load_file(base / DIT), load_file(base / ENCODER)
    text = {name: tensor for name, tensor in encoder.items() if "visual" not in name}
    values = {
        DIT: makers.write_gguf(tmp_path / "dit.gguf", dit, in_turn(dit, makers.GGUF_TYPES[:10] * 2 + ["BF16"])),
        ENCODER: encoder | makers.write_gguf(tmp_path / "text.gguf", text, in_turn(text, ["Q8_0"], 32), llama_cpp_name),
    }
    makers.write_gguf(tmp_path / "mmproj.gguf", makers.vision_tower_as_mmproj(encoder), {})
    files = [str(tmp_path / f"{name}.gguf") for name in ("dit", "text", "mmproj")]
    components = {"transformer": files[0], "text_encoder": files[1:]}
    bare = without_weights(base, tmp_path, *components)
    assert_serves(stock_image(base, tmp_path / "stock", values), bare, 50, lowvram={"components": components})


def test_the_server_streams_a_gguf_and_rotated_int8_from_their_files(small, tmp_path, clean_card, caplog):
    dit = load_file(small / DIT)
    encoder = load_file(small / ENCODER)
    text = {name: tensor for name, tensor in encoder.items() if ".layers." in name}
    files = {"transformer": str(tmp_path / "dit.gguf"), "text_encoder": str(tmp_path / "encoder.safetensors")}
    values = {
        DIT: makers.write_gguf(files["transformer"], dit, in_turn(dit, ["Q4_K", "Q6_K", "Q8_0"])),
        ENCODER: makers.write_comfy(files["text_encoder"], encoder, in_turn(text, ["int8-convrot"])),
    }
    options = {"components": files, "vram": clean_card + 80 * 2**20, "size": "128x128"}
    with engine(small, lowvram=options, enforce_eager=False) as running:
        image = running.paint()
    assert re.search(r"Streamed for 128x128: text_encoder.*each denoising step: [1-9]", caplog.text)
    assert psnr(stock_image(small, tmp_path / "stock", values), image) >= 40


def test_every_comfy_format_mixed_within_fused_layers_also_under_the_offload_flags(families, tmp_path):
    base, file = families["qwen-image"], tmp_path / "dit.safetensors"
    dit = load_file(base / DIT)
    values = makers.write_comfy(file, dit, in_turn(dit, list(makers.COMFY)), "model.diffusion_model.")
    options = {"components": {"transformer": str(file)}, "kernel": "reference"}
    image = assert_serves(stock_image(base, tmp_path / "stock", {DIT: values}), base, 40, lowvram=options)
    for flag in ("enable_cpu_offload", "enable_layerwise_offload"):
        with engine(base, lowvram=options, **{flag: True}) as offloaded:
            assert offloaded.paint().tobytes() == image.tobytes()


@pytest.mark.parametrize("format", ["nf4", "cast"])
def test_a_quantized_folder_is_served_by_itself(format, flux, tmp_path):
    folder, dit = shutil.copytree(flux, tmp_path / "flux"), load_file(flux / DIT)
    if format == "nf4":
        values = makers.write_nf4(folder / DIT, dit, in_turn(dit, [format]))
        config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        edit_json(folder / "transformer/config.json", quantization_config=config)
    else:
        values = makers.write_fp8(folder / DIT, dit, in_turn(dit, [format]), format)
    expected = stock_image(flux, tmp_path / "stock", {DIT: values})
    with engine(folder) as running:
        assert psnr(expected, running.paint()) >= 50
        assert running.quantized["transformer"]


def test_qwen_image_21_loads_under_its_original_names_and_in_our_rotated_formats(tiny, tmp_path):
    state = to_original("qwen-image-2.1", load_file(tiny / DIT))
    assert any("gate_up" in name for name in state)
    save_file(state, tmp_path / "dit.safetensors")
    options = {"components": {"transformer": str(tmp_path / "dit.safetensors")}}
    bare = without_weights(tiny, tmp_path, "transformer")
    with engine(tiny, stock=True) as stock:
        expected = stock.paint()
    with engine(bare, lowvram=options) as plain:
        assert plain.paint().tobytes() == expected.tobytes()
    formats = {"transformer": "int8-convrot", "text_encoder": "int4"}
    with engine(bare, quantization=formats, lowvram=options) as rotated:
        image = rotated.paint()
        assert 30 < psnr(expected, image) < 100
    with engine(bare, quantization=formats, lowvram=options, enable_layerwise_offload=True) as offloaded:
        assert offloaded.paint().tobytes() == image.tobytes()


@pytest.mark.parametrize("family", ["flux", "klein", "z-image", "sd3", "wan"])
def test_a_gguf_under_original_names_has_every_layer_quantized_and_still_paints(family, families, tmp_path):
    state, request = (
        to_original(family, load_file(families[family] / DIT)),
        {"num_frames": 5} if family == "wan" else {},
    )
    makers.write_gguf(tmp_path / "dit.gguf", state, in_turn(state, ["Q8_0"], 32))
    with engine(families[family]) as plain:
        expected = plain.paint(**request)
    with engine(families[family], lowvram={"components": {"transformer": str(tmp_path / "dit.gguf")}}) as running:
        assert 30 < psnr(expected, running.paint(**request)) < 100
