"""No image leaves a request whose files have changed, or in which a component gave NaN or infinity."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.stored import StoredTensor
from lowvram_init.errors import NonFiniteError
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model

Findings = dict[str, Tensor]  # by component, in the order of their first outputs: whether all were finite
_USUAL_CURE = "Check its weights, and load it in bfloat16 or float32."


class Watch:
    """Checks the files before and after each request of one load, and hooks the components' outputs during it."""

    def __init__(
        self, model: Model, files: Sequence[WeightFile], mapped: Sequence[StoredTensor], outputs: bool
    ) -> None:
        """`mapped` tensors are used with no read of ours, so they are checked before the first request."""
        self.files, self._mapped, self.outputs = files, mapped, outputs
        self._cures = {c.name: _cure(c) for c in model.components}
        # Weakly, or a component that the user removes from the pipeline would never be freed.
        self._parts = [(c.name, c.role, weakref.ref(c.module)) for c in model.components]

    def modules(self, roles: Container[Role] = tuple(Role)) -> set[nn.Module]:
        """The components of the load that are still alive."""
        modules = (reference() for _, role, reference in self._parts if role in roles)
        return {module for module in modules if module is not None}

    def check_files(self) -> None:
        for file in self.files:
            file.check_unchanged()
        for tensor in self._mapped:
            tensor.verify()
        self._mapped = ()

    @contextlib.contextmanager
    def request(self, added: Sequence[Component] = ()) -> Iterator[None]:
        findings: Findings = {}
        with self.observing(findings, added=added):
            yield
        self.judge(findings)

    @contextlib.contextmanager
    def observing(self, findings: Findings, outputs: bool = True, added: Sequence[Component] = ()) -> Iterator[None]:
        """It only queues work for the card. `judge` waits for it. The `added` components came after the load."""
        self.check_files()
        thread = threading.get_ident()

        def note(name: str, module: nn.Module, args: object, output: object = None) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                _note(findings, name, args if output is None else output)

        parts = self._parts + [(c.name, c.role, weakref.ref(c.module)) for c in added]
        denoiser = next((name for name, role, _ in parts if role is Role.DIT), None)
        with contextlib.ExitStack() as hooks:
            for name, role, reference in parts if outputs and self.outputs else ():
                if role is Role.OTHER or (module := reference()) is None:
                    continue
                for part in _called_parts(role, module):
                    hooks.enter_context(part.register_forward_hook(functools.partial(note, name)))
                decoder = getattr(module, "decoder", None)
                if role is Role.VAE and denoiser and isinstance(decoder, nn.Module):  # a compiled denoiser has no hooks
                    hooks.enter_context(decoder.register_forward_pre_hook(functools.partial(note, denoiser)))
            yield
        self.check_files()

    def judge(self, findings: Findings) -> None:
        names, flags = list(findings), list(findings.values())
        findings.clear()
        for name, is_finite in zip(names, _on_host(flags), strict=True):
            if not is_finite:
                raise NonFiniteError(
                    f"{name} gave NaN or infinity, so no image is returned. {self._cures.get(name, _USUAL_CURE)} "
                    "To get the image as it is, set the watch option to false."
                )


def _on_host(flags: Sequence[Tensor]) -> list[bool]:
    return torch.stack([flag.to(flags[-1].device) for flag in flags]).tolist() if flags else []


def _called_parts(role: Role, module: nn.Module) -> list[nn.Module]:
    """Pipelines call a VAE through `encode` and `decode`, and some call an encoder's inner model."""
    names = ("encoder", "decoder") if role is Role.VAE else ("model",) if role is Role.ENCODER else ()
    return [module, *(part for name in names if isinstance(part := getattr(module, name, None), nn.Module))]


def _note(findings: Findings, name: str, output: object) -> None:
    if isinstance(output, Mapping):  # logits may be masked with infinity, and ours are computed only if they are read
        output = [value for key, value in output.items() if key != "logits"]
    for tensor in tree_leaves(output):
        if type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel():
            # The extremes carry a NaN too, and need no temporary of the tensor's size.
            is_finite = tensor.amax().isfinite() & tensor.amin().isfinite()
            findings[name] = is_finite & findings[name].to(is_finite.device) if name in findings else is_finite


def _cure(component: Component) -> str:
    if any(weight.like.dtype == torch.float16 for weight in component.weights):
        return "float16 overflows in many models: load it in bfloat16."
    if any(weight.format for weight in component.weights):
        return "Leave it unquantized or try another format; `lowvram verify` names the layers that lose the most."
    if component.role is Role.VAE:
        return "Load it in float32, or use the model's own VAE."
    return "Lower any LoRA's scale and the guidance scale, or use another checkpoint."
