"""What a pipeline's index says: its class, and each component's class and folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lowvram_init.checkpoint.configs import refuse_endless
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError
from lowvram_init.integrations.huggingface.classes import find_class, named_class, own_class

STANDARD, MODULAR = "model_index.json", "modular_model_index.json"


class Part(NamedTuple):
    """A component that is built from files."""

    cls: Any
    repository: Repository
    subfolder: str
    variant: str | None = None

    @property
    def is_model(self) -> bool:
        return issubclass(self.cls, nn.Module)


def is_modular(pipeline_class: Any) -> bool:
    """It goes by the name, since importing diffusers' modular pipelines prints a warning."""
    return any(base.__name__ == "ModularPipeline" for base in pipeline_class.__mro__)


class PipelineIndex:
    """A folder's `model_index.json`, or its `modular_model_index.json` where the pipeline is a modular one.

    A standard entry is a library and a class, whose files are in the subfolder of its name. A modular entry adds a
    mapping that may point to any repository. A download or an export still points to where it came from, so a
    subfolder that is here always wins.
    """

    def __init__(self, repository: Repository, trusted: bool = False, pipeline_class: Any = None) -> None:
        self.repository = repository
        self.trusted = trusted
        folder = repository.folder
        found = [folder / name for name in (STANDARD, MODULAR) if (folder / name).exists()]
        if not found and (folder / "config.json").exists():
            raise CheckpointError(f"{folder} is one model, with no model_index.json. Use load for it.")
        self.path: Path = found[0] if found else folder / STANDARD
        self.values = repository.read_json(self.path)
        self.pipeline_class = pipeline_class or self._named_class()
        if is_modular(self.pipeline_class) and MODULAR in repository.names():
            self.path = folder / MODULAR
            self.values = repository.read_json(self.path)

    def _named_class(self) -> Any:
        name = self.values.get("_class_name")
        if isinstance(name, list) and len(name) == 2:
            return own_class(f"{name[0]}.{name[1]}", self.repository, "", self.path, self.trusted)
        return find_class("diffusers", name, self.path, self.values)

    def names(self) -> list[str]:
        """The components that have files. Nothing is imported or fetched for them yet."""
        return [name for name in self.values if not name.startswith("_") and self._class_of(name)]

    def _pointer(self, name: str) -> Mapping[str, Any]:
        entry = self.values[name]
        return entry[2] if isinstance(entry, list) and len(entry) == 3 and isinstance(entry[2], dict) else {}

    def _origin(self, name: str) -> str | None:
        pointer = self._pointer(name)
        return pointer.get("pretrained_model_name_or_path") or pointer.get("repo")

    def _class_of(self, name: str) -> tuple[str, str] | None:
        """A modular pipeline that was saved before its components were loaded has only hints of their classes."""
        entry = self.values[name]
        if not isinstance(entry, list) or (len(entry) != 2 and not self._pointer(name)):
            return None
        hint = self._pointer(name).get("type_hint") if self._origin(name) else None
        for pair in (entry, hint):
            if isinstance(pair, list) and len(pair) > 1 and isinstance(pair[0], str):
                return pair[0], pair[1]
        return ("diffusers", "AutoModel") if self._origin(name) else None

    def part(self, name: str) -> Part:
        import diffusers

        repository, subfolder = self._place(name)
        library, class_name = self._class_of(name) or ("", "")
        is_own = repository.folder / subfolder / f"{library}.py" in repository.remote_files(subfolder)
        is_own = is_own or (repository.folder / subfolder / f"{library}.py").exists()
        if library not in ("diffusers", "transformers") and hasattr(diffusers.pipelines, library) and not is_own:
            cls = find_class(f"diffusers.pipelines.{library}", class_name, self.path, self.values)
        elif library not in ("diffusers", "transformers") or is_own:
            cls = own_class(f"{library}.{class_name}", repository, subfolder, self.path, self.trusted)
        elif str(class_name).startswith("AutoModel"):
            cls = named_class(repository, subfolder, self.trusted)
        else:
            cls = find_class(library, class_name, self.path, self.values)
        return Part(cls, repository, subfolder, self._pointer(name).get("variant"))

    def _place(self, name: str) -> tuple[Repository, str]:
        origin, subfolder = self._origin(name), self._pointer(name).get("subfolder") or ""
        if not origin or self.repository.names(name):
            return self.repository, name
        own_origins = {self._origin(other) for other in self.names() if self._is_copied_here(other)}
        if origin == self.repository.name or (origin in own_origins and subfolder and self.repository.names(subfolder)):
            return self.repository, subfolder
        try:
            other = Repository(origin, self._pointer(name).get("revision"))
        except CheckpointError as error:
            raise CheckpointError(f"{self.path} takes {name!r} from {origin!r}. {error}") from error
        refuse_endless(other)
        return (self.repository if other.folder == self.repository.folder else other), subfolder

    def _is_copied_here(self, name: str) -> bool:
        return self._pointer(name).get("subfolder") == name and bool(self.repository.names(name))
