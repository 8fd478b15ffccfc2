"""Decide which layers are quantized, and how."""

import dataclasses
import fnmatch
from collections.abc import Iterator, Sequence

from lowvram_init.errors import OptionError
from lowvram_init.model.groups import block_of, blocks
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model, Weight
from lowvram_init.model.transposed import with_transposed
from lowvram_init.planning.options import Options
from lowvram_init.planning.stored_formats import stored_formats, with_adapters_beside
from lowvram_init.quant.formats import Format

_EXPORT_AGAIN = "Leave the option out, or export the original model again."


def assign_formats(model: Model, options: Options) -> Model:
    """The model with a format on each weight that is to be quantized, or is stored so."""
    model = with_transposed(model, {w for c in model.components for w in _to_transpose(model, c, options)})
    model = with_adapters_beside(model)
    formats: dict[Weight, Format] = {}
    for component in model.components:
        if _is_final(component):
            formats |= stored_formats(model, component)
        for weight, asked in _candidates(model, component, options):
            is_ignored = _matching(options.ignore, component, weight)
            format = None if is_ignored else asked.fitted(weight.like.shape[-1])
            if format and (model.linears.is_linear(weight.layer) or not format.needs_whole_layer):
                formats[weight] = format
    return model.with_weights(lambda weight: dataclasses.replace(weight, format=formats.get(weight)))


def _to_transpose(model: Model, component: Component, options: Options) -> Iterator[Weight]:
    """The [in, out] weights that are to be quantized, or that an export holds transposed."""
    if not component.traits.transposed:
        return
    asked = dict(_candidates(model, component, options))
    for weight in component.weights:
        if weight.tensor not in component.traits.transposed or weight.is_transposed or len(weight.sources) != 1:
            continue
        format = asked.get(weight)
        is_made = format and not format.needs_whole_layer and not _matching(options.ignore, component, weight)
        if is_made or weight.sources[0].transposed().format:
            yield weight


def _candidates(model: Model, component: Component, options: Options) -> Iterator[tuple[Weight, Format]]:
    """What is quantized unless it is ignored."""
    asked = options.quantization.format(component.name)
    if asked and not _is_final(component):
        for weight in _quantizable(model, component):
            if weight.layer not in component.traits.sensitive or _matching(options.include, component, weight):
                yield weight, asked


def refuse_slips(chosen: Model, options: Options) -> None:
    """`chosen` has its formats."""
    _refuse_changes_to_exports(chosen, options)
    _refuse_idle_options(chosen, options)
    if options.kernel is not None and all(w.format.needs_whole_layer for w in chosen.weights() if w.format):
        raise OptionError("The kernel option is for quantized layers, and there are none. Add a quantization.")


def remarks(model: Model, component: Component, options: Options) -> list[str]:
    """Where a quantization does less than was asked."""
    if not options.quantization.format(component.name) or is_exported(component):
        return []
    if _is_final(component):
        return [f"{component.name} is quantized already, and stays as it is stored."]
    part = _out_of_reach(model, component)
    if part > 0.5:
        return [f"{component.name}: {part:.0%} of it is not linear layers in blocks, and cannot be quantized."]
    return []


def _out_of_reach(model: Model, component: Component) -> float:
    if _is_final(component) or component.role not in (Role.DIT, Role.ENCODER) or not component.traits.quantizable:
        return 0
    whole = sum(weight.like.nbytes for weight in component.weights)
    return 1 - sum(weight.like.nbytes for weight in _quantizable(model, component)) / max(1, whole)


def is_exported(component: Component) -> bool:
    return any(source.file.trusted for weight in component.weights for source in weight.sources)


def _is_final(component: Component) -> bool:
    """Whoever quantized its file has chosen the layers too."""
    return is_exported(component) or any(weight.is_stored_quantized for weight in component.weights)


