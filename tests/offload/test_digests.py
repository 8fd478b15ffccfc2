import pytest
import torch

from lowvram_init.offload.digests import digests_of


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("length", [3, 2048, 5000])
def test_a_flipped_bit_or_a_swap_changes_only_that_tensors_digest(start, length, card):
    values = (torch.arange(start + length) % 251).byte()
    tensors = [torch.ones(0, device=card), values.to(card)[start:], torch.ones(1024, device=card)]
    before, original = digests_of(tensors), tensors[1].clone()
    changed = [original.roll(1), original.flip(0)]
    for index in (0, min(7, length - 1), length // 2, length - 1):
        changed.append(original.clone())
        changed[-1][index] ^= 0x80
    for other in changed:
        tensors[1].copy_(other)
        assert [now == then for now, then in zip(digests_of(tensors), before, strict=True)] == [True, False, True]
    tensors[1].copy_(original)
    assert digests_of(tensors) == before
