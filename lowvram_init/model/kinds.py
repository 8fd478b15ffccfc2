"""The kinds of component and of weight group. They need no torch, so neither does a plan from stored sizes."""

import enum


class Role(enum.Enum):
    """When a component runs: a DiT in every step, an encoder once before them, a VAE once after."""

    DIT = "dit"
    ENCODER = "encoder"
    VAE = "vae"
    OTHER = "other"


class Kind(enum.Enum):
    """How a group can leave the card."""

    FIXED = "fixed"  # buffers, and whatever else never leaves it
    NON_BLOCK = "non_block"  # the layers outside the blocks: on the card whenever their component runs
    BLOCK = "block"  # one of a stack of repeated blocks, or a part of one
    LAYER = "layer"  # a large layer of an encoder or a video DiT, outside its blocks
    TABLE = "table"  # an encoder's embedding or a huge linear layer, which is used from the host

    @property
    def streams(self) -> bool:
        """Whether it passes through the prefetcher's buffers."""
        return self in (Kind.BLOCK, Kind.LAYER)


class Granularity(enum.Enum):
    """How far blocks are split. Finer groups need smaller buffers, but a block with hooks inside compiles badly."""

    BLOCKS = enum.auto()
    INNER_BLOCKS = enum.auto()  # as in a UNet, whose blocks hold stacks of their own
    LAYERS = enum.auto()  # a block's attention and feed-forward layers apart
