import argparse
import os
from pathlib import Path

from lowvram_init.cli import backend
from lowvram_init.cli.commands.target import Target
from lowvram_init.errors import OptionError
from lowvram_init.loading import cache, export, staging_folder
from lowvram_init.model.model import Model
from lowvram_init.planning.options import Options
from lowvram_init.planning.selection import is_exported
from lowvram_init.system.sizes import mib


def _refuse_what_it_would_lose(model: Model) -> None:
    if model.added:
        raise OptionError(
            f"The base model has no {model.added[0]}, so its export cannot hold one. Export that by itself."
        )
    for tensor in (tensor for checkpoint in model.checkpoints.values() for tensor in checkpoint.values()):
        if tensor.is_quantized and tensor.all_deltas():
            raise OptionError(
                f"{tensor.path} is quantized already, so a LoRA stays beside its weights, which an export cannot "
                "hold. Leave --lora out, and give it when you load the export."
            )


def _merged(options: Options) -> dict[str, list[str]]:
    """For `verify`: the flags that make the same model from the original."""

    def anywhere(source: str) -> str:
        path = os.path.abspath(os.path.expanduser(source))
        return path if os.path.lexists(path) else source

    components = [f"{name}={anywhere(source)}" for name, sources in options.components.items() for source in sources]
    loras = [f"{anywhere(lora.path)}:{lora.scale:.9f}" for lora in options.loras]
    return {key: flags for key, flags in (("components", components), ("loras", loras)) if flags}


def run(args: argparse.Namespace) -> tuple[str, int]:
    target, out = Target(args), Path(os.path.realpath(os.path.expanduser(args.out)))
    if not (target.options.quantization or target.options.components or target.options.loras):
        raise OptionError("An export holds quantized weights. Add --quantization, as in --quantization int8.")
    export.refuse_inside_model(target.repository, out)
    export.refuse_foreign_folder(out)
    with backend.prepared(target) as (_, loader, planned):
        if not cache.can_hold(planned.model) and all(map(is_exported, planned.model.components)):
            raise OptionError(f"{args.model} is an export already. Copy the folder, or export the original.")
        is_changed = target.options.components or target.options.loras
        if not is_changed and not any(weight.format for weight in planned.model.weights()):
            raise OptionError(
                f"auto quantizes nothing of {args.model} here, so there is nothing to export. Name a format."
            )
        _refuse_what_it_would_lose(planned.model)
        with staging_folder.locked(out):
            export.refuse_foreign_folder(out)
            size = export.write_export(planned.model, out, loader.runtime.device, _merged(target.options))
    return f"Wrote {mib(size)} to {out}", 0
