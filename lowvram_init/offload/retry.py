"""Repeat the smallest call that ran out of memory, where that cannot change its result."""

import contextlib
import enum
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from lowvram_init.errors import first_line
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component
from lowvram_init.offload.call_wrappers import wrapping
from lowvram_init.offload.phase_tracker import PhaseTracker
from lowvram_init.offload.snapshot import CallSnapshot
from lowvram_init.system.out_of_memory import find_out_of_memory
from lowvram_init.system.patching import shadowed

T = TypeVar("T")
KeepsState = Callable[[nn.Module], bool]  # whether a module's own code may remember something between calls
OwnHooks = Callable[[nn.Module], tuple[int, int]]  # how many hooks of the user's run before its call, and after it


class Scope(enum.Enum):
    """What is repeated. The values are the log's words."""

    MODULE = " from the call that failed"
    VAE = " from the VAE's input"
    REQUEST = ""


class Failure(NamedTuple):
    """A call that ran out of memory. It holds no exception, since a traceback holds the call's tensors."""

    scope: Scope | None  # None where nothing is safe to repeat
    outside: str | None  # the error in words, unless it is the allocator's own
    running: Sequence[nn.Module] = ()  # the modules whose calls are still under way


class _Site(NamedTuple):
    component: Component
    module: nn.Module
    is_stateless: bool  # with all that it contains


def until_it_fits(
    call: Callable[[], T],
    rewind: Callable[[], bool],
    recover: Callable[[Failure], None],
    scope: Scope,
    running: Sequence[nn.Module] = (),
) -> T:
    """`rewind` says whether the call is safe to repeat. `recover` frees more memory, or raises."""
    while True:
        try:
            return call()
        except Exception as error:
            cause = find_out_of_memory(error)
            if cause is None:
                raise
            traceback.clear_frames(error.__traceback__)
            is_safe = rewind()
            if not is_safe and scope is not Scope.REQUEST:
                raise
            outside = None if isinstance(cause, torch.OutOfMemoryError) else first_line(cause)
            del cause
        recover(Failure(scope if is_safe else None, outside, running))


