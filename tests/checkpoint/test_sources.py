"""Other people's quantized files, against the libraries that made them."""

import json
import random
import shutil

import gguf
import makers
import numpy as np
import pytest
import torch
from checkpoints import K_PROJ, edit_json, edit_tensors, logits, relative_error, stock_lm, write_lm
from makers import COMFY, GGUF_TYPES, RARER_GGUF_TYPES, in_turn, json_tensor, llama_cpp_name
from models import fill_layer, meta_layer
from safetensors.torch import load_file

from lowvram_init import CheckpointError, OptionError, load
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.sources import open_checkpoint
from lowvram_init.model.model import Box, WeightSlice

pytestmark = pytest.mark.long
K_LAYER = K_PROJ.removesuffix(".weight")
MIXTURES = {"mixed-gguf": GGUF_TYPES[:10], "rarer-gguf": RARER_GGUF_TYPES}
KINDS = [*COMFY, "cast", "old", *GGUF_TYPES, "nf4", "nf4-flat", "tensor", "rows", "tiles", "mixed-comfy", *MIXTURES]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_lm(tmp_path_factory.mktemp("base"), hidden_size=256, intermediate_size=512, num_hidden_layers=2)


@pytest.fixture(scope="module")
def bare(base, tmp_path_factory):
    return shutil.copytree(base, tmp_path_factory.mktemp("bare") / "lm", ignore=shutil.ignore_patterns("*.safetensors"))


def write(kind, base, folder):
    """The file, and its values under the model's names."""
    state, path = load_file(base / "model.safetensors"), folder / "model.safetensors"
    if kind in (*GGUF_TYPES, *RARER_GGUF_TYPES, *MIXTURES):
        kinds = in_turn(state, MIXTURES.get(kind, [kind]))
        return folder / "m.gguf", makers.write_gguf(folder / "m.gguf", state, kinds, llama_cpp_name, vocabulary=96)
    if kind in (*COMFY, "mixed-comfy"):
        kinds = in_turn(state, list(COMFY) if kind == "mixed-comfy" else [kind])
        return path, makers.write_comfy(path, state, kinds, in_metadata=kind in ("nvfp4", "mixed-comfy"))
    if kind.startswith("nf4"):
        return path, makers.write_nf4(path, state, in_turn(state, [kind]), nested=kind == "nf4")
    return path, makers.write_fp8(path, state, in_turn(state, [kind]), kind)


def stock_logits(base, values, dtype=torch.float32):
    model = stock_lm(base, dtype=dtype)
    model.load_state_dict(values)
    return logits(model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_decodes_to_its_makers_values_and_gives_the_stock_models_output(kind, base, bare, tmp_path):
    path, values = write(kind, base, tmp_path)
    stored = open_checkpoint(locate(str(path)))
    for name, expected in values.items():
        got = stored[llama_cpp_name(name) if path.suffix == ".gguf" else name].read().float()
        assert (got - expected.float()).abs().max() <= 1e-6 * expected.float().abs().max(), name
    model = load(bare, weights=path, dtype=torch.float32)
    assert relative_error(logits(model), stock_logits(base, values)) < 1e-5
    if kind not in ("F16", "BF16"):  # no second rounding, and no widening
        held = sum(tensor.nbytes for name, tensor in model.state_dict().items() if "lm_head" not in name)
        assert held < 1.1 * path.stat().st_size


@pytest.mark.parametrize("format", ["int8-convrot", "w6a8", "nvfp4", "Q4_K", "nf4", *MIXTURES, "mixed-comfy"])
def test_in_bfloat16_it_is_mapped_compiles_and_is_exported(format, base, bare, tmp_path, cli):
    path, values = write(format, base, tmp_path)
    model = load(bare, weights=path, device="cpu")
    expected = logits(model)
    assert relative_error(expected, stock_logits(base, values)) < 0.03
    plan = json.loads(cli("plan", bare, "--component", f"model={path}", "--device", "cpu", "--json")[1])
    assert plan["file_bytes"] > 4 * plan["host_bytes"]
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(3, 256).bfloat16()
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x), layer(x))
    assert cli("export", bare, tmp_path / "out", "--component", f"model={path}")[0] == 0
    assert torch.equal(logits(load(tmp_path / "out", device="cpu")), expected)


