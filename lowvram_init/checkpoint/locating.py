"""Turn what a user names as a source of weights into a location."""

import os
import re
from pathlib import Path, PurePosixPath

from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.suffixes import is_gguf, is_weight_file
from lowvram_init.errors import CheckpointError

_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*")


def locate(source: str, component: str = "", revision: str | None = None) -> Location:
    """A file, a folder, `ORG/REPO`, `ORG/REPO/FILE`, `ORG/REPO:Q4_K_M`, or a file's address on the Hub.

    In a whole pipeline's folder, the subfolder named `component` is meant.
    """
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.isdir(path):
        return _folder(Repository(path), component)
    if os.path.lexists(path):
        return Location(Repository(path.parent), file=path.name)
    if page := _HUB_PAGE.fullmatch(source):
        return _hub_file(Repository(page[1], page[2]), page[3])
    parts = source.split("/")
    is_path = source.startswith(("/", ".", "~")) or (is_weight_file(source) and len(parts) < 3)
    if is_path or len(parts) < 2 or os.path.isdir(parts[0]):
        raise CheckpointError(f"There is no file or folder {str(path)!r}. Check the path.")
    name, _, quantization = "/".join(parts[:2]).partition(":")
    repository = Repository(name, revision)
    if quantization:
        return _hub_file(repository, _by_quantization(repository, quantization))
    inner = "/".join(parts[2:])
    return _hub_file(repository, inner) if is_weight_file(inner) else _folder(repository, inner or component)


def pinned_source(location: Location) -> str:
    """For one file: the source that gives the same file in another folder, and after a later commit."""
    hub, path = location.repository.hub, location.folder / location.names[0]
    if hub is None:
        return str(path)
    return f"https://huggingface.co/{hub.repo_id}/resolve/{hub.commit}/{path.relative_to(hub.folder)}"


def _folder(repository: Repository, subfolder: str) -> Location:
    return Location(repository, subfolder if subfolder and repository.names(subfolder) else "")


def _hub_file(repository: Repository, name: str) -> Location:
    path = PurePosixPath(name)
    if ".." in path.parts or path.name not in repository.names(str(path.parent)):
        there = ", ".join(weight_files(repository)[:20]) or "no weights"
        raise CheckpointError(f"{repository.name} has no file {name!r}. It has {there}.")
    return Location(repository, str(path.parent), file=path.name)


def weight_files(repository: Repository) -> list[str]:
    paths = {*repository.files(), *repository.remote_files()}
    return sorted(path.relative_to(repository.folder).as_posix() for path in paths if is_weight_file(path.name))


def _by_quantization(repository: Repository, quantization: str) -> str:
    """A vision tower's file bears the same ending, and is never meant."""
    files = [name for name in weight_files(repository) if is_gguf(name) and "mmproj" not in name.lower()]
    found = [name for name in files if re.search(rf"[-._]{re.escape(quantization)}\.gguf$", name, re.IGNORECASE)]
    if len(found) != 1:
        raise CheckpointError(
            f"{repository.name} has {len(found) or 'no'} GGUF files in {quantization}. Name one as "
            f"{repository.name}/FILE, among: {', '.join((found or files)[:20]) or 'none'}."
        )
    return found[0]
