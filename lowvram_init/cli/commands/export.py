import argparse
import os
from pathlib import Path

from lowvram_init.cli.commands.target import Target
from lowvram_init.errors import OptionError
from lowvram_init.loading import cache, export
from lowvram_init.planning.selection import is_exported
from lowvram_init.system.sizes import mib


def run(args: argparse.Namespace) -> tuple[str, int]:
    target, out = Target(args), Path(os.path.realpath(os.path.expanduser(args.out)))
    if not (target.options.quantization or target.options.components):
        raise OptionError("An export holds quantized weights. Add --quantization int8 or --quantization fp8.")
    export.refuse_inside_model(target.repository, out)
    export.refuse_foreign_folder(out)
    with target.prepared() as (_, loader, planned):
        if not cache.can_hold(planned.model) and all(map(is_exported, planned.model.components)):
            raise OptionError(f"{args.model} is an export already. Copy the folder, or export the original.")
        with export.locked(out):
            export.refuse_foreign_folder(out)
            size = export.write_export(planned.model, out, loader.runtime.device)
    return f"Wrote {mib(size)} to {out}", 0
