"""Constructors run with their parameters on the meta device."""

import threading

import pytest
import torch
from torch import nn

from lowvram_init import CheckpointError
from lowvram_init.model.skeleton import Skeleton


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)
        self.head.weight = self.embedding.weight
        self.register_buffer("freqs", torch.arange(4.0).exp())
        self.table = torch.arange(3.0)


def test_parameters_are_deferred_and_keep_their_ties_while_tables_stay_real(card, clean_card):
    with Skeleton().building():
        net = Net().to(card, torch.bfloat16)
    assert [(p.device.type, p.dtype) for p in net.parameters()] == [("meta", torch.bfloat16)] * 2
    assert net.head.weight is net.embedding.weight
    assert torch.equal(net.freqs.cpu(), torch.arange(4.0).exp().bfloat16())
    assert net.table.tolist() == [0, 1, 2]


def test_a_parameter_that_is_named_by_number_stays_real_and_on_the_host(card):
    with Skeleton(real={2}).building():
        net = Net().to(card)
    assert (net.head.bias.device.type, net.head.weight.device.type) == ("cpu", "meta")


@pytest.mark.parametrize(
    ("use", "needed"),
    [
        (lambda weight: weight.data.mul_(2), True),
        (lambda weight: weight.sum(), True),
        (lambda weight: weight.detach().float() + 1, True),
        (lambda weight: weight.shape, False),
        (lambda weight: torch.zeros_like(weight), False),
        (lambda weight: weight.to(torch.bfloat16), False),
    ],
)
def test_it_notes_when_the_constructor_needs_a_stored_parameters_values(use, needed):
    skeleton = Skeleton()
    with skeleton.building():
        layer = nn.Linear(2, 2)
        skeleton.route(layer.weight, [])
        use(layer.weight)
    assert skeleton.needed == ({0} if needed else set())


def test_other_threads_and_paused_parts_build_as_usual():
    skeleton, built = Skeleton(), []
    with skeleton.building():
        thread = threading.Thread(target=lambda: built.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        with skeleton.paused():
            built.append(nn.Linear(2, 2))
        built.append(nn.Linear(2, 2))
    assert [layer.weight.is_meta for layer in built] == [False, False, True]


def test_unpickling_is_refused_and_all_is_put_back_after_an_error():
    stock = torch.load
    with pytest.raises(CheckpointError, match=r"unpickle extra\.pth"), Skeleton().building():
        torch.load("extra.pth")
    assert torch.load is stock
    assert not nn.Linear(1, 1).weight.is_meta
