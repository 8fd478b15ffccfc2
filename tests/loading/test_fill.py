"""Weights get their memory and their values."""

import pytest
import torch
from models import fill_layer, meta_layer
from safetensors.torch import save_file

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Location, open_checkpoint
from lowvram_init.model.model import Box, WeightSlice
from lowvram_init.quant.formats import INT8

VALUES = {name: torch.randn(4, 64, generator=torch.Generator().manual_seed(i)) for i, name in enumerate("kq")}


@pytest.fixture
def stored(tmp_path):
    save_file(VALUES, tmp_path / "model.safetensors")
    return open_checkpoint(Location(Repository(tmp_path)))


def test_fused_parts_land_at_their_rows_and_padding_is_zero(stored, card):
    slices = [WeightSlice(stored["q"], Box(0, 0, 4, 64)), WeightSlice(stored["k"], Box(4, 0, 4, 64))]
    state = fill_layer(meta_layer(10, 64, torch.bfloat16), slices, device=card)
    assert torch.equal(state["weight"], torch.cat([VALUES["q"], VALUES["k"], torch.zeros(2, 64)]).bfloat16())


@pytest.mark.parametrize("device", ["cpu", "softcard:0"])
def test_a_slice_of_columns_takes_its_scales_from_the_whole_row(device, stored):
    right_half = WeightSlice(stored["q"], Box(0, 0, 4, 32), source_column=32)
    state = fill_layer(meta_layer(4, 32), [right_half], INT8, torch.device(device))
    codes, scales = INT8.quantize(VALUES["q"])
    assert torch.equal(state["weight"], codes[:, 32:])
    assert torch.equal(state["weight_scale"], scales)


def test_a_mapped_weight_lies_on_its_files_pages(stored):
    layer = meta_layer(4, 64)
    fill_layer(layer, [WeightSlice.whole(stored["q"])], mapped=True)
    assert torch.equal(layer.weight, VALUES["q"])
    assert layer.weight.data_ptr() % 4096 == stored["q"].offset % 4096
