"""The `lora_dir` option: the files under a folder, by the names that requests give."""

import difflib
import os
from collections import Counter
from pathlib import Path, PurePosixPath

from lowvram_init.checkpoint.suffixes import SAFETENSORS, is_safetensors
from lowvram_init.errors import OptionError

_PEFT_ENDING = "/adapter_model"


class LoraFolder:
    """The folder as it is at this moment.

    A name is only ever looked up in the list of files, and never joined to a path, so none can lead out of the folder.
    Links that the user has put into the folder are followed.
    """

    def __init__(self, root: Path) -> None:
        self._files: dict[str, Path] = {}  # by the path below the root
        for folder, subfolders, files in os.walk(root, followlinks=True):
            here = Path(folder)
            subfolders[:] = [name for name in subfolders if not name.startswith(".") and not _loops(here / name, root)]
            for path in (here / name for name in files if is_safetensors(name) and not name.startswith(".")):
                if path.is_file():
                    self._files[path.relative_to(root).as_posix()] = path

    def names(self) -> list[str]:
        """One for each file. It keeps its extension only where another file would have the same name without."""
        counts = Counter(map(_short, self._files))
        return sorted(file if counts[_short(file)] > 1 else _short(file) for file in self._files)

    def find(self, name: str) -> Path:
        """A file in a subfolder also answers to its own name alone, if no other file has that."""
        wanted = name.strip().replace("\\", "/")  # ComfyUI on Windows writes backslashes.
        if wanted in self._files:
            return self._files[wanted]
        found = [file for file in self._files if wanted in (_short(file), SAFETENSORS.sub("", file))]
        if not found:
            found = [file for file in self._files if wanted in (_last(file), _last(_short(file)))]
        if len(found) > 1:
            raise OptionError(f"The LoRA {name!r} could be {' or '.join(map(repr, sorted(found)))}. Name one of them.")
        if not found:
            close = difflib.get_close_matches(wanted[:200], self.names(), n=1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise OptionError(f"lora_dir has no safetensors file called {name[:200]!r}. {hint}GET v1/loras lists them.")
        return self._files[found[0]]


def _short(file: str) -> str:
    """A PEFT folder goes by its own name."""
    return SAFETENSORS.sub("", file).removesuffix(_PEFT_ENDING)


def _last(file: str) -> str:
    return PurePosixPath(file).name


def _loops(folder: Path, root: Path) -> bool:
    """Whether it is a link to a folder that the walk is already in."""
    if not folder.is_symlink():
        return False
    target = os.path.realpath(folder)
    walked = (root / above for above in folder.relative_to(root).parents)
    return any(Path(os.path.realpath(above)).is_relative_to(target) for above in walked)
