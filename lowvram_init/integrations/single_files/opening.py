"""Open the model that the user named. One file of weights becomes its base, with a source for each component."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.foreign import foreign_file
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, OptionError
from lowvram_init.integrations.single_files.bases import open_base, suitable_bases
from lowvram_init.integrations.single_files.model_file import ModelFile, is_model_file, open_model_file
from lowvram_init.planning.options import Options

Source = str | os.PathLike[str]


def open_model(model: Source, revision: str | None = None) -> Repository:
    """A folder or a Hub id."""
    if is_model_file(model):
        file = open_model_file(model, revision)
        base = next((repr(base.repository) for base in suitable_bases(file)), "BASE")
        subfolder = "unet" if file.family and "UNet" in file.family.denoisers[0] else "transformer"
        raise CheckpointError(
            f"{file.label} is {file.description}, with no config. Use load_pipeline, or for this model alone "
            f"load({base}, subfolder={subfolder!r}, weights={file.label!r})."
        )
    path = Path(os.path.abspath(os.path.expanduser(model)))
    is_other_file = os.path.isfile(path) and path.suffix != ".json"
    if is_other_file and (foreign := foreign_file(WeightFile(path, path.stat().st_size).read(0, 64))):
        raise CheckpointError(f"{path} {foreign}")
    return Repository(model, revision)


def open_configs(model: Source, revision: str | None, base: str | None) -> tuple[Repository, ModelFile | None]:
    """The folder that has the model's configs, and the model's file if it is one."""
    if not is_model_file(model):
        return open_model(model, revision), None
    file = open_model_file(model, revision)
    return open_base(file, base, revision), file


def with_components(
    options: Options, repository: Repository, file: ModelFile | None, settled: Collection[str] = ()
) -> Options:
    """The options that load the same from `repository`, whose notes then name each file.

    `settled` has the components that need no weights.
    """
    if file is None:
        refuse_options_for_a_file(options, repository.name)
        return options
    from lowvram_init.integrations.single_files.search import ComponentSearch  # It imports torch.

    search = ComponentSearch(file, repository, options.models_dir)
    components = search.run(options.components, settled)
    repository.notes = (repository.notes[0], *search.notes)
    return dataclasses.replace(options, components=components, base=None, models_dir=None)


def refuse_options_for_a_file(options: Options, model: str) -> None:
    for name, value in {"base": options.base, "models_dir": options.models_dir}.items():
        if value is not None:
            raise OptionError(f"{name} is for a model that is one file, and {model} has its own configs. Leave it out.")
