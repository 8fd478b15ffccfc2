"""Attention on a card that has no fused kernel for bfloat16. The software card is given an RTX 20's capability."""

import pytest
import torch
import torch.nn.functional as F
from checkpoints import relative_error
from engines import engine, paint_pipeline
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right

from lowvram_init import load_pipeline
from lowvram_init.cli.probes.images import psnr
from lowvram_init.integrations import attention
from lowvram_init.integrations.attention import fused_attention
from lowvram_init.system import device as devices
from lowvram_init.system.sizes import MIB

STOCK = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.bfloat16).min


def give_capability(monkeypatch, capability=(7, 5)):
    """Gives the dtype of each call that reaches PyTorch, or "unfused" where its rules for capability 7.5 refuse it."""
    calls = []

    def kernel(query, key, value, mask=None, *args, **kwargs):
        tensors = [query, key, value] + ([] if mask is None else [mask])
        is_fused = (
            query.dtype in (torch.float16, torch.float32)
            and (query.dtype == torch.float32 or query.shape[-1] % 8 == 0)
            and query.shape[:2] == key.shape[:2]
            and all(tensor.dim() == 4 and tensor.stride(-1) == 1 for tensor in tensors)
            and (mask is None or mask.dtype in (torch.bool, query.dtype))
        )
        calls.append(query.dtype if is_fused else "unfused")
        return STOCK(query, key, value, mask, *args, **kwargs)

    monkeypatch.setattr(devices, "capability", lambda device: capability)
    monkeypatch.setattr(attention, "_stock", kernel)
    return calls


def normal(*shape):
    return torch.randn(shape).bfloat16()


def hiding(rows):
    """The last keys are hidden from all queries, and all keys from the last query."""
    mask = torch.zeros(2, 1, rows, 24, dtype=torch.bfloat16)
    mask[..., 16:] = LOWEST
    mask[:, :, 1:][:, :, -1:] = LOWEST
    return mask


# How a call differs from the plain one, and the dtype that it should run in.
CALLS = {
    "plain": (lambda q, k, v: {}, torch.float16),
    "causal and scaled": (lambda q, k, v: {"is_causal": True, "scale": 0.5}, torch.float16),
    "shared keys": (lambda q, k, v: {"key": k[:, :2], "value": v[:, :2], "enable_gqa": True}, torch.float16),
    "boolean mask": (lambda q, k, v: {"attn_mask": torch.rand(20, 24) < 0.7}, torch.float16),
    "huge query": (lambda q, k, v: {"query": q * 1e6, "key": k * 1e-6}, torch.float32),
    "huge key": (lambda q, k, v: {"query": q * 1e-6, "key": k * 1e6}, torch.float32),
    "huge value": (lambda q, k, v: {"value": v * 1e6}, torch.float32),
    "one faint head": (lambda q, k, v: {"value": torch.cat([v[:, :5], v[:, 5:] * 1e-8], 1)}, torch.float32),
    "odd width": (lambda q, k, v: {"query": q[..., :12], "key": k[..., :12]}, torch.float32),
    "lowest mask": (lambda q, k, v: {"attn_mask": hiding(20)}, torch.float32),
    "lowest mask over huge scores": (
        lambda q, k, v: {"attn_mask": hiding(1), "query": q * 200, "key": k * 200, "scale": 1.0},
        torch.float32,
    ),
    "bias for each head": (lambda q, k, v: {"attn_mask": normal(20, 24, 6).permute(2, 0, 1)}, torch.float32),
}


@pytest.mark.parametrize("copy_bytes", [1000, 25000, 32 * MIB])
@pytest.mark.parametrize("name", CALLS)
def test_each_head_is_exact_to_the_rounding_of_bfloat16(name, copy_bytes, card, monkeypatch):
    calls = give_capability(monkeypatch)
    monkeypatch.setattr(attention, "_COPY_BYTES", copy_bytes)
    torch.manual_seed(0)
    plain = {"query": normal(2, 20, 6, 16).transpose(1, 2), "key": normal(2, 6, 24, 16), "value": normal(2, 6, 24, 16)}
    change, dtype = CALLS[name]
    call = plain | change(*plain.values())
    tensors = {name: value for name, value in call.items() if isinstance(value, torch.Tensor)}
    expected = STOCK(**call | {name: t.double() for name, t in tensors.items() if t.is_floating_point()})
    with fused_attention(card):
        found = F.scaled_dot_product_attention(**call | {name: t.to(card) for name, t in tensors.items()}).cpu()
    assert set(calls) == {dtype}
    assert found.dtype == torch.bfloat16
    assert max(relative_error(found[:, head], expected[:, head]) for head in range(6)) < 2**-8


