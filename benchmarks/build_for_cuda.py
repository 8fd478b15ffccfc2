"""Build Qwen-Image-2.1's full-size block for NVIDIA cards, with no GPU. The exit status is 1 if anything fails.

The block is vLLM-Omni's, compiled as the server compiles it, with the kernel that each card would try first. This shows
that Inductor's Triton kernels build. It runs none of them, and libraries such as CUTLASS stay opaque calls. Each card
takes two or three minutes.
"""

import argparse
import sys
import traceback
from typing import Any

import rig
import torch
from absent_card import AbsentCard, for_each_card
from torch import Tensor, nn

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.integrations.omni import in_process
from lowvram_init.quant.choice import candidates
from lowvram_init.quant.formats import FORMATS
from lowvram_init.quant.kernels.base import Kernel
from lowvram_init.quant.linear import QuantizedParameter

IMAGE_TOKENS, PROMPT_TOKENS = 4096, 77  # a 1024x1024 request


def default_kernels(capability: tuple[int, int]) -> list[Kernel]:
    """For each format, the first choice in the server and the first in `load_pipeline`, which has none of vLLM's."""
    kernels = []
    for format in FORMATS.values():
        for in_vllm in (True, False):
            here = [kernel for kernel in candidates(format, None, in_vllm) if kernel.cards.include(capability)]
            kernels.append(next(kernel for kernel in here if not kernel.needs_one_scale))
    return list(dict.fromkeys(kernels))


def on_card(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def put_on_card(block: nn.Module, kernel: Kernel) -> None:
    """Give the block the parameters that a load would leave it with."""
    from lowvram_init.integrations.omni.linears import VllmLinears

    linears = VllmLinears()
    for module in block.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(on_card(*parameter.shape), requires_grad=False))
        if linears.is_linear(module):
            like, specs = module.weight, kernel.format.tensors(*module.weight.shape)
            for spec in specs:
                setattr(module, spec.name, nn.Parameter(on_card(*spec.shape, dtype=spec.dtype), requires_grad=False))
            linears.use_kernel(module, QuantizedParameter(kernel, tuple(spec.name for spec in specs), like))


def step_arguments(block: nn.Module, first: bool) -> dict[str, Any]:
    """The first step takes the prompt too, and caches its keys and values for the later ones."""
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    heads, head_width = block.attn.num_heads, block.attn.head_dim
    tokens = IMAGE_TOKENS + PROMPT_TOKENS if first else IMAGE_TOKENS
    arguments = {
        "hidden_states": on_card(1, tokens, heads * head_width),
        "modulation": on_card(2, 4 * heads * head_width),
        "freqs": on_card(tokens, head_width // 2, dtype=torch.complex64),
        "target_token_mask": on_card(tokens, dtype=torch.bool),
    }
    if first:
        mask = AttentionMetadata(attn_mask=on_card(1, 1, tokens, tokens, dtype=torch.bool))
        return arguments | {"attn_metadata": mask, "kv_cache": {}, "cache_write_len": PROMPT_TOKENS}
    cached = {name: on_card(1, PROMPT_TOKENS, heads, head_width) for name in ("key", "value")}
    return arguments | {"kv_cache": {"cond": cached}}


def builds(card: AbsentCard, block: nn.Module, kernel: Kernel, first: bool) -> bool:
    major, minor = card.capability
    label = f"sm_{major}{minor} {kernel.format.name} {kernel.name}, {'first step' if first else 'later steps'}"
    with card.tensors:
        put_on_card(block, kernel)
        arguments = step_arguments(block, first)
    try:
        built = card.build(block.forward, **arguments)
    except Exception:  # the other kernels are still worth building
        traceback.print_exc()
        built = []
    faults = [f"{found.name}: {found.fault}" for found in built if found.fault] if built else ["no kernel came out"]
    verdict = f"FAIL  {label}: {'; '.join(faults)}" if faults else f"ok    {label}: {len(built)} Triton kernels"
    print(verdict, flush=True)
    return not faults


def build_for(sm: int, repository: Repository) -> None:
    """The whole of one child process."""
    with in_process.open_worker(repository, dtype=torch.bfloat16, quantization_config="int8") as worker:
        pipeline, _, _ = in_process.prepare(worker, plan_only=True)
    block = pipeline.transformer.transformer_blocks[0]
    attention = block.attn.attn.attention
    attention.forward = attention.forward_cuda  # it would ask the platform, and there is none
    card = AbsentCard(sm)
    kernels = default_kernels(card.capability)
    verdicts = [builds(card, block, kernel, first) for kernel in kernels for first in (True, False)]
    sys.exit(int(not all(verdicts)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=[86, 89, 120], help="capabilities, without the dot")
    return for_each_card(build_for, parser.parse_args().sm, Repository(rig.full_size("qwen-image-2.1")))


if __name__ == "__main__":
    sys.exit(main())
