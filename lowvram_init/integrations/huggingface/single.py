"""One diffusers or transformers model."""

import dataclasses
from pathlib import Path
from typing import Any

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, OptionError
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.conventions import RECOMPUTED, annotated
from lowvram_init.integrations.huggingface.classes import named_class
from lowvram_init.integrations.huggingface.components import open_checkpoints, refuse_unread
from lowvram_init.integrations.huggingface.models import build_deferred, is_transformers_class
from lowvram_init.integrations.huggingface.pipeline_index import MODULAR, STANDARD
from lowvram_init.integrations.libraries import Explained
from lowvram_init.model.assembly import BuildContext, Built, assemble
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.model.kinds import Role
from lowvram_init.model.model import Model
from lowvram_init.planning.options import Options
from lowvram_init.system.dtypes import parse_dtype


def role_of(cls: type) -> Role:
    if is_transformers_class(cls) or cls.__name__.endswith("TextConnectors"):
        return Role.ENCODER
    if any(sign in cls.__name__ for sign in ("Autoencoder", "VQModel", "VAE", "Vocoder", "LatentUpsampler")):
        return Role.VAE
    return Role.DIT  # whatever else has blocks is taken to run in each step, as a ControlNet does


def model_class(checkpoints: CheckpointSet, subfolder: str, variant: str | None, trusted: bool = False) -> Any:
    repository, path = checkpoints.repository, checkpoints.repository.folder / subfolder / "config.json"
    indexes = [path.with_name(name) for name in (STANDARD, MODULAR) if path.with_name(name).exists()]
    if indexes and not path.exists():
        parts = [name for name in repository.read_json(indexes[0]) if (path.parent / name / "config.json").exists()]
        raise CheckpointError(
            f"{path.parent} is a whole pipeline. Use load_pipeline, or name a subfolder: {', '.join(parts)}."
        )
    checkpoints.open(repository, subfolder, variant)  # bad files are refused before the slow imports
    return named_class(repository, subfolder, trusted)


@Explained()
def build(
    repository: Repository,
    options: Options,
    subfolder: str,
    dtype: object,
    variant: str | None,
    plan_only: bool = False,
) -> Model:
    patch_points.check_huggingface()
    wanted, name = parse_dtype(dtype), Path(subfolder).name or "model"
    if others := options.components.keys() - {name}:
        raise OptionError(f"This is one model, named {name!r}, so it has no component {min(others)!r}. Use that name.")
    replaced = {subfolder: options.components[name]} if options.components else {}
    checkpoints = open_checkpoints(repository, replaced, options.loras, plan_only, subfolder)
    cls = model_class(checkpoints, subfolder, variant, options.trust_remote_code)

    def parts(context: BuildContext) -> Built:
        with context.skeleton.building():
            module = build_deferred(context, cls, checkpoints.repository, subfolder, wanted, variant)
        return Built([(name, role_of(cls), module)])

    model = assemble(checkpoints, parts, (*options.unused, *RECOMPUTED))
    refuse_unread(checkpoints)
    return annotated(dataclasses.replace(model, is_pipeline=False))
