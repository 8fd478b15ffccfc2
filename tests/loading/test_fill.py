"""Weights get their memory and their values."""

import pytest
import torch
from models import meta_layer
from safetensors.torch import save_file

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import open_checkpoint
from lowvram_init.loading.chunks import ChunkLoader
from lowvram_init.loading.fill import Filler, WeightPlacement
from lowvram_init.loading.layout import final_bytes
from lowvram_init.model.model import Weight, WeightSlice
from lowvram_init.quant.formats import INT8

CPU = torch.device("cpu")
VALUES = {name: torch.randn(4, 64, generator=torch.Generator().manual_seed(i)) for i, name in enumerate("kq")}


@pytest.fixture
def stored(tmp_path):
    save_file(VALUES, tmp_path / "model.safetensors")
    return open_checkpoint(Repository(tmp_path))


def filled(layer, slices, scheme=None, device=CPU, mapped=False):
    weight, reader = Weight("weight", layer.weight, {"": layer}, slices, scheme), Reader()
    planned = final_bytes(weight, device)
    Filler(reader, ChunkLoader(reader, device), device).fill([WeightPlacement(weight, device, mapped)])
    state = {name: tensor.cpu() for name, tensor in layer.state_dict().items()}
    assert sum(tensor.nbytes for tensor in state.values()) == planned
    return state


def test_fused_parts_land_at_their_rows_and_padding_is_zero(stored, card):
    slices = [WeightSlice(stored["q"], 4, 64, 64), WeightSlice(stored["k"], 4, 64, 64, target_row=4)]
    state = filled(meta_layer(10, 64, torch.bfloat16), slices, device=card)
    assert torch.equal(state["weight"], torch.cat([VALUES["q"], VALUES["k"], torch.zeros(2, 64)]).bfloat16())


@pytest.mark.parametrize("device", ["cpu", "softcard:0"])
def test_a_slice_of_columns_takes_its_scales_from_the_whole_row(device, stored):
    state = filled(
        meta_layer(4, 32), [WeightSlice(stored["q"], 4, 32, 64, source_column=32)], INT8, torch.device(device)
    )
    codes, scales = INT8.quantize(VALUES["q"])
    assert torch.equal(state["weight"], codes[:, 32:])
    assert torch.equal(state["weight_scale"], scales)


def test_a_mapped_weight_lies_on_its_files_pages(stored):
    layer = meta_layer(4, 64)
    filled(layer, [WeightSlice.whole(stored["q"])], mapped=True)
    assert torch.equal(layer.weight, VALUES["q"])
    assert layer.weight.data_ptr() % 4096 == stored["q"].offset % 4096
