"""Decide which layers are quantized, and how."""

import fnmatch
import re
from collections.abc import Iterator, Sequence

from lowvram_init.checkpoint import exported
from lowvram_init.errors import CheckpointError, OptionError
from lowvram_init.model.groups import block_of, blocks
from lowvram_init.model.model import Component, Model, Role, Weight
from lowvram_init.planning.options import Options
from lowvram_init.quant.formats import FORMATS

# Norms, modulation, time and embedding layers, routers and vision towers: errors there reach every token.
_SENSITIVE = re.compile(
    r"norm|adaln|modulation|(^|[._])mod(\.|$)|(^|[._])(t?emb|time)|router|(^|\.)(gate$|visual|vision|audio_tower)",
    re.IGNORECASE,
)


def linear_weights(model: Model, component: Component) -> Iterator[Weight]:
    for weight in component.weights:
        if len(weight.owners) == 1 and model.linears.is_linear(weight.layer) and weight.layer.weight is weight.tensor:
            yield weight


def _eligible(model: Model, component: Component) -> Iterator[Weight]:
    known = blocks(component.module)
    for weight in linear_weights(model, component):
        path = next(iter(weight.owners))
        plain = weight.tensor.dim() == 2 and weight.tensor.is_floating_point() and weight.tensor.numel() > 0
        # One scale per row needs each row to come from one row of one stored matrix.
        by_rows = all(weight_slice.columns == weight.tensor.shape[-1] for weight_slice in weight.slices)
        by_rows = by_rows and all(len(source.shape) == 2 for source in weight.sources)
        sensitive = _SENSITIVE.search(path) or weight.layer in component.sensitive
        if plain and by_rows and block_of(path, known) and not sensitive:
            yield weight


def _matching(patterns: Sequence[str], component: Component, weight: Weight) -> set[str]:
    """A pattern may leave out the component in front, or `.weight` behind."""
    names = [name for full in (*weight.checkpoint_names, weight.name) for name in (full, full.removesuffix(".weight"))]
    names += [f"{component.name}.{name}" for name in names]
    return {pattern for pattern in patterns if fnmatch.filter(names, pattern)}


def is_export(model: Model) -> bool:
    return any(source.path.name == exported.WEIGHTS for weight in model.weights() for source in weight.sources)


def select(model: Model, options: Options) -> None:
    """Set the scheme of every weight that is to be quantized."""
    if is_export(model):
        _adopt_stored_formats(model, options)
        return
    quantization = options.quantization
    matched: set[str] = set()
    for component in model.components:
        scheme = quantization.scheme(component.name)
        sees = model.is_pipeline and component.name.startswith(("image_", "vision_"))
        if scheme is None or sees or component.role not in (Role.DIT, Role.ENCODER):
            continue
        for weight in _eligible(model, component):
            patterns = _matching(options.ignore, component, weight)
            matched |= patterns
            weight.scheme = None if patterns else scheme
    quantized = [c.name for c in model.components if any(weight.scheme for weight in c.weights)]
    names = ", ".join(c.name for c in model.components if c.role in (Role.DIT, Role.ENCODER)) or "none"
    for key, scheme in quantization.components.items():
        among = quantized if scheme else [component.name for component in model.components]
        if not any(name.startswith(key) for name in among):
            raise OptionError(f"The quantization of {key!r} matches no layer. The components that have some: {names}.")
    if options.ignore and not quantization:
        raise OptionError("The ignore option keeps layers unquantized, but no quantization was given. Add one.")
    if unmatched := [pattern for pattern in options.ignore if pattern not in matched]:
        example = next((f"{c.name}.{w.checkpoint_names[0]}" for c in model.components for w in _eligible(model, c)), "")
        raise OptionError(
            f"The ignore pattern {unmatched[0]!r} matches no layer that would be quantized. Patterns are globs over "
            f"whole names, such as {example!r}: put * around a part of a name."
        )
    if quantization and not quantized:
        raise OptionError(
            f"The quantization matches no layer of {model.repository.name}: only linear layers in the repeated blocks "
            "of a DiT or an encoder are quantized, less those in ignore. Load it with no quantization."
        )


def _adopt_stored_formats(model: Model, options: Options) -> None:
    again = "Leave the option out, or export the original model again."
    if options.ignore:
        raise OptionError(f"{model.repository.name} is an export, so ignore cannot change its layers. {again}")
    for component in model.components:
        linears = set(linear_weights(model, component))
        for weight in component.weights:
            formats = {source.format for source in weight.sources}
            if not any(formats):
                continue
            if len(formats) > 1 or weight not in linears:
                raise CheckpointError(
                    f"{weight.sources[0].path} has quantized {weight.sources[0].name!r} in a way that this model's "
                    f"{weight.name} cannot take. Export it again with the backend that will load it."
                )
            weight.scheme = FORMATS[str(formats.pop())]
            asked = options.quantization.scheme(component.name)
            if options.quantization and asked is not weight.scheme:
                raise OptionError(
                    f"{model.repository.name} holds {component.name} as {weight.scheme.name}, but the quantization "
                    f"asks for {asked.name if asked else 'none'}. {again}"
                )
