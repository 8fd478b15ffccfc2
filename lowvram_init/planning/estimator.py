"""Read the sizes that decide a pipeline's activations off its skeleton."""

import collections
import dataclasses
from typing import NamedTuple

from lowvram_init.model.activation_traits import DecoderTraits, DenoiserTraits, Geometry
from lowvram_init.model.groups import block_of, blocks
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Component, Model
from lowvram_init.planning.activations import ActivationEstimator
from lowvram_init.planning.request import Request
from lowvram_init.planning.speed import KernelCost, Layers, Work
from lowvram_init.quant.choice import candidates
from lowvram_init.quant.formats import Format

_LAYER_TENSORS = 3  # an encoder's layer peaks in its gated feed-forward, with this many states and as many wide tensors
_USUAL = ActivationEstimator()


class _Stack(NamedTuple):
    width: int  # bytes of one token's hidden state
    widest: int  # and of its widest intermediate
    depth: int  # the blocks of that width, which leaves out a vision tower's


def _stack(model: Model, component: Component) -> _Stack:
    known = blocks(component.module)
    weights = [w for w in model.linear_weights(component) if w.like.dim() == 2 and block_of(w.path, known)]
    if not weights:
        return _Stack(0, 0, 0)
    widths: collections.Counter[int] = collections.Counter()
    homes = collections.defaultdict(set)
    for weight in weights:
        width = min(weight.like.shape) * weight.like.element_size()
        widths[width] += weight.like.numel()
        homes[width].add(block_of(weight.path, known))
    width = widths.most_common(1)[0][0]
    return _Stack(width, max(w.like.shape[1] * w.like.element_size() for w in weights), len(homes[width]))


def _components(model: Model, role: Role) -> list[Component]:
    return [component for component in model.components if component.role is role]


def _widened_layer(model: Model, role: Role) -> int:
    return max((widened_layer(model, component) for component in _components(model, role)), default=0)


def widened_layer(model: Model, component: Component) -> int:
    """The size of its largest quantized layer, once that is dequantized."""
    return max((weight.like.nbytes for weight in model.linear_weights(component) if weight.format), default=0)


def _for_denoiser(stack: _Stack, traits: DenoiserTraits) -> ActivationEstimator:
    return ActivationEstimator(
        dit_width=traits.width or stack.width,
        dit_widest=stack.widest,
        held_states=traits.held,
        attention_states=traits.attention.states,
        attention_wides=traits.attention.wides,
        feed_forward_states=traits.feed_forward.states,
        feed_forward_wides=traits.feed_forward.wides,
        modulation_states=traits.modulation,
        gathered_states=traits.gathered,
        guided_rows=traits.guided_rows,
        is_usually_guided=traits.is_usually_guided,
        usual_video=traits.usual_size or _USUAL.usual_video,
        joined_tokens=traits.joined_tokens,
        batches_guidance=traits.batches_guidance,
        cached_token=2 * stack.width * stack.depth if traits.caches_prefix else 0,
        cache_outlives_steps=traits.caches_prefix and traits.cache_outlives_steps,
    )


class _EncoderBytes(NamedTuple):
    prompt: int = 0
    scores: int = 0
    image_token: int = 0
    hidden_states: int = 0


def _for_encoder(model: Model, component: Component, pipeline: DenoiserTraits) -> _EncoderBytes:
    stack, traits = _stack(model, component), component.traits.activations.encoder
    tokens = min(pipeline.encoded_tokens, traits.most_tokens or pipeline.encoded_tokens)
    kept = stack.depth if traits.keeps_layers else _LAYER_TENSORS
    token = kept * stack.width + _LAYER_TENSORS * (stack.width + stack.widest)
    token += traits.cached_token if pipeline.encoder_caches else 0
    return _EncoderBytes(
        prompt=tokens * token + tokens**2 * traits.bias_pair,
        scores=tokens * _LAYER_TENSORS * stack.width + tokens**2 * traits.score_pair,
        image_token=token + traits.image_token if traits.image_token else 0,
        hidden_states=tokens * stack.width * (stack.depth + 1),
    )


def with_geometry(estimator: ActivationEstimator, patch: Geometry, latent: Geometry) -> ActivationEstimator:
    frames = latent.frames * patch.frames if patch.is_video and latent.frames else _USUAL.token_frames
    return dataclasses.replace(
        estimator, token_side=_token_side(patch, latent), token_frames=frames, video=patch.is_video
    )


