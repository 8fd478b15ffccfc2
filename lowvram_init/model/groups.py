"""Split a component into the groups that are placed and moved as one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from lowvram_init.model.kinds import Granularity, Kind, Role
from lowvram_init.model.model import Component, Weight
from lowvram_init.system.sizes import MIB

_LARGE_LAYER = 16 * MIB
_HUGE_LAYER = 512 * MIB  # Two buffers of that size are too much for a small card.
_MOST_PARTS = 64  # a smaller part of a block, such as a norm, is not worth a copy of its own


@dataclass(eq=False)
class WeightGroup:
    """Weights that are placed and moved as one."""

    name: str
    kind: Kind
    component: Component
    modules: list[nn.Module] = field(default_factory=list)  # calling one of these needs the group's weights
    weights: list[Weight] = field(default_factory=list)


def stacks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    """The outermost lists of repeated blocks. A list of bare layers is not one."""
    for name, child in module.named_children():
        inner = f"{path}.{name}".lstrip(".")
        if isinstance(child, nn.ModuleList) and any(map(_is_block, child)):
            yield inner, child
        else:
            yield from stacks(child, inner)


def _is_block(module: nn.Module | None) -> bool:
    if module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):  # these are never called
        return False
    return any(next(child.parameters(), None) is not None for child in module.children())


def blocks(module: nn.Module) -> dict[str, nn.Module]:
    return {f"{path}.{i}": block for path, stack in stacks(module) for i, block in enumerate(stack) if _is_block(block)}


def streamed_blocks(component: Component) -> dict[str, nn.Module]:
    """Those that can come to the card one at a time. A convolutional VAE has none."""
    if component.role in (Role.DIT, Role.ENCODER):
        return blocks(component.module)
    return dict(component.traits.decoder_blocks)


def block_of(path: str, known: dict[str, nn.Module]) -> str | None:
    while path and path not in known:
        path = path.rpartition(".")[0]
    return path or None


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Those that are called, with their paths."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _children(child, f"{path}.{name}")
        else:
            yield f"{path}.{name}", child


def _holds_a_stack(block: nn.Module) -> bool:
    return any(len(set(map(type, stack))) == 1 for _, stack in stacks(block))


def inner_blocks(block: nn.Module) -> list[nn.Module]:
    """The innermost ones; the block itself where it holds no stack."""
    if not _holds_a_stack(block):
        return [block]
    return [innermost for inner in blocks(block).values() for innermost in inner_blocks(inner)]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _parts(path: str, block: nn.Module, granularity: Granularity) -> Iterator[tuple[str, nn.Module]]:
    is_container = granularity is not Granularity.BLOCKS and _holds_a_stack(block)
    if not is_container and not (granularity is Granularity.LAYERS and _is_block(block)):
        yield path, block
        return
    children = {inner: (child, _size(child)) for inner, child in _children(block, path)}
    least = max(size for _, size in children.values()) / _MOST_PARTS
    for inner, (child, size) in children.items():
        if size >= least:
            yield from _parts(inner, child, granularity if is_container else Granularity.BLOCKS)


def _layers(path: str, block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for inner, layer in block.named_modules(prefix=path):
        if any(parameter.dim() == 2 for parameter in layer.parameters(recurse=False)):
            yield inner, layer


def split(
    component: Component, granularity: Granularity = Granularity.BLOCKS, first_blocks_stay: bool = False
) -> list[WeightGroup]:
    """What never moves, the non-block layers, and then the other groups in the order in which they are declared."""
    fixed = WeightGroup("", Kind.FIXED, component)
    non_block = (
        fixed
        if component.role is Role.OTHER
        else WeightGroup("non_block", Kind.NON_BLOCK, component, [component.module])
    )
    groups: dict[str, WeightGroup] = {}
    whole = streamed_blocks(component)
    known: dict[str, nn.Module] = {}
    for path, block in whole.items():
        known.update(_layers(path, block) if block in component.traits.by_layer else _parts(path, block, granularity))
    stays = {
        path: b for path, b in whole.items() if first_blocks_stay and component.role is Role.DIT and path.endswith(".0")
    }
    # A video DiT's modulation layers are as large as a block, and its requests need that memory.
    is_split_video_dit = component.traits.token_chunks is not None and granularity is not Granularity.BLOCKS
    has_lone_layers = component.role is Role.ENCODER or is_split_video_dit
    for weight in component.weights:
        homes = {block_of(path, known) for path in weight.owners}
        name = homes.pop() if len(homes) == 1 else None
        if not weight.is_parameter or not weight.tensor.is_contiguous() or block_of(weight.path, stays):
            group = fixed
        elif name is not None:
            group = groups.setdefault(name, WeightGroup(name, Kind.BLOCK, component, [known[name]]))
        elif weight.format and weight.format.needs_whole_layer:  # only its own call can fetch such a tensor
            group = fixed
        elif has_lone_layers and not homes and (kind := _lone_kind(component, weight, granularity)):
            group = groups[weight.name] = WeightGroup(
                weight.name, kind, component, list(dict.fromkeys(weight.owners.values()))
            )
        else:
            group = non_block
        group.weights.append(weight)
    return [fixed, *([non_block] if non_block.weights and non_block is not fixed else []), *groups.values()]


def _lone_kind(component: Component, weight: Weight, granularity: Granularity) -> Kind | None:
    owners = weight.owners.values()
    if weight.like.dim() != 2 or any(next(owner.children(), None) is not None for owner in owners):
        return None
    large = weight.like.nbytes >= _LARGE_LAYER
    if all(isinstance(owner, nn.Embedding) and owner in component.traits.vocabularies for owner in owners):
        return Kind.TABLE
    if all(type(owner) is nn.Embedding for owner in owners):
        # Models read small tables, such as positions, without calling them.
        vocabulary = any(owner in component.traits.vocabularies for owner in owners)
        return Kind.TABLE if large or vocabulary else None
    is_huge = weight.like.nbytes >= _HUGE_LAYER and not weight.format
    if is_huge and granularity is not Granularity.BLOCKS and all(type(owner) is nn.Linear for owner in owners):
        return Kind.TABLE
    return Kind.LAYER if large and not component.traits.writes_text else None  # Its head runs for every token.
