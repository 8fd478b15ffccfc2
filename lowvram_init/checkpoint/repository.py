"""A model's files, whether they lie in a folder, in the Hub cache or on the Hub."""

from __future__ import annotations

import atexit
import codecs
import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowvram_init.checkpoint.files import DOWNLOAD_AGAIN, WeightFile
from lowvram_init.checkpoint.foreign import foreign_file, is_known_quantization
from lowvram_init.errors import CheckpointError

if TYPE_CHECKING:
    from lowvram_init.checkpoint.hub import HubModel

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Repository:
    """A model's folder. On the Hub, that is its snapshot, which may hold only the small files so far."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, cache_dir: str | None = None
    ) -> None:
        self.name = os.fspath(model)
        self.hub: HubModel | None = None
        self.amendments: dict[Path, dict[str, Any]] = {}
        self.notes: tuple[str, ...] = ()  # For the summary: why this is a single file's base, and which files go in.
        path = Path(os.path.abspath(os.path.expanduser(self.name)))
        if not self.name.strip():
            raise CheckpointError("The model's name is empty. Give a folder or a Hub id.")
        if os.path.isfile(path):
            raise CheckpointError(
                f"{path} is a single file. Give the folder that holds model_index.json or config.json."
            )
        if os.path.isdir(path):
            self.folder = _snapshot(path, revision) if (path / "snapshots").is_dir() else path
        elif self.name.startswith(("/", ".", "~")):
            raise CheckpointError(f"There is no folder {str(path)!r}. Check the path.")
        else:
            from lowvram_init.checkpoint import hub

            self.hub = hub.HubModel(self.name, revision, cache_dir)
            self.folder = self.hub.folder

    def names(self, subfolder: str = "") -> list[str]:
        """The files directly in `subfolder`, downloaded or not, less the `._*` files that macOS leaves."""
        folder = self.folder / subfolder
        try:
            names = {entry.name for entry in os.scandir(folder) if not entry.is_dir()} if folder.is_dir() else set()
        except OSError as error:
            raise _unreadable(folder, error) from error
        if self.hub:
            names |= {Path(name).name for name in self.hub.sizes if Path(name).parent == Path(subfolder)}
        return sorted(name for name in names if not name.startswith("._"))

    def read_json(self, path: Path) -> dict[str, Any]:
        if path in self.amendments and not path.exists():
            return dict(self.amendments[path])
        try:
            data = path.read_bytes()
        except OSError as error:
            raise _unreadable(path, error) from error
        try:
            value = json.loads(data)  # from bytes, it knows byte-order marks and UTF-16
        except (ValueError, RecursionError) as error:
            foreign = None if data.lstrip().startswith(b"{") else foreign_file(data[:64])
            cause = foreign or f"is not valid JSON ({error}). Mend that place, or download the file again."
            raise CheckpointError(f"{path} {cause}") from error
        if not isinstance(value, dict):
            raise CheckpointError(f"{path} does not hold a JSON object. {DOWNLOAD_AGAIN}")
        return value

    def pipeline_index(self) -> dict[str, Any] | None:
        """None where the folder is no pipeline's."""
        names = self.names()
        for name in ("model_index.json", "modular_model_index.json"):
            if name in names:
                return self.read_json(self.folder / name)
        return None

    def pipeline_class(self) -> str | None:
        index = self.pipeline_index()
        return None if index is None else str(index.get("_class_name"))

    def open_file(self, path: Path) -> WeightFile:
        if self.hub and not path.exists() and (name := self._hub_name(path)) in self.hub.sizes:
            download = functools.partial(self.hub.download, name)
            return WeightFile(path, self.hub.sizes[name], download, self.hub.open(name))
        try:
            if path.exists() and not path.is_file():
                raise CheckpointError(f"{path} is not a regular file. Put the weights in its place.")
            return WeightFile(path, path.stat().st_size)
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from error

    def fetch(self, paths: Iterable[Path]) -> None:
        """Download those of `paths` that belong to this model and are only on the Hub."""
        for path in sorted(set(paths)):
            if self.hub and path.is_relative_to(self.folder) and not path.exists():
                self.hub.download(self._hub_name(path))

    def remote_files(self, subfolder: str = "") -> list[Path]:
        """What is only on the Hub, at any depth under `subfolder`."""
        paths = (self.folder / name for name in self.hub.sizes) if self.hub else ()
        return [path for path in paths if path.is_relative_to(self.folder / subfolder) and not path.exists()]

    def _hub_name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def files(self) -> Iterator[Path]:
        """Every file on this machine, hidden ones aside."""
        for folder, folders, names in os.walk(self.folder, followlinks=True):
            depth = len(Path(folder).relative_to(self.folder).parts)
            folders[:] = sorted(name for name in folders if not name.startswith(".") and depth < 3)
            yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))

    @functools.cached_property
    def readable_folder(self) -> Path:
        """The folder to give to other libraries.

        They fail on JSON that starts with a byte-order mark, and would act on a quantization that we read ourselves.
        Where there is such a file, or a config is amended, this is a temporary folder of links and clean copies.
        """
        files = list(self.files())
        marked = {path for path in files if path.suffix == ".json" and _starts_with_mark(path)}
        marked |= {path for path in files if path.name == "config.json" and self._has_known_quantization(path)}
        marked |= self.amendments.keys()
        if not marked:
            return self.folder
        shadow = Path(tempfile.mkdtemp(prefix="lowvram-"))
        atexit.register(shutil.rmtree, shadow, ignore_errors=True)
        for path in {*files, *marked}:
            target = shadow / path.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path in marked:
                target.write_text(json.dumps(self.read_config(path)))
            else:
                target.symlink_to(path)
        return shadow

    def read_config(self, path: Path) -> dict[str, Any]:
        """Less a `quantization_config` that our own sources take care of."""
        config = self.read_json(path)
        if is_known_quantization(config.get("quantization_config")):
            del config["quantization_config"]
        return config | self.amendments.get(path, {})

    def amend(self, path: Path, values: Mapping[str, Any]) -> None:
        """Change or add a config, to suit a file that is given for a component. What is on the disk stays as it is."""
        readable = self.readable_folder
        self.amendments.setdefault(path, {}).update(values)
        if readable == self.folder:
            del self.readable_folder
            return
        copy = readable / path.relative_to(self.folder)  # Other libraries may hold this folder's name already.
        copy.parent.mkdir(exist_ok=True)
        copy.unlink(missing_ok=True)
        copy.write_text(json.dumps(self.read_config(path)))

    def _has_known_quantization(self, path: Path) -> bool:
        with contextlib.suppress(CheckpointError):  # whoever needs the file reports it
            return is_known_quantization(self.read_json(path).get("quantization_config"))
        return False


def _starts_with_mark(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(3).startswith(_BYTE_ORDER_MARKS)
    except OSError:
        return False  # whoever needs the file reports it


def _unreadable(path: Path, error: Exception) -> CheckpointError:
    if os.path.islink(path) and not os.path.exists(path):
        return CheckpointError(f"{path} is a link to {os.readlink(path)}, which is missing. {DOWNLOAD_AGAIN}")
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} is missing. Check the path, or download the file.")
    return CheckpointError(f"{path} cannot be read ({error}). Check its name and permissions.")


def _snapshot(cache_entry: Path, revision: str | None) -> Path:
    """The snapshot that a `models--ORG--NAME` folder of the Hub cache stands for."""
    snapshots = {path.name: path for path in (cache_entry / "snapshots").iterdir() if path.is_dir()}
    reference = cache_entry / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    if commit is None and len(snapshots) == 1:
        return next(iter(snapshots.values()))
    if commit not in snapshots:
        raise CheckpointError(
            f"{cache_entry} has no snapshot for revision {revision or 'main'!r}. "
            f"Name one of the folders in {cache_entry / 'snapshots'}."
        )
    return snapshots[commit]
