"""Load every DiT and ControlNet class of diffusers, and many of transformers, at a tiny size on the software card.

    python benchmarks/sweep_classes.py [PART_OF_A_NAME ...] [--trace]

Unquantized, a model's tensors and outputs must equal `from_pretrained`'s bit for bit, resident and streamed. In int8,
its outputs must be close, or the load must be refused. A class that the stock library cannot run with the inputs of
sweep_models.py is compared by its tensors alone, and counts as "not run".
"""

import argparse
import gc
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("SOFTCARD_MIB", "1000")
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "softcard-build")))
os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
warnings.simplefilter("ignore")

import rig  # noqa: E402, F401
import softcard  # noqa: E402
import torch  # noqa: E402

softcard.install()

from diffusers import DiffusionPipeline  # noqa: E402
from sweep_models import Case, cases  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from lowvram_init import LowVramError, load, load_pipeline  # noqa: E402
from lowvram_init.errors import first_line  # noqa: E402
from lowvram_init.model.lazy_head import LazyHead  # noqa: E402
from lowvram_init.quant.linear import QuantizedLayer  # noqa: E402

CARD, DTYPE = "softcard", torch.bfloat16
CLOSE = 0.05  # the relative error allowed to int8

_histc = torch.histc  # Experts count their tokens in integers, which CUDA takes and the software card does not.
torch.histc = lambda values, **options: _histc(values.float(), **options).to(values.dtype)


class OneModel(DiffusionPipeline):
    """Only pipelines are streamed."""

    def __init__(self, model: nn.Module) -> None:
        self.register_modules(model=model)

    def __call__(self) -> None:
        pass


def save(case: Case, folder: Path) -> type:
    torch.manual_seed(0)
    model = case.build()
    for parameter in model.parameters():  # a layer that starts at zero would hide all before it
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder / "model")
    entry = [type(model).__module__.partition(".")[0], type(model).__name__]
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "DiffusionPipeline", "model": entry}))
    return type(model)


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "sample"):
        value = value.sample
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value.cpu()] if isinstance(value, Tensor) else []


def run(case: Case, model: nn.Module) -> list[Tensor]:
    torch.manual_seed(1)
    inputs = tree_map_only(Tensor, lambda tensor: tensor.to(CARD), case.inputs())
    with torch.no_grad():
        return tensors_in(case.wrap(model)(**inputs))


def same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu())


def compare_tensors(ours: nn.Module, stock: nn.Module) -> None:
    found, wanted = (dict([*model.named_parameters(), *model.named_buffers()]) for model in (ours, stock))
    if isinstance(getattr(ours, "lm_head", None), LazyHead):  # a pipeline leaves it on disk; the logits vouch for it
        found, wanted = ({k: v for k, v in each.items() if not k.startswith("lm_head.")} for each in (found, wanted))
    assert found.keys() == wanted.keys(), f"only one has {min(found.keys() ^ wanted.keys())}"
    for name, tensor in wanted.items():
        assert same(found[name], tensor), f"{name} differs ({found[name].dtype}, stock {tensor.dtype})"


def relative_error(found: list[Tensor], wanted: list[Tensor]) -> float:
    pairs = [(a.float(), b.float()) for a, b in zip(found, wanted, strict=True) if b.is_floating_point() and b.any()]
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def check(case: Case, folder: Path, stock: nn.Module, wanted: list[Tensor], form: str | None, streamed: bool) -> str:
    """One load. `wanted` is empty where the stock model did not run."""
    options: dict[str, Any] = {"quantization": form, "device": CARD, "dtype": DTYPE}
    try:
        if streamed:
            pipeline = load_pipeline(folder, pipeline_class=OneModel, size="64x64", **options)
        else:
            model = load(folder / "model", **options)
    except LowVramError as error:
        if form is None:
            raise
        return f"refused ({first_line(error)[:70]})"
    if streamed:
        model, residency = pipeline.model, pipeline._lowvram.requests.residency
        residency.offload(2**60)
        assert all(group.offloaded for group in residency.groups), "some blocks stayed on the card"
        count = f"{len(residency.groups)} groups"
    else:
        count = f"{sum(isinstance(layer, QuantizedLayer) for layer in model.modules())} layers" if form else ""
    found = run(case, model) if wanted else []
    if form is None:
        compare_tensors(model, stock)
        assert len(found) == len(wanted) and all(map(same, found, wanted)), "the outputs differ"
    elif wanted:
        error = relative_error(found, wanted)
        assert error < CLOSE, f"the outputs are off by {error:.3f}"
        return f"{count} {error:.3f}"
    return count


def sweep(case: Case, folder: Path, trace: bool) -> tuple[str, str]:
    """The verdict and its details."""

    def told(error: Exception) -> str:
        if trace:
            traceback.print_exception(error, limit=-4)
        return first_line(error)[:160]

    try:
        stock = save(case, folder).from_pretrained(folder / "model", torch_dtype=DTYPE).to(CARD)
    except Exception as error:
        return "FAILED", f"the stock library cannot build it: {told(error)}"
    verdict, details = "passed", []
    try:
        wanted = run(case, stock)
        assert any(t.any() for t in wanted) and all(t.isfinite().all() for t in wanted), "no usable output"
    except Exception as error:
        verdict, details, wanted = "not run", [f"tensors only, since stock gives {told(error)}"], []
    for form, streamed in ((None, False), (None, True), ("int8", False), ("int8", True)):
        label = f"{form or 'bf16'} {'streamed' if streamed else 'resident'}"
        try:
            if found := check(case, folder, stock, wanted, form, streamed):
                details.append(f"{label}: {found}")
        except Exception as error:
            verdict = "FAILED"
            details.append(f"{label}: {told(error)}")
        gc.collect()
    return verdict, "; ".join(details)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the classes whose names contain one of these")
    parser.add_argument("--trace", action="store_true", help="print tracebacks")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)
    chosen = [case for case in cases() if any(part in case.name for part in arguments.names or [""])]
    if not chosen:
        parser.error("no class has such a name")
    totals: dict[str, Counter[str]] = {}
    for case in chosen:
        gc.freeze()  # or each collection walks all that the libraries have imported
        with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
            verdict, details = sweep(case, Path(folder), arguments.trace)
        totals.setdefault(case.library, Counter())[verdict] += 1
        print(f"{verdict:8}{case.name:42}{details}", flush=True)
    for library, counts in totals.items():
        print(f"{library}: {counts['passed']} passed, {counts['not run']} not run, {counts['FAILED']} failed")
    return int(any(counts["FAILED"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