def _token_side(patch: Geometry, latent: Geometry) -> int:
    """In pixels. Where the configs do not tell, it is the usual one."""
    if latent.side and patch.side > 1:
        return latent.side * patch.side
    if latent.side and patch.channels == 4 * latent.channels > 0:  # The pipeline packs 2x2 latents itself.
        return 2 * latent.side
    if latent.side and patch.side == 1 and patch.channels == latent.channels:
        return latent.side
    return max(latent.side, _USUAL.token_side)


def make_estimator(model: Model) -> ActivationEstimator:
    """Of several denoisers, encoders or VAEs, the one that needs most stands for all."""
    dits = _components(model, Role.DIT)
    denoisers = [(_stack(model, dit), dit.traits.activations.denoiser) for dit in dits]
    stack, traits = max(
        denoisers,
        key=lambda denoiser: _for_denoiser(*denoiser).activations(Request(1024, 1024)).phases.denoise,
        default=(_Stack(0, 0, 0), DenoiserTraits()),
    )
    encoders = [_for_encoder(model, encoder, traits) for encoder in _components(model, Role.ENCODER)]
    encoder = _EncoderBytes(*(max(sizes) for sizes in zip(*encoders, strict=True)))
    decoders = [vae.traits.activations.decoder for vae in _components(model, Role.VAE)]
    decoder = max(decoders, key=lambda one: one.pixel * (one.maps + one.cached_maps), default=DecoderTraits())
    patches = [dit.traits.activations.geometry for dit in dits if not dit.traits.runs_beside]
    patch = max(patches, key=lambda one: (one.is_video, one.side), default=Geometry())
    latents = [vae.traits.activations.geometry for vae in _components(model, Role.VAE)]
    latent = max(latents, key=lambda one: one.side, default=Geometry())
    is_held = traits.stacked_copies and traits.cache_outlives_steps
    return dataclasses.replace(
        with_geometry(_for_denoiser(stack, traits), patch, latent),
        stacked_prompt=int(traits.stacked_copies * encoder.hidden_states),
        held_prompt=encoder.hidden_states if is_held else 0,
        widened_dit_layer=_widened_layer(model, Role.DIT),
        encoder_prompt=encoder.prompt,
        encoder_scores=encoder.scores,
        encoder_image_token=encoder.image_token,
        widened_encoder_layer=_widened_layer(model, Role.ENCODER),
        decoder_pixel=decoder.pixel,
        decoder_maps=decoder.maps,
        decoder_cached_maps=decoder.cached_maps,
        decodes_all_frames=decoder.holds_all_frames,
    )


def find_work(model: Model, dit: Component, kernel: str | None) -> Work | None:
    """`kernel` is the option."""
    known = blocks(dit.module)
    linears = [weight for weight in model.linear_weights(dit) if block_of(weight.path, known)]
    main = [weight for weight in linears if weight.layer not in dit.traits.side_layers]
    if not main:
        return None
    counts: dict[Format | None, list[int]] = {}
    for weight in linears:
        rows, columns = weight.matrix
        for format, count in weight.format.segments(rows) if weight.format else [(None, rows)]:
            counts.setdefault(format, [0, 0])[weight.layer in dit.traits.side_layers] += count * columns
    dtype = str(main[0].like.dtype).removeprefix("torch.")
    layers = [Layers(own, side, dtype, _costs(model, format, kernel)) for format, (own, side) in counts.items()]
    if any(weight.like.dim() > 3 and block_of(weight.path, known) for weight in dit.weights):
        return Work(layers, attention_width=None)
    widths = {block_of(w.path, known): min(w.like.shape[-2:]) for w in sorted(main, key=lambda w: w.like.numel())}
    return Work(layers, sum(widths.values()))


def _costs(model: Model, format: Format | None, choice: str | None) -> list[KernelCost]:
    if format is None or format.needs_whole_layer:
        return []
    return [
        KernelCost(kernel.name, kernel.arithmetic, kernel.decode_traffic, kernel.cards.oldest, kernel.cards.gone_from)
        for kernel in candidates(format, choice, model.in_vllm)
        if not kernel.needs_one_scale  # other layers of the format may not have that
    ]
