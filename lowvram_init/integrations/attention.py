"""Fused attention for bfloat16 models on cards before capability 8.0, such as the RTX 20 series.

PyTorch's only fused kernel there takes float16 and float32. Given bfloat16, it falls back to plain matmuls, which hold
two tensors of tokens x tokens for every head. So we hand the kernel copies of a few heads at a time. They are float16,
which the tensor cores take, where the values have been seen to fit it, and float32 otherwise.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram_init.system import device as devices
from lowvram_init.system.patching import patched
from lowvram_init.system.sizes import MIB

_FUSED_BFLOAT16_FROM = (8, 0)
_COPY_BYTES = 32 * MIB  # for the heads that run together, and again for their mask
_HALF_ALIGNMENT = 8  # the float16 kernel takes only heads whose width is a multiple of this
# float16 holds a bfloat16 exactly from 2**-17 to under 2**16, and a smaller one to within 2**-25. A score multiplies
# that error by the other operand, so queries and keys get a lower ceiling than values.
_LARGEST_QUERY_OR_KEY = 2.0**10
_LARGEST_VALUE = 2.0**15
_SMALLEST_PEAK_VALUE = 2.0**-8

_stock = F.scaled_dot_product_attention


def fused_attention(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Newer cards are left alone."""
    capability = devices.capability(device)
    if capability is None or capability >= _FUSED_BFLOAT16_FROM:
        return contextlib.nullcontext()
    return patched(F, "scaled_dot_product_attention", _attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and hasattr(attn_mask, "variant"):
        # PyTorch's CausalBias has no values, and knows the function that it serves by this attribute.
        with patched(F, "scaled_dot_product_attention", _stock):
            return _stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if dropout_p or not _needs_copies(query, key, value, enable_gqa):
        return _stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return _by_heads(query.bfloat16(), key.bfloat16(), value.bfloat16(), attn_mask, is_causal, scale)


def _needs_copies(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether this is bfloat16 inference on the card, in shapes that a fused kernel takes."""
    tensors, kind = (query, key, value), query.device.type
    if kind == "cpu" or any(tensor.dim() != 4 or tensor.numel() == 0 for tensor in tensors):
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    if not query.shape[0] == key.shape[0] == value.shape[0] or key.shape[1] != value.shape[1]:
        return False
    if query.shape[1] != key.shape[1] and (not enable_gqa or query.shape[1] % key.shape[1]):
        return False
    if torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind) == torch.bfloat16
    return all(tensor.dtype == torch.bfloat16 for tensor in tensors)


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    """Laid out as the fused kernel's is, so that joining the heads copies nothing."""
    batch, heads, tokens, _ = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)


# An operator of its own, so that a compiled block stays one graph although this reads values.
@torch.library.custom_op("lowvram::attention_by_heads", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _by_heads(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    # An added mask may hold any number, such as bfloat16's lowest, and only float32 keeps the meaning of them all.
    is_added = mask is not None and mask.is_floating_point()
    dtype = torch.float16 if not is_added and _fits_float16(query, key, value) else torch.float32
    output = _empty_output(query, key, value)
    head_bytes = sum(tensor[:, 0].numel() for tensor in (query, key, value, output)) * dtype.itemsize
    queries_per_key = query.shape[1] // key.shape[1]
    with torch.autocast(query.device.type, enabled=False):
        for heads in _runs(query.shape[1], head_bytes):
            keys = _copy_heads(key, heads, queries_per_key, dtype)
            values = _copy_heads(value, heads, queries_per_key, dtype)
            for rows, own_mask in _mask_runs(mask, heads, query.shape[2]):
                queries = _copy(query[:, heads, rows], dtype)
                output[:, heads, rows] = _stock(queries, keys, values, own_mask, is_causal=is_causal, scale=scale)
                del queries, own_mask
            del keys, values
    return output


_by_heads.register_fake(_empty_output)


def _fits_float16(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """This waits for the card once. NaN fits nothing, so it reaches the output through float32."""
    if query.shape[-1] % _HALF_ALIGNMENT or value.shape[-1] % _HALF_ALIGNMENT:
        return False
    queries, keys, values = (torch.linalg.vector_norm(tensor, torch.inf, dim=(2, 3)) for tensor in (query, key, value))
    scores_fit = torch.maximum(queries.amax(), keys.amax()) <= _LARGEST_QUERY_OR_KEY
    values_fit = (values >= _SMALLEST_PEAK_VALUE) & (values <= _LARGEST_VALUE)
    return bool(scores_fit & values_fit.all())


def _runs(count: int, bytes_each: int) -> list[slice]:
    step = max(1, _COPY_BYTES // bytes_each)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernel needs each row to be contiguous."""
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def _copy_heads(tensor: Tensor, heads: slice, queries_per_key: int, dtype: torch.dtype) -> Tensor:
    """One for each of these heads of the query, since the kernel does not share keys between heads."""
    if queries_per_key == 1:
        return _copy(tensor[:, heads], dtype)
    shared = [tensor[:, head // queries_per_key] for head in range(heads.start, heads.stop)]
    return _copy(torch.stack(shared, dim=1), dtype)


def _mask_runs(mask: Tensor | None, heads: slice, tokens: int) -> Iterator[tuple[slice, Tensor | None]]:
    """Runs of queries, each with its part of the mask. Only a mask with a row for each query is split."""
    if mask is None:
        yield slice(None), None
        return
    mask = mask[(None,) * (4 - mask.dim())]
    for axis in range(3):
        if mask.stride(axis) == 0:  # a copy would fill in what was only expanded
            mask = mask.narrow(axis, 0, 1)
    if mask.shape[1] > 1:
        mask = mask[:, heads]
    dtype = torch.float32 if mask.is_floating_point() else mask.dtype
    row_bytes = mask[:, :, 0].numel() * torch.float32.itemsize
    for rows in _runs(tokens, row_bytes) if mask.shape[2] > 1 else [slice(None)]:
        yield rows, _copy(mask[:, :, rows], dtype)
