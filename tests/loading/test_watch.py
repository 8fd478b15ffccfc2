"""NaN and infinity in a request."""

import pytest
import torch
from engines import paint_pipeline
from torch.utils._python_dispatch import TorchDispatchMode

from lowvram_init import NonFiniteError, OptionError, load_pipeline

LAYERS = {
    "text_encoder_2": "encoder.final_layer_norm",
    "transformer": "proj_out",
    "vae": "decoder.conv_out",
}


def spoil(pipeline, component, value=torch.nan):
    def hook(module, args, output):
        output.view(-1)[5] = value

    return getattr(pipeline, component).get_submodule(LAYERS[component]).register_forward_hook(hook)


@pytest.mark.parametrize("device", ["cpu", None])
def test_the_error_names_the_first_component_and_the_next_request_is_right(device, flux):
    pipeline = load_pipeline(flux, quantization="int8", device=device)
    expected = paint_pipeline(pipeline, size=32)
    for component in LAYERS:
        for value in (torch.nan, -torch.inf):
            with spoil(pipeline, component, value), pytest.raises(NonFiniteError, match=f"^{component} gave NaN"):
                paint_pipeline(pipeline, size=32)
    assert paint_pipeline(pipeline, size=32) == expected
    assert not pipeline.transformer._forward_hooks


def test_float16_is_the_likely_cause_where_it_is_used(flux):
    pipeline = load_pipeline(flux, dtype=torch.float16)
    with spoil(pipeline, "vae"), pytest.raises(NonFiniteError, match="load it in bfloat16"):
        paint_pipeline(pipeline, size=32)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_watch_can_be_turned_off(flux):
    pipeline = load_pipeline(flux, watch=False)
    with spoil(pipeline, "transformer"):
        assert not any(paint_pipeline(pipeline, size=32))
    with pytest.raises(OptionError, match="true or false"):
        load_pipeline(flux, watch="no")


class Waits(TorchDispatchMode):
    """Counts the operators that bring a value from the card to the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        from_card = any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        self.count += from_card and (
            func is torch.ops.aten._local_scalar_dense.default or getattr(result, "is_cpu", False)
        )
        return result


def test_the_watch_waits_for_the_card_once_in_a_request(flux):
    counts = []
    for watch in (False, True):
        pipeline = load_pipeline(flux, watch=watch)
        with Waits() as waits:
            paint_pipeline(pipeline, size=32)
        counts.append(waits.count)
    assert counts[1] - counts[0] == 1
