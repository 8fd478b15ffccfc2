"""The weight files of a ComfyUI or Forge folder, with its subfolders, its links and its `extra_model_paths.yaml`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lowvram_init.checkpoint.suffixes import is_weight_file
from lowvram_init.errors import CheckpointError

EXTRA_PATHS = "extra_model_paths.yaml"
# Folders' names are compared in lower case, with no separators.
_DENOISER_FOLDERS = {"diffusionmodels", "unet", "checkpoints", "stablediffusion"}
_COMPONENT_FOLDERS = {"textencoders", "textencoder", "clip", "vae", "clipvision", "latentupscalemodels"}
_CHAT_FOLDER = "llm"
_KNOWN_FOLDERS = {*_DENOISER_FOLDERS, *_COMPONENT_FOLDERS, _CHAT_FOLDER}
# These hold no component, and can hold thousands of files.
_SKIPPED_FOLDERS = {
    "loras", "lora", "lycoris", "embeddings", "hypernetworks", "controlnet", "upscalemodels", "vaeapprox",
    "customnodes", "extensions", "venv", "sitepackages", "input", "output", "outputs",
}  # fmt: skip
_PIPELINE_FILES = {"model_index.json", "modular_model_index.json", "lowvram.json"}
_DRIVE = re.compile(r"^([A-Za-z]):/")


class Neighbour(NamedTuple):
    """A file of weights near the model's."""

    path: Path
    may_be_a_component: bool  # Its folder is not one for DiTs, whole checkpoints or chat models.


class _Folder(NamedTuple):
    path: Path
    role: str  # The nearest of the known folders' names at or above it.
    is_recursive: bool = True


def _plain(folder_name: str) -> str:
    return re.sub(r"[-_ ]", "", folder_name.lower())


def root_around(file: Path) -> Path | None:
    """The folder above the one for DiTs or checkpoints that has this file, or the file that it links to."""
    for path in (file, Path(os.path.realpath(file))):
        roots = [folder.parent for folder in path.parents if _plain(folder.name) in _DENOISER_FOLDERS]
        if roots:
            return next((root for root in roots if _is_models_folder(root)), roots[0])
    return None


def _is_models_folder(folder: Path) -> bool:
    return folder.name.lower() == "models"


def around(file: Path) -> list[Neighbour]:
    """A folder with another name than `models` can be any, even the home folder, so few of its subfolders count."""
    root = root_around(file)
    if root and _is_models_folder(root):
        return under(root)
    own = _Folder(root or file.parent, "", is_recursive=False)
    known = [entry.name for entry in _entries(own.path) if _plain(entry.name) in _KNOWN_FOLDERS]
    return _walk([own, *(_Folder(own.path / name, _plain(name)) for name in known), *_extra_folders(own.path)])


def under(models_dir: Path) -> list[Neighbour]:
    """`models_dir` is a models folder, or the program's folder above it."""
    root = Path(os.path.abspath(models_dir))
    return _walk([_Folder(root, ""), *_extra_folders(root)])


def lora_folder(models_dir: Path) -> Path | None:
    """The first that holds a file of weights, or else the first."""
    root = Path(os.path.abspath(models_dir))
    own = [Path(entry) for above in (root, root / "models") for entry in _entries(above)]
    named = [*(_Folder(path, _plain(path.name)) for path in own), *_extra_folders(root)]
    folders = [folder.path for folder in named if folder.role in ("loras", "lora") and os.path.isdir(folder.path)]
    return next((path for path in folders if _walk([_Folder(path, "")])), next(iter(folders), None))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda e: e.name)
    except (OSError, ValueError):  # As in ComfyUI, a folder that is gone or closed to us has no models.
        return []


def _walk(folders: list[_Folder]) -> list[Neighbour]:
    """Each folder is entered once, however many links lead to it."""
    found, visited = [], set()
    pending = [folder for folder in reversed(folders) if folder.role not in _SKIPPED_FOLDERS]
    while pending:
        folder = pending.pop()
        entries = _entries(folder.path)
        real = entries and os.path.realpath(folder.path)
        if not real or real in visited:
            continue
        visited.add(real)
        names = {entry.name for entry in entries}
        if names & _PIPELINE_FILES and folder.is_recursive:  # A whole pipeline's parts have no telling names.
            continue
        subfolders = []
        for entry in entries:
            plain = _plain(entry.name)
            if os.path.isdir(entry):
                if folder.is_recursive and plain not in _SKIPPED_FOLDERS:
                    subfolders.append(_Folder(Path(entry), plain if plain in _KNOWN_FOLDERS else folder.role))
            # aria2 gives a file its whole length at once, so only its control file shows that it is unfinished.
            elif is_weight_file(entry.name) and f"{entry.name}.aria2" not in names:
                found.append(Neighbour(Path(entry), folder.role not in {*_DENOISER_FOLDERS, _CHAT_FOLDER}))
        pending += subfolders[::-1]
    return found


def _extra_folders(root: Path) -> Iterator[_Folder]:
    for path in (root / EXTRA_PATHS, root.parent / EXTRA_PATHS):
        if os.path.isfile(path):
            for section in _sections(path):
                base = path.parent / _local(str(section.get("base_path", "")))
                for key, value in section.items():
                    if key not in ("base_path", "is_default"):
                        yield from (_Folder(base / _local(line), _plain(key)) for line in _lines(value))


def _sections(path: Path) -> list[dict[str, object]]:
    import yaml  # type: ignore[import-untyped]

    cure = "Mend it, or move it away."
    try:
        document = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}  # This loader makes only strings.
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read ({' '.join(str(error).split())[:300]}). {cure}") from error
    sections = [section for section in document.values() if section] if isinstance(document, dict) else [None]
    if not all(isinstance(section, dict) for section in sections):
        raise CheckpointError(f"{path} must have a name for each program, with its folders indented under it. {cure}")
    return sections  # type: ignore[return-value]


def _lines(value: object) -> list[str]:
    lines = value if isinstance(value, list) else str(value).splitlines()
    return [str(line) for line in lines if str(line).strip()]


def _local(text: str) -> str:
    """Under WSL the file is often that of a ComfyUI on Windows, whose drives are mounted under /mnt."""
    path = os.path.expanduser(os.path.expandvars(text.strip().replace("\\", "/")))
    return _DRIVE.sub(lambda drive: f"/mnt/{drive[1].lower()}/", path)
