"""A file of weights that was given as the whole model: say which command would load it."""

import json
import os
import shlex
from collections.abc import Collection
from pathlib import Path

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.foreign import foreign_file
from lowvram_init.checkpoint.locating import locate
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.suffixes import is_weight_file
from lowvram_init.errors import CheckpointError
from lowvram_init.integrations import families


def open_model(model: str | os.PathLike[str], revision: str | None = None) -> Repository:
    name = os.fspath(model)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if is_weight_file(name) and not os.path.isdir(path):
        from lowvram_init.checkpoint.sources import open_checkpoint  # only here, since it imports torch

        source = str(path) if os.path.lexists(path) else name
        raise CheckpointError(_advice(source, open_checkpoint(locate(source))))
    is_other_file = os.path.isfile(path) and path.suffix != ".json"
    if is_other_file and (foreign := foreign_file(WeightFile(path, path.stat().st_size).read(0, 64))):
        raise CheckpointError(f"{path} {foreign}")
    return Repository(model, revision)


def _advice(source: str, names: Collection[str]) -> str:
    family = families.recognise(names)
    base = next((own.repository for own in family.bases if None not in own.shapes.values()), None) if family else None
    is_encoder = any(sign in name for name in names for sign in ("token_embd", "embed_tokens", "encoder.block."))
    is_vae = any(name.startswith("decoder.") for name in names)
    guesses = {"transformer": base, "text_encoder": is_encoder, "vae": is_vae}
    component = next((name for name, found in guesses.items() if found), "transformer")
    options = json.dumps({"lowvram": {"components": {component: source}}})
    serve = ["vllm", "serve", base or "BASE", "--omni", "--load-format", "lowvram", "--additional-config", options]
    return (
        f"{source} is a single file of weights, with no configs. Name its base model, and the file as a component:\n"
        f"  {shlex.join(serve)}\n"
        f"The commands take {shlex.join(['--component', f'{component}={source}'])}, and Python takes components=."
    )
