"""Tell apart the two orders that the rows of a `qkv_proj` have under one name and shape.

ComfyUI's files are stacked: all of q, then k, then v. The release is interleaved: q, k and v within each head.
Quantized files exist in both orders.
"""

import enum
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.stored import Rows, StoredTensor
from lowvram_init.checkpoint.suffixes import is_safetensors
from lowvram_init.errors import CheckpointError

_MOST_LAYERS = 16
_MOST_SAMPLES = 19  # Each is one read in a layer, and the file may be on the Hub.
_ROWS_OF_A_HEAD = 16
_DECISIVE = 35  # Chance puts the wrong order's score this far ahead in under one of 10^6 files.
_ALIKE = 0.8  # A fine-tuned or quantized row has at least this cosine with its original, and another row has none.


class RowOrder(enum.Enum):
    """The values are diffusers' words."""

    STACKED = "stacked"
    INTERLEAVED = "interleaved"


def stated_order(file: WeightFile) -> RowOrder | None:
    """From the file's name, or from the key that vLLM-Omni's own LoRAs have in their headers."""
    if found := re.search(r"qkv[-_](stacked|interleaved)", file.path.name.lower()):
        return RowOrder(found[1])
    metadata = parse_header(file).metadata if is_safetensors(file.path.name) else {}
    words = {"grouped": RowOrder.INTERLEAVED} | {order.value: order for order in RowOrder}
    return words.get(str(metadata.get("qkv_layout")))


def unknown_order(path: Path, hint: str) -> CheckpointError:
    return CheckpointError(
        f"{path}: nothing shows the order of the rows of its qkv_proj layers, and the wrong one gives another video. "
        f"{hint} Say which it is: put qkv_stacked or qkv_interleaved in the name of the file, or of a link to it."
    )


def order_by_magnitudes(weights: Sequence[StoredTensor], head: int) -> RowOrder | None:
    """Training gives q, k and v different magnitudes, while the heads are in no order.

    So the magnitudes follow the grouping that the true order makes, and the other grouping explains no more of them
    than chance does. Untrained weights follow neither. No two samples are neighbours, since those may share a head.
    """
    scores = dict.fromkeys(RowOrder, 0.0)
    for weight in weights[:: max(1, len(weights) // _MOST_LAYERS)][:_MOST_LAYERS]:
        heads = weight.shape[0] // (3 * head)
        triples = range(0, heads, math.ceil(heads / _MOST_SAMPLES))
        runs = torch.tensor([3 * triple + number % 3 for number, triple in enumerate(triples)])
        rows = [weight.read_rows(run * head, min(head, _ROWS_OF_A_HEAD)) for run in runs.tolist()]
        magnitudes = torch.stack([own.double().norm() for own in rows]).log()
        scores[RowOrder.STACKED] += _score(magnitudes, runs // heads)
        scores[RowOrder.INTERLEAVED] += _score(magnitudes, runs % 3)
        worse, better = sorted(RowOrder, key=scores.__getitem__)
        if scores[better] > scores[worse] + _DECISIVE:
            return better
    return None


def _score(values: Tensor, groups: Tensor) -> float:
    """Minus the logarithm of the p-value that an analysis of variance gives these three groups."""
    total = (values - values.mean()).square().sum()
    within = sum((values[groups == group] - values[groups == group].mean()).square().sum() for group in range(3))
    score = float((len(values) - 3) / 2 * (total / within).log())
    return score if math.isfinite(score) else 0


def order_by_likeness(weight: StoredTensor, queries: StoredTensor, head: int) -> RowOrder | None:
    """`queries` is the same layer's q in the base model. The two orders put its second head in different rows."""
    original = queries.read_rows(head, 1).float()
    for order, row in ((RowOrder.STACKED, head), (RowOrder.INTERLEAVED, 3 * head)):
        if torch.cosine_similarity(weight.read_rows(row, 1).float(), original) > _ALIKE:
            return order
    return None


def thirds(tensor: StoredTensor, head: int) -> list[list[Rows]]:
    """The runs of q, of k and of v in an interleaved tensor."""
    starts = range(0, tensor.shape[0], 3 * head)
    return [[Rows(tensor, start + part * head, head) for start in starts] for part in range(3)]


def as_stacked(tensor: StoredTensor, head: int) -> StoredTensor:
    """An interleaved tensor's rows in the other order. Nothing is read, and a quantized tensor keeps its format."""
    return StoredTensor.joined(tensor.name, [run for third in thirds(tensor, head) for run in third]).as_one()
