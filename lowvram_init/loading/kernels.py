"""Give each quantized layer of a model a kernel that has passed its check."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model, Weight
from lowvram_init.offload.streaming_check import check_streaming
from lowvram_init.quant import choice as choosing
from lowvram_init.quant.formats import INT8, Format
from lowvram_init.quant.formats.base import LEAST_SCRATCH
from lowvram_init.quant.formats.stacked import Stacked
from lowvram_init.quant.kernels import Kernel, LayerShape
from lowvram_init.quant.kernels.reference import Reference
from lowvram_init.quant.kernels.stacked_kernel import StackedKernel
from lowvram_init.quant.linear import QuantizedParameter
from lowvram_init.quant.state_dicts import guard_state_dicts
from lowvram_init.system import allocator
from lowvram_init.system.device import CPU


class _Wanted(NamedTuple):
    """All that decides which kernels a layer tries."""

    format: Format
    choice: str | None
    weight_only: bool
    scratch: int


def choose_kernels(
    model: Model, choice: str | None, device: torch.device, streams: bool, scratch: Mapping[Role, int]
) -> dict[Weight, Kernel]:
    """`scratch` is what the plan leaves each kind of component for the temporaries of decoding."""
    runs = {
        weight: list(_runs(model, component, weight, choice, device, scratch.get(component.role, 0)))
        for component in model.components
        for weight in component.weights
        if weight.format and not weight.format.needs_whole_layer
    }
    shapes: dict[_Wanted, list[LayerShape]] = {}
    for wanted, shape in (run for own in runs.values() for run in own):
        shapes.setdefault(wanted, []).append(shape)
    tested = {wanted: _tested(wanted, own, device, model.in_vllm) for wanted, own in shapes.items()}
    chosen: dict[Weight, Kernel] = {}
    for weight, own in runs.items():
        kernels = tuple(tested[wanted][shape] for wanted, shape in own)
        format = weight.format
        chosen[weight] = StackedKernel(format, kernels=kernels) if isinstance(format, Stacked) else kernels[0]
    if streams:
        _check_streaming(chosen, device)
    allocator.release_cache(device)
    return chosen


def _runs(
    model: Model, component: Component, weight: Weight, choice: str | None, device: torch.device, scratch: int
) -> Iterator[tuple[_Wanted, LayerShape]]:
    """One for each run of the weight's rows that has its own tensors."""
    if not model.linears.is_linear(weight.layer) or (choice is None and device == CPU):
        choice = Reference.name
    # An encoder runs once a request, on few tokens, and has large outliers.
    weight_only = component.role is not Role.DIT and (choice is None or model.is_pipeline)
    (rows, columns), top = weight.matrix, 0
    has_bias = getattr(weight.layer, "bias", None) is not None
    for format, count in weight.format.segments(rows) if weight.format else ():
        sources = [part.source for part in weight.slices if top <= part.box.row < top + count]
        one_scale = len(sources) == 1 and _has_one_scale(sources[0])
        wanted = _Wanted(format, choice, weight_only, max(scratch, LEAST_SCRATCH))
        yield wanted, LayerShape(count, columns, has_bias, weight.like.dtype, one_scale)
        top += count


def _has_one_scale(source: object) -> bool:
    """A source spreads such a scale over the rows as it is read."""
    if not isinstance(source, StoredTensor) or source.format is None:
        return False
    return [part.numel for part in source.parts[-1].parts] == [1]


def _tested(wanted: _Wanted, shapes: list[LayerShape], device: torch.device, in_vllm: bool) -> dict[LayerShape, Kernel]:
    kernels = choosing.candidates(wanted.format, wanted.choice, in_vllm, wanted.weight_only)
    kernels = choosing.on_device(kernels, device, None if wanted.weight_only else wanted.choice)
    # The check's own tensors leave it less room than a request has.
    chosen = choosing.choose_kernels(kernels, shapes, device)
    with_scratch = {kernel: dataclasses.replace(kernel, scratch=wanted.scratch) for kernel in kernels}
    return {shape: with_scratch[kernel] for shape, kernel in chosen.items()}


def _check_streaming(chosen: Mapping[Weight, Kernel], device: torch.device) -> None:
    """Under one kernel of each kind that is in use. The reference takes only ordinary operators in any format."""
    used: dict[object, tuple[Kernel, torch.dtype]] = {}
    for weight, kernel in chosen.items():
        for part in kernel.parts:
            tried = Reference(INT8) if type(part) is Reference else dataclasses.replace(part, scratch=LEAST_SCRATCH)
            used[type(tried), tried.compiled] = tried, weight.like.dtype
    for kernel, dtype in used.values() or [(Reference(INT8), torch.float32)]:
        check_streaming(kernel, dtype, device)


def install_kernels(model: Model, kernels: Mapping[Weight, Kernel]) -> None:
    for weight, kernel in kernels.items():
        for layer in dict.fromkeys(weight.owners.values()):
            parameter = QuantizedParameter(kernel, weight.tensor_names, weight.like, weight.is_transposed)
            model.linears.use_kernel(layer, parameter)
    for component in model.components:
        guard_state_dicts(component.module)
