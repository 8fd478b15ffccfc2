"""Where the memory savers can act, in diffusers' and vLLM-Omni's models."""

import functools
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from lowvram_init.integrations import families
from lowvram_init.integrations.ltx_decoding import can_decode_in_runs, in_runs
from lowvram_init.integrations.token_chunks import find_blocks, in_chunks
from lowvram_init.model.groups import blocks, inner_blocks
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model, Traits

_TILES = (512, 384, 256, 128)  # sides in pixels; three quarters of each is whole latents in every VAE
_FEED_FORWARD = re.compile(r"(FeedForward|MLP|Mlp|SwiGLU)$")
_MOST_LINEARS = 3  # a layer with more has experts, whose routing may look across tokens
_HOOK_REGISTRIES = {"_diffusers_hook", "_hook_registry", "_hf_hook"}  # caches keep state from call to call in these


def added_component(name: str, module: nn.Module) -> Component:
    """One that was put into a pipeline after the load. Its weights never move, and a VAE gets the savers."""
    if hasattr(module, "decode"):
        traits = Traits(
            tiling=tiling(module),
            frame_runs=frame_runs(module),
            slicing="use_slicing" if hasattr(module, "use_slicing") else None,
            repeatable=[method for method in ("encode", "decode") if hasattr(module, method)],
            reset="clear_cache" if hasattr(module, "clear_cache") else None,
        )
        return Component(name, Role.VAE, module, (), traits)
    if "encoder" in name:
        return Component(name, Role.ENCODER, module, ())
    is_denoiser = name.startswith(("transformer", "unet", "controlnet"))
    return Component(name, Role.DIT if is_denoiser else Role.OTHER, module, (), Traits(runs_beside="control" in name))


def feed_forwards(model: Model, dit: nn.Module) -> tuple[nn.Module, ...]:
    """The layers in its blocks that treat each token alone: linear layers and norms, and no convolution."""
    found = []
    for layer in (layer for block in blocks(dit).values() for layer in block.modules()):
        if _FEED_FORWARD.search(type(layer).__name__):
            weighted = [part for part in layer.modules() if next(part.parameters(recurse=False), None) is not None]
            others = [part for part in weighted if not model.linears.is_linear(part)]
            is_plain = all(type(part).__name__.endswith(("LayerNorm", "RMSNorm")) for part in others)
            if is_plain and 1 < len(weighted) - len(others) <= _MOST_LINEARS:
                found.append(layer)
    return tuple(dict.fromkeys(found))


def token_chunks(dit: nn.Module) -> Callable[[int], AbstractContextManager[None]] | None:
    family = families.of_denoiser(type(dit).__name__)
    known = family.denoiser.block_tokens if family and family.denoiser else {}
    return functools.partial(in_chunks, dit, known) if find_blocks(dit, known) else None


def frame_runs(vae: nn.Module) -> Callable[[int], AbstractContextManager[None]] | None:
    return functools.partial(in_runs, vae) if can_decode_in_runs(vae) else None


def rowwise_blocks(dit: nn.Module) -> Callable[[], list[nn.Module]] | None:
    """Found anew for each pass, since users add processors and caches after the load."""
    doubles_time = getattr(dit, "zero_cond_t", False)  # then its time embedding has two rows for each image
    family = families.of_denoiser(type(dit).__name__)
    if family is None or not family.rowwise or doubles_time:
        return None
    return functools.partial(_untouched, [one for block in blocks(dit).values() for one in inner_blocks(block)])


def _untouched(found: Sequence[nn.Module]) -> list[nn.Module]:
    return [block for block in found if not any(map(_may_mix_rows, block.modules()))]


def _may_mix_rows(layer: nn.Module) -> bool:
    processor = type(getattr(layer, "processor", layer))
    is_stock = processor.__module__.startswith("diffusers.models.") and "PAG" not in processor.__name__
    return bool(vars(layer).keys() & _HOOK_REGISTRIES) or (hasattr(layer, "processor") and not is_stock)


def cache_entries(arguments: Mapping[str, Any]) -> list[MutableMapping[str, Any]]:
    """Each block's keys and values for one call of the DiT."""
    cache = arguments.get("kv_cache")
    if hasattr(cache, "layer_caches"):  # diffusers has one object for each guidance branch
        return [vars(layer) for layer in cache.layer_caches]  # type: ignore[union-attr]
    return [block.setdefault(arguments.get("cache_branch", "cond"), {}) for block in cache or ()]


def tiling(vae: nn.Module) -> dict[int, dict[str, object]]:
    """The attributes to set for each side of a tile. The switch comes first in each."""
    if not hasattr(vae, "use_tiling") or hasattr(vae, "tile_sample_min_overlap_height"):  # H3's always tiles.
        return {}
    switches: dict[str, object] = {"use_tiling": True}
    # Tiles in time. Causal VAEs without them go frame by frame anyway, and runs of frames need no blending.
    if hasattr(vae, "use_framewise_decoding") and not can_decode_in_runs(vae):
        switches["use_framewise_decoding"] = True
    size, latent = getattr(vae, "tile_sample_min_size", None), getattr(vae, "tile_latent_min_size", None)
    if isinstance(size, int) and isinstance(latent, int):
        sides = [side for side in _TILES if side < size]
        own = {size: switches} if size <= _TILES[0] else {}  # FLUX's default tile is a whole image
        return own | {
            s: switches | {"tile_sample_min_size": s, "tile_latent_min_size": latent * s // size} for s in sides
        }
    size = getattr(vae, "tile_sample_min_height", None)
    if (
        isinstance(size, int)
        and hasattr(vae, "tile_sample_stride_height")
        and not hasattr(vae, "tile_latent_min_height")
    ):
        return {size: switches} | {side: switches | _strided_tile(side) for side in _TILES if side < size}
    return {_TILES[0]: switches}


def _strided_tile(side: int) -> dict[str, object]:
    sizes = {"min": side, "stride": side * 3 // 4}
    return {f"tile_sample_{name}_{axis}": size for name, size in sizes.items() for axis in ("height", "width")}
