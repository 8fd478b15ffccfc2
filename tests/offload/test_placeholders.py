"""What a parameter holds while its group is off the card."""

import torch

from lowvram_init.offload.state import HeldTensor, OffloadGroup


def test_code_that_gets_past_the_interception_reads_nan_and_no_plausible_weight(card):
    layer = torch.nn.Linear(8, 4).requires_grad_(False)
    values = layer.weight.clone()
    group = OffloadGroup("block", [layer], [HeldTensor(layer.weight)], card)
    with torch._C.DisableTorchFunctionSubclass():
        assert layer.weight.shape == (4, 8)
        assert layer.weight.isnan().all()
    group.make_resident()
    assert torch.equal(layer.weight.cpu(), values)
