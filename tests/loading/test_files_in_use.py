"""A file under a loaded model: changed contents are an error, and unchanged contents are not."""

import os
import shutil
import time

import makers
import pytest
import torch
from checkpoints import K_PROJ, logits
from engines import paint_pipeline
from safetensors.torch import load_file

from lowvram_init import CheckpointError, UnsupportedError, load, load_pipeline


def state_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def fp8_file(path, lm, sign=1):
    state = state_of(lm)
    makers.write_fp8(path, state | {K_PROJ: sign * state[K_PROJ]}, [K_PROJ], "rows")
    return path


def after_a_clock_tick():
    time.sleep(0.02)


def test_a_file_that_is_overwritten_with_its_times_kept_is_an_error(lm, tmp_path):
    served, other = fp8_file(tmp_path / "a.safetensors", lm), fp8_file(tmp_path / "b.safetensors", lm, -1)
    shutil.copystat(served, other)
    model = load(lm, weights=served, device="cpu")
    after_a_clock_tick()
    shutil.copy2(other, served)
    with pytest.raises(CheckpointError, match=r"a\.safetensors was overwritten"):
        logits(model)


def test_so_is_one_that_is_overwritten_in_the_middle_of_a_call(lm, tmp_path):
    served, other = fp8_file(tmp_path / "a.safetensors", lm), fp8_file(tmp_path / "b.safetensors", lm, -1)
    model = load(lm, weights=served, device="cpu")
    after_a_clock_tick()
    model.get_input_embeddings().register_forward_hook(lambda *call: shutil.copy(other, served) and None)
    with pytest.raises(CheckpointError, match=r"a\.safetensors was overwritten"):
        logits(model)


@pytest.mark.parametrize("change", [os.utime, lambda path: path.chmod(0o400), lambda p: p.write_bytes(p.read_bytes())])
@pytest.mark.parametrize("kind", ["file", "export"])
def test_new_times_on_the_same_contents_are_no_error(change, kind, lm, tmp_path, cli):
    if kind == "file":
        path = fp8_file(tmp_path / "a.safetensors", lm)
        model = load(lm, weights=path, device="cpu")
    else:
        assert cli("export", lm, tmp_path / "out", "-q", "int8")[0] == 0
        path, model = tmp_path / "out/lowvram.safetensors", load(tmp_path / "out", device="cpu")
    expected = logits(model)
    after_a_clock_tick()
    change(path)
    assert torch.equal(logits(model), expected)


@pytest.mark.long
def test_an_export_that_is_cut_short_under_a_matmul_is_an_error(flux, tmp_path, cli):
    assert cli("export", flux, tmp_path / "out", "-q", "int8", "--backend", "diffusers")[0] == 0
    pipeline, path = load_pipeline(tmp_path / "out", device="cpu"), tmp_path / "out/transformer/lowvram.safetensors"
    whole, layer = path.read_bytes(), pipeline.transformer.single_transformer_blocks[0].proj_mlp
    layer.register_forward_pre_hook(lambda *call: os.truncate(path, 4096))
    layer.register_forward_hook(lambda *call: path.write_bytes(whole) and None)  # as when it is copied over again
    with pytest.raises(CheckpointError, match=r"transformer/lowvram\.safetensors was overwritten or cut off"):
        paint_pipeline(pipeline)


@pytest.mark.parametrize("suffix", [".sft", ".SAFETENSORS"])
def test_a_folders_files_are_found_in_any_spelling_and_exported_once(suffix, lm, tmp_path, cli):
    expected = logits(load(lm))
    folder = tmp_path / "copy"
    shutil.copytree(lm, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    makers.save_file(state_of(lm), folder / f"model{suffix}")
    assert torch.equal(logits(load(folder)), expected)
    assert cli("export", folder, tmp_path / "out", "-q", "int8")[0] == 0
    assert not (tmp_path / "out" / f"model{suffix}").exists()


def test_float_weights_are_never_cast_into_codes(lm):
    model = load(lm, quantization="int8")
    expected, doubled = logits(model), {name: 2 * tensor for name, tensor in state_of(lm).items()}
    with pytest.raises(UnsupportedError, match=r"q_proj\.weight is quantized to int8.*nothing was changed"):
        model.load_state_dict(doubled, strict=False)
    with pytest.raises(UnsupportedError, match="weight is quantized"):
        model.get_submodule(K_PROJ.removesuffix(".weight")).load_state_dict({"weight": doubled[K_PROJ]}, strict=False)
    assert torch.equal(logits(model), expected)
    model.load_state_dict(load(lm, quantization="int8").state_dict())
    assert torch.equal(logits(model), expected)