def _quantizable(model: Model, component: Component) -> Iterator[Weight]:
    if component.role not in (Role.DIT, Role.ENCODER) or not component.traits.quantizable:
        return
    known = blocks(component.module)
    for weight in model.linear_weights(component):
        # Stacked experts only where they are in memory: a file's rows are not the rows of their matrices.
        is_matrix = weight.like.dim() == 2 or (weight.like.dim() == 3 and not weight.slices)
        plain = is_matrix and weight.like.is_floating_point() and weight.like.numel() > 0
        if plain and weight.is_filled_by_rows and block_of(weight.path, known):
            yield weight


def left_out(model: Model, component: Component, options: Options) -> Iterator[tuple[Weight, Format]]:
    """The weights that `include` could still add, with the format that each would get."""
    asked = options.quantization.format(component.name)
    if not asked or _is_final(component):
        return
    for weight in _quantizable(model, component):
        format = asked.fitted(weight.like.shape[-1])
        if format and not weight.format and not _matching(options.ignore, component, weight):
            yield weight, format


def _matching(patterns: Sequence[str], component: Component, weight: Weight) -> set[str]:
    """A pattern may leave out the component in front, or `.weight` behind."""
    if not patterns:
        return set()
    names = [name for full in (*weight.checkpoint_names, weight.name) for name in (full, full.removesuffix(".weight"))]
    names += [f"{component.name}.{name}" for name in names]
    return {pattern for pattern in patterns if fnmatch.filter(names, pattern)}


def _refuse_changes_to_exports(model: Model, options: Options) -> None:
    name = model.repository.name
    if all(map(is_exported, model.components)) and (options.ignore or options.include):
        option = "ignore" if options.ignore else "include"
        raise OptionError(f"{name} is an export, so {option} cannot change its layers. {_EXPORT_AGAIN}")
    if not options.quantization:
        return
    for component in filter(is_exported, model.components):
        asked = options.quantization.format(component.name)
        held = {own.name for w in component.weights if w.format for own, _ in w.format.segments(0)}
        is_named = options.quantization.names(component.name) and not options.quantization.is_automatic(component.name)
        if held and is_named and (asked is None or asked.name not in held):
            raise OptionError(
                f"{name} holds {component.name} as {min(held)}, but the quantization asks for "
                f"{asked.name if asked else 'none'}. {_EXPORT_AGAIN}"
            )


def _refuse_idle_options(model: Model, options: Options) -> None:
    """An option that changes nothing is most likely a slip."""
    quantization, given = options.quantization, (*options.ignore, *options.include)
    candidates = ((c, weight) for c in model.components if given for weight, _ in _candidates(model, c, options))
    matched = {pattern for component, weight in candidates for pattern in _matching(given, component, weight)}
    quantized = [c.name for c in model.components if any(weight.format for weight in c.weights)]
    names = ", ".join(c.name for c in model.components if c.role in (Role.DIT, Role.ENCODER)) or "none"
    for key, format in quantization.components.items():
        among = quantized if format else [component.name for component in model.components]
        if not any(name.startswith(key) for name in among):
            raise OptionError(f"The quantization of {key!r} matches no layer. The components that have some: {names}.")
    for option, patterns in (("ignore", options.ignore), ("include", options.include)):
        if patterns and not quantization:
            raise OptionError(
                f"The {option} option chooses layers to quantize, but no quantization was given. Add one."
            )
        unmatched = [pattern for pattern in patterns if pattern not in matched]
        if unmatched:
            examples = (f"{c.name}.{w.checkpoint_names[0]}" for c in model.components for w in _quantizable(model, c))
            raise OptionError(
                f"The {option} pattern {unmatched[0]!r} matches no layer that would be quantized. Patterns are globs "
                f"over whole names, such as {next(examples, '')!r}: put * around a part of a name."
            )
    if quantization and not quantization.automatic and not quantized:
        raise OptionError(
            f"The quantization matches no layer of {model.repository.name}: only linear layers in the repeated blocks "
            "of a DiT or an encoder are quantized, less those in ignore. Load it with no quantization."
        )
