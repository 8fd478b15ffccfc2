"""What an integration knows of a component's activations, and its weights' shapes do not show."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tensors:
    """How many tensors are alive at a peak. One in float32 counts twice."""

    states: float  # the size of the hidden state
    wides: float = 0  # the size of the widest input of a block's layers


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
