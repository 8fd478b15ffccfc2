"""What the names in diffusers', transformers' and vLLM-Omni's models mean. The core knows none of them."""

import dataclasses
import re

from torch import Tensor, nn

from lowvram_init.integrations import families, kernels, saver_traits  # noqa: F401 - kernels registers vLLM's kernels
from lowvram_init.integrations.family_activations import activation_traits
from lowvram_init.model.groups import blocks
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model, Traits

# Tables that older checkpoints store and today's models compute.
RECOMPUTED = tuple(
    prefix + name
    for name in ("position_ids", "rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
    for prefix in ("", "*.")
)
# Norms, modulation, time and embedding layers, routers and vision towers: errors there reach every token.
_SENSITIVE = re.compile(
    r"norm|adaln|modulation|(^|[._])mod(\.|$)|(^|[._])(t?emb|time)|router|(^|\.)(gate$|visual|vision|audio_tower)",
    re.IGNORECASE,
)
_SIDE_LAYERS = re.compile(r"norm|adaln|_mod\b|modulation|add_|txt_|context|attn2\.to_[kv]", re.IGNORECASE)
_ONLY_COPIED = ("ControlNetXSAdapter",)  # never called: diffusers loads its state_dict into plain layers
_TRAINING_ONLY = ("masked_spec_embed",)  # published checkpoints leave it uninitialised
_DECODER_STACK = "decoder.transformer_blocks."
# H3's files leave these blocks unquantized. Whole, they would double the buffers that all blocks pass through.
_REFINER = "token_refiner."
_VOCABULARIES = ("embed_tokens", "token_embedding", "shared")
# What vLLM-Omni fuses, for a model that was built without it and so shows no fusion itself.
_FUSIONS = (
    ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"), ("w1", "w3"), ("q", "k", "v"),
    ("wi_0", "wi_1"),
)  # fmt: skip


def annotated(model: Model, also_sensitive: frozenset[nn.Module] = frozenset()) -> Model:
    components = [dataclasses.replace(c, traits=_traits(model, c, also_sensitive)) for c in model.components]
    model = dataclasses.replace(model, components=components, fusions=_FUSIONS)
    names = [weight.name for weight in model.weights() if weight.name.endswith(_TRAINING_ONLY)]
    model = model.with_weights(lambda weight: dataclasses.replace(weight, training_only=weight.name in names))
    return model.with_notes(*(f"{name} is used only in training, so its values are not checked." for name in names))


def _traits(model: Model, component: Component, also_sensitive: frozenset[nn.Module]) -> Traits:
    module, layers = component.module, dict(component.module.named_modules(remove_duplicate=False))
    from_diffusers = type(module).__module__.startswith("diffusers.")
    family = families.of_denoiser(type(module).__name__)
    stack = family.sensitive_stack if family and from_diffusers else None  # vLLM-Omni's models say so themselves.
    sensitive = {m for path, m in layers.items() if _SENSITIVE.search(path) or (stack and path.startswith(stack))}
    sees_images = model.is_pipeline and component.name.startswith(("image_", "vision_", "safety_"))
    writes_text = model.is_pipeline and component.name.startswith("prompt_")  # It rewrites prompts.
    has_idle_head = model.is_pipeline and component.role is Role.ENCODER and "lm_head" in layers and not writes_text
    traits = Traits(
        quantizable=not sees_images and type(module).__name__ not in _ONLY_COPIED,
        sensitive=frozenset(sensitive) | also_sensitive,
        vocabularies=frozenset(layer for path, layer in layers.items() if path.endswith(_VOCABULARIES)),
        matrices=frozenset(matrix for layer in layers.values() for matrix in _matrices(layer)),
        transposed=frozenset(matrix for layer in layers.values() for matrix in _matrices(layer) if matrix.dim() == 2),
        by_layer=frozenset(block for path, block in blocks(module).items() if path.startswith(_REFINER)),
        runs_beside="controlnet" in (component.name + type(module).__name__).lower(),
        writes_text=writes_text,
        head="lm_head" if has_idle_head else None,
        activations=activation_traits(component),
    )
    if component.role is Role.DIT and model.is_pipeline:
        return dataclasses.replace(
            traits,
            side_layers=frozenset(layer for path, layer in layers.items() if _SIDE_LAYERS.search(path)),
            feed_forwards=saver_traits.feed_forwards(model, module),
            rowwise_blocks=saver_traits.rowwise_blocks(module),
            token_chunks=saver_traits.token_chunks(module),
            cache_entries=saver_traits.cache_entries if traits.activations.denoiser.caches_prefix else None,
        )
    if component.role is Role.VAE:
        return dataclasses.replace(
            traits,
            decoder_blocks={path: block for path, block in blocks(module).items() if path.startswith(_DECODER_STACK)},
            tiling=saver_traits.tiling(module),
            frame_runs=saver_traits.frame_runs(module),
            slicing="use_slicing" if hasattr(module, "use_slicing") else None,
            repeatable=[name for name in ("encode", "decode") if callable(getattr(type(module), name, None))],
            reset="clear_cache" if hasattr(module, "clear_cache") else None,
        )
    return traits


def _matrices(layer: nn.Module) -> list[Tensor]:
    """GPT-2's transposed linear layers, and transformers' stacked experts."""
    name = type(layer).__name__
    if not type(layer).__module__.startswith("transformers.") or not (name == "Conv1D" or name.endswith("Experts")):
        return []
    if getattr(layer, "is_transposed", False):  # These experts would get a scale for each input.
        return []
    return [weight for weight in layer.parameters(recurse=False) if weight.dim() == (2 if name == "Conv1D" else 3)]