def test_nan_is_not_hidden_and_autocast_keeps_its_meaning(card, monkeypatch):
    calls = give_capability(monkeypatch)
    q, k, v = (normal(1, 2, 8, 16).to(card) for _ in range(3))
    with fused_attention(card):
        assert F.scaled_dot_product_attention(q, k, v * torch.nan).isnan().all()
        expected = F.scaled_dot_product_attention(q, k, v)
        with torch.autocast(card.type, torch.bfloat16):
            assert torch.equal(F.scaled_dot_product_attention(q.float(), k.float(), v), expected)
    assert calls == [torch.float32, torch.float16, torch.float16]


def test_pytorchs_causal_bias_keeps_its_meaning(card, monkeypatch):
    monkeypatch.setattr(devices, "capability", lambda device: (7, 5))
    q, k, v = (normal(1, 2, tokens, 16) for tokens in (8, 12, 12))
    expected = STOCK(q, k, v, torch.ones(8, 12, dtype=torch.bool).tril(4))
    with fused_attention(card):
        assert torch.equal(F.scaled_dot_product_attention(q, k, v, causal_lower_right(8, 12)), expected)


@pytest.mark.parametrize("mask_rows", [None, 1, 1024])
def test_the_copies_are_bounded(mask_rows, card, clean_card, monkeypatch):
    give_capability(monkeypatch)
    monkeypatch.setattr(attention, "_COPY_BYTES", MIB // 2)
    q = normal(1, 16, 1024, 32).to(card)
    mask = mask_rows and normal(1, 1, mask_rows, 1024).to(card).expand(1, 16, 1024, 1024)
    held = torch.accelerator.memory_allocated()
    with fused_attention(card):
        output = F.scaled_dot_product_attention(q, q, q, mask)
    assert torch.accelerator.max_memory_allocated() - held <= output.nbytes + MIB


@pytest.mark.long
def test_a_compiled_block_stays_one_graph(card, monkeypatch):
    calls, counter = give_capability(monkeypatch), CompileCounterWithBackend("aot_eager")

    def block(x):
        return F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2)

    compiled, x = torch.compile(block, backend=counter, fullgraph=True, dynamic=True), normal(2, 3, 20, 16).to(card)
    compilations = []  # Dynamo may start one graph twice, to fix its floats
    for values in (x, x * 1e6):
        with fused_attention(card):
            assert torch.equal(compiled(values), block(values))
        compilations.append(counter.frame_count)
    assert calls == [torch.float16] * 2 + [torch.float32] * 2
    assert compilations[0] == compilations[1] > 0


@pytest.mark.long
def test_a_pipelines_requests_are_fused_and_newer_cards_are_left_alone(flux, monkeypatch):
    pipeline = load_pipeline(flux)
    calls = give_capability(monkeypatch, (8, 6))
    expected = torch.tensor(list(paint_pipeline(pipeline))).float()
    assert calls == []
    calls = give_capability(monkeypatch)
    found = torch.tensor(list(paint_pipeline(pipeline))).float()
    assert torch.float16 in calls and "unfused" not in calls
    assert (found - expected).abs().mean() < 1
    assert F.scaled_dot_product_attention is STOCK


@pytest.mark.slow
def test_the_servers_requests_are_fused(tiny, monkeypatch):
    with engine(tiny) as running:
        expected = running.paint(64)
        calls = give_capability(monkeypatch)
        blocks = running.runner.pipeline.transformer.transformer_blocks
        blocks[0].register_forward_pre_hook(lambda *args: calls.append("block"))
        found = running.paint(64)
    assert calls[calls.index("block") + 1] == torch.float16
    assert "unfused" not in calls
    assert psnr(expected, found) > 40
