"""The counter that the tests of speed rest on."""

import launches
import pytest
import torch


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_kernels_count_with_what_they_read_and_write(card, mode):
    with mode():
        codes = torch.ones(4, 8, dtype=torch.int8, device=card)
        scales = torch.ones(4, 1, device=card)
        with launches.counted() as count:
            result = torch.empty(4, 8, device=card)
            values = codes.view(32).reshape(4, 8).to(torch.int8).to(torch.float32)
            torch.mul(values, scales.expand(4, 8), out=result)
            values.copy_(result)
    assert count.operators == ["aten._to_copy", "aten.mul", "aten.copy_"]
    assert count.launches == 3
    assert count.bytes == (32 + 128) + (128 + 16 + 128) + (128 + 128)
