"""What an integration knows of a component's activations, and its weights' shapes do not show."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tensors:
    """How many tensors are alive at a peak. One in float32 counts twice."""

    states: float  # the size of the hidden state
    wides: float = 0  # the size of the widest input of a block's layers


@dataclass(frozen=True)
class Geometry:
    """A VAE's latent in pixels and frames, or a denoiser's patch in latents. Zero is unknown."""

    side: int = 0
    frames: float = 0
    channels: int = 0
    is_video: bool = False  # of a denoiser


@dataclass(frozen=True)
class BlockTokens:
    """Where the tokens are in a block's call, for running it on a few at a time.

    The block must look across tokens nowhere but in the kernels of the two attention layers that are named here.
    """

    axes: Mapping[str, int]  # The tokens' axis in each argument that may have one. The hidden state comes first.
    attention: str  # the name of its self-attention
    other_attention: str | None = None  # in which another stream attends to the tokens, which never see the result
    pair_masks: tuple[str, ...] = ()  # A call with one of these arguments runs whole.
    # For an argument with a wide row for each token, the denoiser's layer that makes it from the tokens' timesteps.
    modulations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DenoiserTraits:
    """The defaults are the cautious end of the transformers that were measured."""

    held: float = 3  # hidden states that are alive between blocks
    attention: Tensors = Tensors(13, 1)  # what a block adds outside its feed-forward layers
    feed_forward: Tensors = Tensors(6, 4)  # and inside them
    width: int = 0  # the bytes of one token's hidden state, where the linear layers do not show it
    batches_guidance: bool = True  # both branches run in one pass
    caches_prefix: bool = False  # it keeps the keys and values of the prompt and the references
    cache_outlives_steps: bool = False  # its pipeline still holds them in the decode
    encoded_tokens: int = 512  # the length of a prompt, as its pipeline gives it to the encoders
    joined_tokens: int = 512  # and what of it runs through the blocks beside the image
    encoder_caches: bool = True  # its pipeline lets a language model keep its keys and values
    modulation: float = 0  # hidden states' worth of rows that it makes of each token's own timestep
    gathered: float = 4  # and of the query, key, value and output of its self-attention
    block_tokens: Mapping[str, BlockTokens] = field(default_factory=dict)  # by the name of a block's class
    stacked_copies: float = 0  # Its pipeline stacks all the encoder's hidden states, and holds so many copies at once.
    guided_rows: int = 2  # the branches in its batch, where it batches them
    is_usually_guided: bool = True  # where it batches them
    usual_size: tuple[int, int, int] | None = None  # the width, height and frames of a video


@dataclass(frozen=True)
class EncoderTraits:
    """The defaults suit a plain transformer. Sizes are in bytes."""

    keeps_layers: bool = True  # pipelines ask it for the hidden states of every layer
    most_tokens: int | None = None
    cached_token: int = 0  # one token's keys and values, in all layers
    image_token: int = 0  # what a vision tower keeps for each token that it gives
    bias_pair: int = 0  # a position bias that all layers share, for each pair of tokens
    score_pair: int = 0  # the peak of an attention that is not fused, for each pair


@dataclass(frozen=True)
class DecoderTraits:
    """A VAE decoder's peak, in tensors the size of its last feature map."""

    pixel: int = 0  # the bytes of one pixel in that map
    maps: float = 14  # for each frame that it decodes at once
    cached_maps: float = 0  # for each frame that its causal convolutions remember
    holds_all_frames: bool = False  # Otherwise it decodes one latent frame at a time.


# The block's normed input, the query, key and value, the normed query and key, and a norm's float32 temporaries.
PLAIN_ATTENTION = Tensors(11)
# The last upsampler's output is two maps wide, and so is its convolution's. A workspace holds both again.
PLAIN_DECODER = DecoderTraits(maps=9.5)
# Each causal convolution remembers its input, and pads a copy of it in time.
CAUSAL_DECODER = DecoderTraits(maps=8.5, cached_maps=12.5)


@dataclass(frozen=True)
class ActivationTraits:
    """Only the part for the component's role is read."""

    denoiser: DenoiserTraits = DenoiserTraits()
    encoder: EncoderTraits = EncoderTraits()
    decoder: DecoderTraits = DecoderTraits()
    geometry: Geometry = Geometry()
