"""Split a component into the groups that are placed and moved as one."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from lowvram_init.model.model import Component, Role, Weight
from lowvram_init.system.sizes import MIB

_LARGE_LAYER = 16 * MIB


class Kind(enum.Enum):
    """How a group can leave the card."""

    TRUNK = "trunk"  # whatever is in no other group; it never leaves the card
    BLOCK = "block"  # one of a stack of repeated blocks
    LAYER = "layer"  # a large layer of an encoder, outside its blocks
    TABLE = "table"  # an encoder's embedding, which can be looked up on the host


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


def block_of(path: str, known: dict[str, nn.Module]) -> str | None:
    while path and path not in known:
        path = path.rpartition(".")[0]
    return path or None


def split(component: Component, first_blocks_stay: bool = False) -> list[WeightGroup]:
    """The trunk, then the other groups in the order in which they are declared."""
    trunk = WeightGroup("", Kind.TRUNK, component)
    groups: dict[str, WeightGroup] = {}
    known = blocks(component.module) if component.role in (Role.DIT, Role.ENCODER) else {}
    for weight in component.weights:
        homes = {block_of(path, known) for path in weight.owners}
        name = homes.pop() if len(homes) == 1 else ""
        if not weight.is_parameter or not weight.tensor.is_contiguous() or name == "":
            group = trunk
        elif name is not None:
            stays = first_blocks_stay and component.role is Role.DIT and name.endswith(".0")
            group = trunk if stays else groups.setdefault(name, WeightGroup(name, Kind.BLOCK, component, [known[name]]))
        elif component.role is Role.ENCODER and (kind := _lone_kind(component, weight)):
            group = groups[weight.name] = WeightGroup(
                weight.name, kind, component, list(dict.fromkeys(weight.owners.values()))
            )
        else:
            group = trunk
        group.weights.append(weight)
    return [trunk, *groups.values()]


def _lone_kind(component: Component, weight: Weight) -> Kind | None:
    owners = weight.owners.values()
    if weight.like.dim() != 2 or any(next(owner.children(), None) is not None for owner in owners):
        return None
    large = weight.like.nbytes >= _LARGE_LAYER
    if all(type(owner) is nn.Embedding for owner in owners):
        # Models read small tables, such as positions, without calling them.
        vocabulary = any(owner in component.traits.vocabularies for owner in owners)
        return Kind.TABLE if large or vocabulary else None
    return Kind.LAYER if large else None
