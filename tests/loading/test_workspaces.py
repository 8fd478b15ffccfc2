"""The cuBLAS workspaces of the loading threads. The software card has none, so a tensor stands in for one."""

import contextlib

import pytest
import torch

from lowvram_init import CheckpointError, load
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.system import allocator
from lowvram_init.system.sizes import MIB


@pytest.mark.parametrize("fails", [False, True])
def test_they_go_back_to_the_card_when_a_load_ends(fails, lm, card, clean_card, monkeypatch):
    workspaces, stock_read, stock_release = {}, StoredTensor.read_into, allocator.release_workspaces

    def read_into(tensor, buffer, start=0):
        workspaces["last"] = torch.empty(32 * MIB, dtype=torch.uint8, device=card)
        if fails:
            raise CheckpointError("The disk failed.")
        stock_read(tensor, buffer, start)

    monkeypatch.setattr(StoredTensor, "read_into", read_into)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", workspaces.clear, raising=False)
    monkeypatch.setattr(allocator, "release_workspaces", lambda device: stock_release(torch.device("cuda")))
    before = torch.accelerator.memory_reserved()
    with pytest.raises(CheckpointError) if fails else contextlib.nullcontext():
        load(lm, quantization="int8")
    assert torch.accelerator.max_memory_reserved() - before >= 32 * MIB
    assert torch.accelerator.memory_reserved() - before < 32 * MIB
