"""Force what a small card would call for, whatever the formula estimates."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np

from lowvram_init.loading import sizing
from lowvram_init.model import groups
from lowvram_init.offload.phase_tracker import PhaseTracker
from lowvram_init.planning import savers
from lowvram_init.planning.activations import ActivationEstimator, Activations
from lowvram_init.system import host_memory
from lowvram_init.system.sizes import GIB

# A kernel may round by the shape of its input. One level of 255 on every pixel is 48 dB, and some CPUs give 47.
ROUNDING_DB = 45


def forced(**wanted):
    """Each request gets these savers, by name: the strongest that the model offers, with the given fields changed."""

    def choose(offered, *request):
        strongest = {saver.name: saver for saver in offered}
        return tuple(dataclasses.replace(strongest[name], **fields) for name, fields in wanted.items())

    return mock.patch.object(savers, "choose", choose)


def estimating(activations=lambda request: Activations()):
    """In place of the formula."""
    return mock.patch.object(ActivationEstimator, "activations", lambda self, request: activations(request))


def phase_budget(size):
    """The denoising phase may onload this many bytes."""
    stock = PhaseTracker.start
    return mock.patch.object(PhaseTracker, "start", lambda self, budgets: stock(self, budgets._replace(denoise=size)))


def split_into(granularity):
    """For a load."""
    return mock.patch.object(sizing, "split", lambda component, _, *rest: groups.split(component, granularity, *rest))


@contextlib.contextmanager
def spill_budget(store, host, pinned):
    """The bytes of the host that the spill may take and may pin, on a machine with plenty available."""
    with (
        mock.patch.object(store, "_host_budget", lambda: (host, pinned)),
        mock.patch.object(host_memory, "available", lambda: 64 * GIB),
    ):
        yield


@contextlib.contextmanager
def input_shapes(layers, inside=False):
    """Those of the first argument of each call: of these layers, or of the innermost layers `inside` them."""

    def note(module, args):
        shapes.extend(value.shape for value in args[:1])

    if inside:
        layers = [part for layer in layers for part in layer.modules() if next(part.children(), None) is None]
    shapes = []
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield shapes


def psnr(expected, found):
    """Of the worst image among several, or of the worst video. Their values are bytes, or run from 0 to 1."""

    def levels(images):
        array = np.asarray(images)
        return (array if array.dtype == np.uint8 else (array * 255).round()).astype(np.float64)

    one, other = levels(expected), levels(found)
    assert one.shape == other.shape
    assert one.std() > 5, "a blank image would hide any fault"
    error = ((one - other) ** 2).reshape(len(one), -1).mean(1).max()
    return 10 * np.log10(255**2 / error) if error else np.inf