@pytest.mark.parametrize("kind", ["int8-convrot", "w4a8", "w6a8", "nvfp4", "mxfp8", "Q6_K", "nf4", "tiles", "cast"])
def test_two_ranks_each_get_their_half_of_the_columns(kind, base, tmp_path):
    path, values = write(kind, base, tmp_path)
    name = "model.layers.0.mlp.down_proj.weight"
    stored, halves = open_checkpoint(locate(str(path)))[llama_cpp_name(name) if kind == "Q6_K" else name], []
    for start in (0, 256):
        state = fill_layer(meta_layer(256, 256), [WeightSlice(stored, Box(0, 0, 256, 256), 0, start)], stored.format)
        halves.append(stored.format.decode(list(state.values()), torch.float32))
    assert relative_error(torch.cat(halves, 1), values[name]) < 1e-6


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("nf4", {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ("tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("rows", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
        ("tiles", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ],
)
def test_a_quantized_folder_loads_by_itself(kind, config, base, bare, tmp_path):
    folder = shutil.copytree(bare, tmp_path / "lm")
    _, values = write(kind, base, folder)
    edit_json(folder / "config.json", quantization_config=config)
    assert relative_error(logits(load(folder, dtype=torch.float32)), stock_logits(base, values)) < 1e-5


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8"])
def test_padding_is_cut_off(kind, tmp_path):
    folder = write_lm(tmp_path / "lm", hidden_size=64, intermediate_size=72)
    state = load_file(folder / "model.safetensors")
    values = makers.write_comfy(tmp_path / "m.safetensors", state, in_turn(state, [kind], multiple=1))
    model = load(folder, weights=tmp_path / "m.safetensors", dtype=torch.float32)
    assert relative_error(logits(model), stock_logits(folder, values)) < 1e-5


@pytest.mark.parametrize(("shape", "stays"), [((32, 8, 3, 3), False), ((16, 80), False), ((8, 320), True)])
def test_a_gguf_tensor_takes_its_recorded_shape_and_stays_quantized_where_rows_are_whole_blocks(shape, stays, tmp_path):
    values = makers.write_gguf(tmp_path / "m.gguf", {"w": torch.randn(shape)}, {"w": "Q8_0"}, shapes="recorded")
    stored = open_checkpoint(locate(str(tmp_path / "m.gguf")))["w"]
    assert torch.equal(stored.read(), values["w"])
    assert (stored.format is not None) == stays


def config_of(**config):
    return lambda tensors: tensors.update({f"{K_LAYER}.comfy_quant": json_tensor(config)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (config_of(format="awq_w4a16"), "its format is 'awq_w4a16', and lowvram reads float8_e4m3fn"),
        (config_of(format="int8_tensorwise", smooth=True), "the unknown key 'smooth'"),
        (config_of(format="int8_tensorwise", convrot=True, convrot_groupsize=128), "128, is not a power of four"),
        (config_of(format="int8_tensorwise", convrot=True, convrot_groupsize=1024), "not groups of 1024"),
        (config_of(format="nvfp4"), "its weight_scale is torch.float32"),
        (lambda tensors: tensors.pop(f"{K_PROJ}_scale"), "it lacks weight_scale"),
        (lambda tensors: tensors.pop(f"{K_LAYER}.comfy_quant"), "already quantized"),
        (lambda tensors: tensors.update({f"{K_LAYER}.pre_quant_scale": torch.ones(256)}), "pre_quant_scale', which"),
        (lambda tensors: tensors.update({f"{K_PROJ}_correction": torch.ones(1)}), "weight_correction', which"),
    ],
)
def test_what_would_change_values_is_refused_by_name_from_the_header(spoil, message, base, bare, tmp_path, reads):
    path, _ = write("int8-convrot", base, tmp_path)
    edit_tensors(path, spoil)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{message}") as raised:
        load(bare, weights=path, unused=["*"])
    assert (K_LAYER in str(raised.value), reads) == (True, [])


def test_the_tests_cover_every_type_that_the_gguf_library_decodes():
    assert {kind.name for kind in gguf.quants._type_traits} == {*GGUF_TYPES, *RARER_GGUF_TYPES} - {"F16"}


def test_an_unknown_gguf_type_is_refused_by_name(bare, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "test")
    writer.add_tensor("blk.1.attn_k.weight", np.zeros((2, 292), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_K)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with pytest.raises(CheckpointError, match=r"'blk\.1\.attn_k\.weight' as Q8_K.*Q4_K_M"):
        load(bare, weights=tmp_path / "m.gguf")


@pytest.mark.parametrize("device", ["cpu", "softcard"])
@pytest.mark.parametrize(
    ("kind", "part"), [("int8-rows", 1), ("fp8", 0), ("w4a8", 1), ("Q4_K", 0), ("MXFP4", 0), ("cast", 0)]
)
def test_nan_in_a_quantized_file_is_found(kind, part, device, base, bare, tmp_path):
    path, _ = write(kind, base, tmp_path)
    stored = open_checkpoint(locate(str(path)))[llama_cpp_name(K_PROJ) if path.suffix == ".gguf" else K_PROJ]
    with path.open("r+b") as file:
        file.seek(stored.parts[part].offset)
        file.write(b"\xff" * 4)
    with pytest.raises(CheckpointError, match="holds NaN or infinity"):
        load(bare, weights=path, device=device)


def test_a_stored_format_is_never_rounded_again(base, bare, tmp_path, caplog):
    path, _ = write("Q4_0", base, tmp_path)
    assert torch.equal(logits(load(bare, weights=path, quantization="int8")), logits(load(bare, weights=path)))
    assert "quantized already, and stays as it is stored" in caplog.text
    with pytest.raises(OptionError, match="matches no layer that would be quantized"):
        load(bare, weights=path, quantization="int8", ignore=["*mlp*"])


@pytest.mark.parametrize("kind", ["mixed-gguf", "mixed-comfy", "nf4"])
def test_a_fuzzed_file_is_refused_or_stays_inside_itself(kind, base, tmp_path):
    path, _ = write(kind, base, tmp_path)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    header = 4000 if kind == "mixed-gguf" else 8 + int.from_bytes(whole[:8], "little")
    spots = [*range(header), *(at + i for at in range(len(whole)) if whole.startswith(b'{"q', at) for i in range(150))]
    for _ in range(200):
        data = bytearray(whole[: rng.randrange(len(whole))] if rng.random() < 0.1 else whole)
        for at in filter(lambda at: at < len(data), rng.sample(spots, rng.randint(1, 2))):
            data[at] = rng.choice([0, 255, rng.randrange(256), *b"0123456789"])
        path.write_bytes(data)
        try:
            tensors = open_checkpoint(locate(str(path)))
        except CheckpointError:
            refused += 1
            continue
        assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())
    assert 50 < refused < 200