class CallGuard:
    """Wraps a request's module calls, to tell the tracker which component runs and to repeat a call that fails.

    The wrapped calls are each encoder's, the VAE's `encode` and `decode`, each denoiser's pass, and the denoiser's
    layers and blocks. Where a module has hooks or keeps state, as under a step cache, its children are wrapped too. So
    the repeat happens beneath the cache, which never learns of it. A call is repeated only if no module in it keeps
    state, no hook of the user's has returned during it, and its arguments are unchanged. Otherwise the error goes on
    to the next call outwards.
    """

    def __init__(
        self,
        components: Sequence[Component],
        keeps_state: KeepsState,
        own_hooks: OwnHooks,
        phases: PhaseTracker,
        device: torch.device,
    ) -> None:
        self._components, self._phases, self._device = components, phases, device
        self._sites = [site for component in components for site in _find_sites(component, keeps_state)]
        modules = (module for component in components for module in component.module.modules())
        self._hooked = {module: counts for module in modules if any(counts := own_hooks(module))}
        self._hook_runs = 0
        self._running: list[nn.Module] = []
        self._repeatable_calls = 0  # that are under way
        self._thread = 0
        self._recover: Callable[[Failure], None] | None = None

    @property
    def is_stateless(self) -> bool:
        return not self._hook_runs and all(site.is_stateless for site in self._sites)

    @contextlib.contextmanager
    def installed(self, recover: Callable[[Failure], None] | None) -> Iterator[None]:
        """With no `recover`, nothing is repeated."""
        self._thread, self._recover = threading.get_ident(), recover
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_recover", None)
            for module, (before, after) in self._hooked.items():  # Of several, the first may return and the next fail.
                if before:
                    undo.enter_context(module.register_forward_pre_hook(self._note_hook, prepend=before > 1))
                if after:
                    undo.enter_context(module.register_forward_hook(self._note_hook, prepend=after > 1))
            for site in self._sites:
                undo.enter_context(wrapping(site.module, functools.partial(self._call_module, site)))
            for vae in self._components:
                for name in vae.traits.repeatable:
                    method = getattr(vae.module, name)
                    guarded = functools.update_wrapper(functools.partial(self._call_vae, vae, method), method)
                    undo.enter_context(shadowed(vae.module, name, guarded))
            yield

    def _note_hook(self, *call: object) -> None:
        if not self._is_another_call():
            self._hook_runs += 1

    def _is_another_call(self) -> bool:
        return torch.compiler.is_compiling() or threading.get_ident() != self._thread

    def _call_module(self, site: _Site, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_another_call():
            return call(*args, **kwargs)
        component, is_whole = site.component, site.module is site.component.module

        def attempt() -> Any:
            self._phases.enter(component.name)
            self._running.append(site.module)
            try:
                return call(*args, **kwargs)
            finally:
                self._running.pop()

        rewind = self._module_rewinder(site, args, kwargs) if self._may_repeat(site) else None
        output = attempt() if rewind is None else self._repeating(attempt, rewind, Scope.MODULE)
        if is_whole and component.role is Role.DIT and not component.traits.runs_beside:
            self._phases.note_pass()
        return output

    def _may_repeat(self, site: _Site) -> bool:
        if self._recover is None or not site.is_stateless or site.component.role is Role.VAE:
            return False
        if site.component.role is Role.ENCODER:
            # transformers collects hidden states in a list of the outermost call's, which would get some twice.
            return not self._running
        # In inference mode a snapshot costs the card a sum of each argument, so one for the whole pass has to do.
        return not (self._repeatable_calls and torch.is_inference_mode_enabled())

    def _module_rewinder(
        self, site: _Site, args: Sequence[object], kwargs: Mapping[str, Any]
    ) -> Callable[[], bool] | None:
        find_cache = site.component.traits.cache_entries if site.module is site.component.module else None
        entries = find_cache(kwargs) if find_cache else ()
        # The first pass writes the KV cache and later ones only read it, so emptying what was empty undoes a pass.
        unwritten = [(entry, dict(entry)) for entry in entries if all(value is None for value in entry.values())]
        if entries:
            kwargs = {name: value for name, value in kwargs.items() if name != "kv_cache"}
        snapshot = CallSnapshot((args, kwargs), self._device)
        if not snapshot.sees_everything:
            return None
        counters = _numbers_of(site.module)

        def rewind() -> bool:
            if _numbers_of(site.module) != counters or not snapshot.is_unchanged():
                return False
            snapshot.rewind()
            for entry, before in unwritten:
                entry.clear()
                entry.update(before)
            return True

        return rewind

    def _call_vae(self, vae: Component, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_another_call():
            return method(*args, **kwargs)

        def attempt() -> Any:
            self._phases.enter(vae.name)
            return method(*args, **kwargs)

        if self._recover is None:
            return attempt()
        snapshot = CallSnapshot((args, kwargs), self._device)

        def rewind() -> bool:
            if vae.traits.reset:
                getattr(vae.module, vae.traits.reset)()
            snapshot.rewind()
            return snapshot.is_unchanged()

        return self._repeating(attempt, rewind, Scope.VAE)

    def _repeating(self, attempt: Callable[[], T], rewind: Callable[[], bool], scope: Scope) -> T:
        if self._recover is None:
            return attempt()
        hook_runs = self._hook_runs

        def rewind_unless_hooked() -> bool:
            return rewind() and self._hook_runs == hook_runs

        is_certain = not self._hooked  # Otherwise the calls inside must be ready to be repeated too.
        self._repeatable_calls += is_certain
        try:
            return until_it_fits(attempt, rewind_unless_hooked, self._recover, scope, tuple(self._running))
        finally:
            self._repeatable_calls -= is_certain


def _find_sites(component: Component, keeps_state: KeepsState) -> list[_Site]:
    root = component.module
    if component.role is Role.OTHER:
        return []
    if component.role is Role.VAE:  # Some pipelines call the parts of a VAE or an encoder, and not the whole.
        return [_Site(component, module, True) for module in (root, *root.children())]
    stateful = {module for module in root.modules() if keeps_state(module)}
    hooked = {module for module in root.modules() if module._forward_hooks or module._forward_pre_hooks}
    sites: dict[nn.Module, _Site] = {}

    def visit(module: nn.Module) -> None:
        inside = set(module.modules()) if stateful or hooked - {root} else set()
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if not is_container:
            sites[module] = _Site(component, module, stateful.isdisjoint(inside))
        is_touched = not stateful.isdisjoint(inside) or not hooked.isdisjoint(inside)
        if module is root or (component.role is Role.DIT and (is_container or is_touched)):
            for child in module.children():
                visit(child)

    visit(root)
    return list(sites.values())


def _numbers_of(module: nn.Module) -> dict[str, object]:
    """A model with a step cache of its own counts the steps in these."""
    return {name: value for name, value in vars(module).items() if type(value) in (int, float)}
