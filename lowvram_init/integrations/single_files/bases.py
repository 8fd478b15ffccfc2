"""Choose the published pipeline whose configs and tokenizers a single file takes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, OptionError
from lowvram_init.integrations import families
from lowvram_init.integrations.families import Base
from lowvram_init.integrations.single_files.model_file import ModelFile, is_model_file

_GIVE_BASE = "base (--base), a folder or Hub id that has the pipeline's configs and tokenizers"


def suitable_bases(file: ModelFile) -> list[Base]:
    """Those with the file's shapes, the likeliest first."""
    sizes = {name: tensor.numel for name, tensor in file.denoiser.items()}
    bases = [base for base in file.family.bases if _suits(base, sizes)] if file.family else []
    return sorted(bases, key=lambda base: not _is_named(base, file))


def _suits(base: Base, sizes: Mapping[str, int]) -> bool:
    """Sizes are compared, and not shapes, since GGUF drops and merges dimensions."""
    for pattern, shape in base.shapes.items():
        found = [size for name, size in sizes.items() if re.search(pattern, name)]
        if (shape is None and found) or (shape is not None and math.prod(shape) not in found):
            return False
    return True


def _is_named(base: Base, file: ModelFile) -> bool:
    return bool(base.file_name) and re.search(base.file_name, file.name.lower()) is not None


def open_base(file: ModelFile, given: str | None, revision: str | None) -> Repository:
    """Its `notes` say why it was taken. `revision` is the base's, unless the file itself is on the Hub."""
    revision = None if file.location.repository.hub else revision
    if given is not None:
        repository = _open_given(given, revision)
        repository.notes = (f"Base: {repository.name}.",)
        return repository
    bases = suitable_bases(file)
    if not bases:
        size = ", in a size that none of its published models has" if file.family else ""
        raise CheckpointError(f"{file.label} is {file.description}{size}. Give {_GIVE_BASE}.")
    try:
        repository = Repository(bases[0].repository, revision)
    except CheckpointError as error:
        raise CheckpointError(
            f"{file.label} is {file.description}, and takes its configs from the Hub: {error} Or give {_GIVE_BASE}."
        ) from error
    repository.notes = (_choice_in_words(file, bases),)
    return repository


def _open_given(given: str, revision: str | None) -> Repository:
    if is_model_file(given):
        raise OptionError(f"base={given!r} is a file of weights. Give {_GIVE_BASE}.")
    try:
        repository = Repository(given, revision)
    except CheckpointError as error:
        raise CheckpointError(f"The base cannot be opened: {error}") from error
    if repository.pipeline_index() is None:
        raise CheckpointError(f"The base {repository.name} has no model_index.json. Give {_GIVE_BASE}.")
    return repository


def _choice_in_words(file: ModelFile, bases: list[Base]) -> str:
    chosen, *others = bases
    if not others:
        return f"Base: {chosen.repository}."
    reason = "by the file's name" if _is_named(chosen, file) else "as the usual one, since the file does not say"
    flags = " or ".join(f"--base {base.repository}" for base in others)
    return (
        f"Base: {chosen.repository}, taken {reason}. Others have the same shapes: if it is one of them, give {flags}."
    )


def sampling_defaults(
    repository: Repository, file: ModelFile | None, steps: int | None, guidance: float | None
) -> dict[str, float]:
    """Under vLLM-Omni's names. What is not given is the base's usual value, where the base is known."""
    family = families.of_pipeline(repository.pipeline_class() or "")
    if usual := family and _published_as(family, repository, file):
        steps = usual.steps if steps is None else steps
        guidance = usual.guidance if guidance is None else guidance
    defaults: dict[str, float] = {} if steps is None else {"num_inference_steps": steps}
    if guidance is None:
        return defaults
    if family is None:
        return defaults | {"guidance_scale": guidance}
    # Some pipelines count from 0 what ComfyUI counts from 1.
    return defaults | {family.guidance_argument: max(0, guidance - (1 - family.unguided_scale))}


def _published_as(family: families.Family, repository: Repository, file: ModelFile | None) -> Base | None:
    """The record with this pipeline's usual steps and guidance. There is none where that would be a guess."""
    for base in family.bases:
        model = base.repository.lower()
        is_a_copy = repository.folder.name.lower() == model.partition("/")[2]
        if is_a_copy or f"models--{model.replace('/', '--')}" in Path(str(repository.folder).lower()).parts:
            return base
    bases = suitable_bases(file) if file and file.family is family else []
    if file and bases and (len(bases) == 1 or _is_named(bases[0], file)):
        return bases[0]
    return None
