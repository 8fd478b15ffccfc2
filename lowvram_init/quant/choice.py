"""Choose a kernel for each layer."""

from collections.abc import Iterable, Sequence

import torch

from lowvram_init.errors import OptionError
from lowvram_init.quant.check import find_fault
from lowvram_init.quant.formats import Format
from lowvram_init.quant.kernels import KERNELS, Kernel, LayerShape
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.system import device as devices
from lowvram_init.system.log import logger

_ANY_W8A8 = "w8a8"


def check_name(choice: str | None) -> None:
    names = dict.fromkeys([Reference.name, _ANY_W8A8, *(kernel.name for kernel in KERNELS)])
    if choice is not None and choice not in names:
        raise OptionError(f"kernel={choice!r} is not a kernel. Choose among: {', '.join(names)}.")


def _is_named(kernel: Kernel, choice: str) -> bool:
    return kernel.activations is not None if choice == _ANY_W8A8 else kernel.name == choice


def candidates(
    format: Format, choice: str | None = None, in_vllm: bool = False, weight_only: bool = False
) -> list[Kernel]:
    """The kernels to try, on any card, in order. The reference is the last."""
    if choice == Reference.name:
        return [Reference(format)]
    kernels = [kernel for cls in KERNELS if in_vllm or not cls.needs_vllm for kernel in cls.for_format(format)]
    decoders = [kernel for kernel in kernels if kernel.activations is None and kernel.is_default]
    if weight_only:
        return decoders
    if choice is None:
        return [kernel for kernel in kernels if kernel.is_default]
    named = [kernel for kernel in kernels if _is_named(kernel, choice)]
    return list(dict.fromkeys([*named, *decoders]))


def on_device(kernels: Sequence[Kernel], device: torch.device, choice: str | None = None) -> list[Kernel]:
    """Those that exist there. It warns where that leaves none that the user named."""
    capability = devices.capability(device)
    here = [kernel for kernel in kernels if kernel.cards.include(capability)]
    if choice is not None and not any(_is_named(kernel, choice) for kernel in here):
        logger.warning("Passing over the %s kernel %r: it does not exist on this card.", here[0].format.name, choice)
    return here


def choose_kernels(
    kernels: Sequence[Kernel], shapes: Iterable[LayerShape], device: torch.device
) -> dict[LayerShape, Kernel]:
    """The first of `kernels` that takes each shape. One that fails the check on any shape is used for none."""
    *fast, fallback = kernels
    waiting = list(dict.fromkeys(shapes))
    chosen = dict.fromkeys(waiting, fallback)
    for kernel in fast:
        taken = [shape for shape in waiting if _takes(kernel, shape, device)]
        faults = (find_fault(kernel, shape, device) for shape in taken)
        if fault := next(filter(None, faults), None):
            logger.warning("Passing over the %s kernel %r: %s.", kernel.format.name, kernel.label, fault)
            continue
        chosen.update(dict.fromkeys(taken, kernel))
        waiting = [shape for shape in waiting if shape not in taken]
    return chosen


def _takes(kernel: Kernel, shape: LayerShape, device: torch.device) -> bool:
    if kernel.needs_one_scale and not shape.one_scale:
        return False
    if reason := kernel.why_not(shape, device):
        logger.debug("The %s kernel %r leaves a layer to another: %s.", kernel.format.name, kernel.label, reason)
    return reason is None
