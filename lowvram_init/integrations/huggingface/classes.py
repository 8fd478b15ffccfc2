"""The class that a config names, or what to install to get it."""

import contextlib
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, UnsupportedError, first_line
from lowvram_init.integrations.libraries import OPTIONAL, Explained, install_advice, require

# A part of a class's name, and the first release with it. A config may name only the branch that wrote it.
_SINCE = {"diffusers": {"QwenImage21": "0.43", "Flux3": "0.43"}}
_WRITTEN_BY = {"diffusers": "_diffusers_version", "transformers": "transformers_version"}


@Explained()
def find_class(library: str, name: object, named_in: Path, config: Mapping[str, Any]) -> Any:
    """Only classes that are installed."""
    module = importlib.import_module(library)
    found = getattr(module, name, None) if isinstance(name, str) else None
    if isinstance(found, type):
        if type(found).__name__ == "DummyObject":  # It stands in for a class that lacks a library.
            require(*(own for own in vars(found).get("_backends", ()) if own in OPTIONAL), purpose=str(name))
            found()  # For other libraries, its own ImportError says which.
        return found
    package = library.partition(".")[0]
    version = importlib.import_module(package).__version__
    cause = f"{named_in} names the class {name!r}, which {library} {version} does not have"
    needed = _release_with(str(name), package, config)
    if needed and Version(needed) > Version(version):
        advice = install_advice(f"{package}>={needed}", upgrade=True)
        raise UnsupportedError(f"{cause}: it needs {package} {needed}. {advice}")
    raise CheckpointError(
        f"{cause}. Upgrade {package}, if a later release has the class. {install_advice(package, upgrade=True)}"
    )


@Explained()
def own_class(reference: str, repository: Repository, subfolder: str, named_in: Path, trusted: bool) -> Any:
    """A class in a file that comes with the model. `reference` is that file's stem, a dot and the class's name."""
    if not trusted:
        raise CheckpointError(
            f"{named_in} asks to run the model's own code, {reference!r}. If you trust it, add --trust-remote-code, "
            "or trust_remote_code=True in Python."
        )
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    repository.fetch(path for path in repository.remote_files(subfolder) if path.suffix == ".py")
    try:
        return get_class_from_dynamic_module(reference, str(repository.folder / subfolder))
    except (OSError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"{named_in} names {reference!r}, which is not in {repository.folder / subfolder} ({first_line(error)}). "
            "Download the model's Python files too."
        ) from error


def named_class(repository: Repository, subfolder: str, trusted: bool = False) -> Any:
    """The class of one model's config. An installed one comes before the model's own code."""
    path = repository.folder / subfolder / "config.json"
    config = repository.read_json(path)
    architectures = config.get("architectures")
    if "_class_name" in config:
        library, name = "diffusers", config["_class_name"]
    elif isinstance(architectures, list) and architectures:
        library, name = "transformers", architectures[0]
    else:
        raise CheckpointError(
            f"{path} names no class. Add `architectures` (transformers) or `_class_name` (diffusers)."
        )
    own_code = config.get("auto_map")
    references = own_code.values() if isinstance(own_code, dict) else ()
    reference = next((own for own in references if isinstance(own, str) and own.endswith(f".{name}")), None)
    if reference and not hasattr(importlib.import_module(library), name):
        return own_class(reference, repository, subfolder, path, trusted)
    return find_class(library, name, path, config)


def _release_with(name: str, package: str, config: Mapping[str, Any]) -> str | None:
    for part, release in _SINCE.get(package, {}).items():
        if part in name:
            return release
    with contextlib.suppress(InvalidVersion):
        return Version(str(config.get(_WRITTEN_BY[package]))).base_version
    return None
