"""Build one layer of each stored format for NVIDIA cards, with no GPU, and count its launches.

The layer is compiled with each weight-only kernel and each default one that the card would try before the reference.
The exit status is 1 if a layer fails to build, or takes more than three launches beside its matmul.
"""

import argparse
import sys

import rig  # noqa: F401 - it puts the rig's modules on the path
import torch
from absent_card import AbsentCard, for_each_card
from stored_formats import STORED_FORMATS

from lowvram_init.quant.choice import candidates
from lowvram_init.quant.kernels import Kernel

ROWS, COLUMNS, TOKENS = 1024, 16384, 4096
MOST = 3


def builds(card: AbsentCard, kernel: Kernel) -> bool:
    with card.tensors:
        x = torch.empty(1, TOKENS, COLUMNS, dtype=torch.bfloat16, device="cuda")
        specs = kernel.format.tensors(ROWS, COLUMNS)
        tensors = [torch.nn.Parameter(torch.empty(s.shape, dtype=s.dtype, device="cuda"), False) for s in specs]
    layer = torch.nn.Module()
    layer.kernel, layer.tensors = kernel, torch.nn.ParameterList(tensors)
    faults = [built.fault for built in card.build(_forward, layer, x) if built.fault]
    beside = len(card.launches) - 1
    names = ", ".join(name.partition("_fused")[0] for name in card.launches)
    is_sound = not faults and 0 <= beside <= MOST
    label = f"sm_{card.capability[0]}{card.capability[1]} {kernel.format.name} {kernel.name}"
    print(f"{'ok  ' if is_sound else 'FAIL'}  {label}: {beside} beside the matmul ({names})", *faults, flush=True)
    return is_sound


def _forward(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return layer.kernel.run(x, list(layer.tensors), None)


def build_for(sm: int, names: list[str]) -> None:
    """The whole of one child process."""
    import comfy_kitchen  # noqa: F401 - it must not find the card that is not there

    card = AbsentCard(sm)
    kernels = [kernel for name in names for kernel in candidates(STORED_FORMATS[name])]
    kernels = [k for k in kernels if k.cards.include(card.capability) and (k.compiled or k.name == "comfy-kitchen")]
    verdicts = [builds(card, kernel) for kernel in kernels]
    sys.exit(int(not all(verdicts)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"default: all of {', '.join(STORED_FORMATS)}")
    parser.add_argument("--sm", type=int, nargs="+", default=[86, 120], help="capabilities, without the dot")
    args = parser.parse_args()
    return for_each_card(build_for, args.sm, args.formats or [*STORED_FORMATS])


if __name__ == "__main__":
    sys.exit(main())
