"""The software card keeps CUDA's memory rules. Each case is one of them, with the figures that PyTorch documents."""

import gc

import pytest
import torch

from lowvram_init.system.sizes import MIB


def card_bytes(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="softcard")


@pytest.fixture
def growth():
    """A reader of the MiB reserved since the test began, with the holes that earlier tests left filled."""
    gc.collect()
    torch.accelerator.empty_cache()
    start = torch.accelerator.memory_reserved()
    return lambda: (torch.accelerator.memory_reserved() - start) / MIB


def test_a_freed_segment_stays_reserved_and_is_split_and_merged(growth):
    card_bytes(299)
    assert growth() == 300
    parts = [card_bytes(100) for _ in range(3)]
    del parts[:2]
    merged = card_bytes(200)
    assert growth() == 300
    del merged
    torch.accelerator.empty_cache()
    assert growth() == 300, "one block in use holds its whole segment"
    parts.clear()
    torch.accelerator.empty_cache()
    assert growth() == 0


@pytest.mark.parametrize("expandable", [False, True])
def test_the_cap_is_on_reserved_memory_so_fragments_count_unless_segments_expand(expandable, growth):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    torch.softcard.set_per_process_memory_fraction((torch.accelerator.memory_reserved() / MIB + 440) / 4000)
    card_bytes(300)
    parts = [card_bytes(100) for _ in range(3)]
    del parts[::2]  # 200 MiB are free, on either side of a block in use
    if expandable:
        card_bytes(250)
        assert growth() <= 400
    else:
        with pytest.raises(torch.OutOfMemoryError):
            card_bytes(250)


def test_another_program_takes_memory_and_gives_it_back(other_program):
    other_program(leaving_mib=50)
    with pytest.raises(torch.OutOfMemoryError):
        card_bytes(100)
    other_program(None)
    assert card_bytes(100).nbytes == 100 * MIB


def test_a_convolution_borrows_a_workspace_and_goes_on_without_it(growth, other_program):
    picture, weight = torch.ones(1, 8, 1024, 1024, device="softcard"), torch.ones(8, 8, 1, 1, device="softcard")
    torch.accelerator.reset_peak_memory_stats()
    expected = torch.conv2d(picture, weight).cpu()
    assert torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated() >= 96 * MIB
    other_program(leaving_mib=40)
    refusals = torch.accelerator.memory_stats()["num_ooms"]
    assert torch.equal(torch.conv2d(picture, weight).cpu(), expected)
    assert torch.accelerator.memory_stats()["num_ooms"] == refusals + 1


def test_pinned_blocks_stay_locked_until_the_host_cache_is_emptied():
    gc.collect()
    torch.accelerator.empty_host_cache()
    before = torch.ops.softcard.locked_bytes()
    for _ in range(2):
        torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True)
    assert torch.ops.softcard.locked_bytes() == before + 4 * MIB
    torch.accelerator.empty_host_cache()
    assert torch.ops.softcard.locked_bytes() == before


def test_indices_on_the_card_can_fill_a_tensor_on_the_host():
    values = torch.zeros(3)
    values[torch.tensor([0, 2], device="softcard")] = 5
    assert values.tolist() == [5, 0, 5]
