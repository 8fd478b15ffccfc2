"""A model's own `load_weights`, traced into rectangles from file to parameter."""

import pytest
import torch
from torch import nn

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.tracing import trace_load_weights


def trace(put, **shapes):
    layer = nn.Linear(4, 6, bias=False, device="meta")
    sources = {name: StoredTensor(name, None, 0, shape, torch.float32) for name, shape in shapes.items()}

    def load_weights(weights):
        for name, tensor in weights:
            put(layer.weight.data, name, tensor)

    routes = trace_load_weights(layer, load_weights, sources, (), read=None)
    found = routes.slices.get(layer.weight, {}).values()
    return routes, [(p.source.name, p.source_row, p.source_column, p.box.rows, p.box.columns, p.box.row) for p in found]


def test_fusion_puts_each_part_at_its_rows():
    rows = {"q": slice(0, 4), "k": slice(4, 6)}
    _, found = trace(lambda weight, name, tensor: weight[rows[name]].copy_(tensor), k=(2, 4), q=(4, 4))
    assert found == [("k", 0, 0, 2, 4, 4), ("q", 0, 0, 4, 4, 0)]


@pytest.mark.parametrize(("dim", "shape", "corner"), [(0, (12, 4), (6, 0)), (1, (6, 8), (0, 4))])
def test_a_tensor_parallel_slice_keeps_its_corner(dim, shape, corner):
    _, found = trace(lambda weight, name, tensor: weight.copy_(tensor.chunk(2, dim)[1]), w=shape)
    assert found == [("w", *corner, 6, 4, 0)]


@pytest.mark.parametrize(("change", "shape"), [(torch.t, (4, 6)), (torch.neg, (6, 4)), (torch.Tensor.half, (6, 4))])
def test_what_is_not_a_plain_copy_asks_for_the_values(change, shape):
    routes, found = trace(lambda weight, name, tensor: weight.copy_(change(tensor)), w=shape)
    assert (routes.whole_sources, found) == ({"w"}, [])


def test_overlapping_writes_are_not_deferred():
    routes, _ = trace(lambda weight, name, tensor: weight[: len(tensor)].copy_(tensor), a=(6, 4), b=(2, 4))
    assert (routes.whole_sources, len(routes.real_targets)) == ({"a", "b"}, 1)


def test_tracing_goes_on_after_a_source_that_is_refused():
    def put(weight, name, tensor):
        {"good": weight}[name].copy_(tensor)

    routes, found = trace(put, bad=(1, 1), good=(6, 4), worse=(1, 1))
    assert (list(routes.rejected), len(found)) == (["bad", "worse"], 1)
