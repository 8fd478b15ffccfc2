"""Find the weights of each of a base's components: in the model's file, or among the files around it."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from lowvram_init.checkpoint import models_dir
from lowvram_init.checkpoint.locating import pinned_source, weight_files
from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.suffixes import is_gguf
from lowvram_init.errors import CheckpointError, OptionError, listed
from lowvram_init.integrations import families
from lowvram_init.integrations.huggingface.components import Fit, fitter
from lowvram_init.integrations.single_files import file_names
from lowvram_init.integrations.single_files.bases import suitable_bases
from lowvram_init.integrations.single_files.file_kinds import Kind, kind_of
from lowvram_init.integrations.single_files.model_file import ModelFile, read_tensors
from lowvram_init.integrations.single_files.quick_checks import are_copies, layout_of
from lowvram_init.system.log import logger

_DENOISERS = ("transformer", "unet")
_WITHOUT_WEIGHTS = ("tokenizer", "processor", "scheduler", "guider", "feature_extractor")
_BY_NOISE_LEVEL = {"high": "transformer", "low": "transformer_2"}
_HOLDS = 0.5  # A file with this share of a component's tensors is meant to hold it. The load then names any fault.
_MOST_LISTED = 6

Files = tuple[Path, ...]


class ComponentSearch:
    """Chooses the sources of one pipeline, from headers alone.

    What the model's file holds is taken from it. For any other component, a neighbour must fit its shapes and have one
    of the family's usual names, since many encoders and VAEs share their shapes and differ in their values. A
    neighbour that only fits is never taken and never ignored: the user must decide. With neither, the base's own
    weights are used.
    """

    def __init__(self, file: ModelFile, base: Repository, folder: Path | None) -> None:
        if folder is not None and not os.path.isdir(folder):
            raise OptionError(f"models_dir={str(folder)!r} is not a folder. Check the path.")
        self._file, self._base, self._folder = file, base, folder
        self._path = file.path
        self._family = families.of_pipeline(base.pipeline_class() or "") or file.family
        self._usual_names = dict(self._family.file_names if self._family else {})
        for own in suitable_bases(file)[:1]:
            self._usual_names |= own.file_names
        self._fit: Callable[[str], Callable[[Checkpoint], Fit]] = functools.cache(functools.partial(fitter, base))
        self._read: dict[Path, Checkpoint] = {self._path: file.tensors}
        self._faults: dict[Path, str] = {}
        self.notes: list[str] = []

    def run(self, given: Mapping[str, Sequence[str]], settled: Collection[str]) -> dict[str, tuple[str, ...]]:
        """`given` has the sources that the user named, and `settled` the other components not to look for."""
        names = self._components()
        found = self._denoisers(names, {*given, *settled})
        for name in names:
            if name not in (*found, *given, *settled):
                found[name] = self._component(name)
        sources = {name: tuple(map(self._source, files)) for name, files in found.items() if files}
        lines = []
        for name in names:
            if name not in settled:
                lines.append(f"{name}: {' and '.join(given.get(name) or map(self._label, found[name])) or 'the base'}")
        self.notes[:0] = lines
        # Naming the base itself asks for its own weights.
        return sources | {name: tuple(own) for name, own in given.items() if list(own) != [self._base.name]}

    def _components(self) -> list[str]:
        index, optional = self._base.pipeline_index() or {}, self._family.optional_components if self._family else ()
        names = [name for name, entry in index.items() if isinstance(entry, list) and any(entry[:2])]
        names = [name for name in names if name.isidentifier() and name not in optional]
        names = [name for name in names if not any(word in name for word in _WITHOUT_WEIGHTS)]
        pointed = [name for name in names if isinstance(index[name][-1], dict)]  # They may be in another repository.
        return [name for name in names if name in pointed or (self._base.folder / name / "config.json").exists()]

    def _denoisers(self, names: Sequence[str], taken: set[str]) -> dict[str, Files]:
        main = next((name for name in _DENOISERS if name in names), None)
        if main is None or self._fit(main)(self._file.tensors).share < _HOLDS:
            others = [base.repository for base in suitable_bases(self._file)]
            hint = f", such as {others[0]}" if others and others[0] != self._base.name else ""
            raise CheckpointError(
                f"{self._file.label} is {self._file.description}, and does not fit the base {self._base.name}, a "
                f"{self._base.pipeline_class()}. Give the base (--base) that it was made from{hint}."
            )
        if "transformer_2" in names:
            return self._two_denoisers(taken)
        if main in taken:
            raise OptionError(f"{self._file.label} is the {main}, and another is given too. Leave one out.")
        return {main: (self._path,)}

    def _two_denoisers(self, taken: set[str]) -> dict[str, Files]:
        """They have the same shapes, so only names can tell which does the first steps."""
        label, level = self._file.label, file_names.noise_level(self._file.name)
        free = [name for name in _BY_NOISE_LEVEL.values() if name not in taken]
        if not free or (level and _BY_NOISE_LEVEL[level] not in free):
            own = _BY_NOISE_LEVEL[level or "high"]
            raise OptionError(f"{label} is the {own}, and another is given too. Name only the other DiT.")
        if len(free) == 1:
            return {free[0]: (self._path,)}
        partner = self._partner(level) if level else ()
        if level is None or not (partner or file_names.says_noise(self._file.name)):
            others = [base.repository for base in suitable_bases(self._file) if base.repository != self._base.name]
            hint = f" If it is a model with one DiT, give its base (--base): {', '.join(others)}." if others else ""
            raise CheckpointError(
                f"{self._base.name} has a high-noise DiT and a low-noise one, and the name of {label} does not say "
                "which this is. Name the other: --component transformer_2=FILE for the low-noise one, or "
                f"--component transformer=FILE for the high-noise one.{hint}"
            )
        own = _BY_NOISE_LEVEL[level]
        other = next(name for name in free if name != own)
        if not partner:
            candidates = [path for path in self._other_level(level) if self._fills(other, (path,))]
            self._refuse_look_alikes(other, candidates[:_MOST_LISTED], "has the name of the model's other half")
        return {own: (self._path,), other: partner}

    def _other_level(self, level: str) -> list[Path]:
        repository = self._file.location.repository
        paths = [neighbour.path for neighbour in self._neighbours]
        if repository.hub:
            paths += [repository.folder / name for name in weight_files(repository)]
        return [path for path in paths if file_names.noise_level(path.name) not in (None, level)]

    def _partner(self, level: str) -> Files:
        """The file whose name differs in the level alone, or else in its precision too."""
        own = file_names.without_level(self._file.name)

        def distance(path: Path) -> tuple[bool, bool]:
            return file_names.without_level(path.name).lower() != own.lower(), path.parent != self._path.parent

        paths = self._other_level(level)
        plain = file_names.plain_name(own)
        alike = [path for path in paths if file_names.plain_name(file_names.without_level(path.name)) == plain]
        return self._first_that_fills("transformer_2", sorted(alike, key=distance))

    def _component(self, name: str) -> Files:
        fit = self._fit(name)(self._file.tensors)
        if fit.share >= _HOLDS and fit.is_whole is not False:
            return (self._path,)
        if fit.share:
            # The model's file can have one part of a component, and the file of another component the rest.
            for path in (path for other in self._usual_names for path in self._named(other)):
                if not self._fills(name, (path,)) and self._fills(name, (self._path, path)):
                    return self._path, path
        if fit.share >= _HOLDS:
            return (self._path,)
        named, known_notes = self._named(name), len(self.notes)
        if files := self._first_that_fills(name, named):
            self._refuse_namesakes(name, files, named)
            return files
        usual = ", ".join(glob for glob in self._usual_names.get(name, ()) if "*" not in glob) or "none is known"
        self._refuse_look_alikes(
            name, list(islice(self._look_alikes(name), _MOST_LISTED)), f"has a usual name ({usual})"
        )
        for note in self.notes[known_notes:]:  # The summary would come only after a download.
            logger.warning("%s The base's own %s is used.", note, name)
        return ()

    def _refuse_namesakes(self, name: str, files: Files, named: Sequence[Path]) -> None:
        """People keep a fine-tune's own CLIP or VAE under the usual name, in a subfolder."""
        first, *towers = files
        namesakes = [path for path in named if path != first and path.name.lower() == first.name.lower()]
        rivals = [path for path in namesakes if self._fills(name, (path, *towers)) and not are_copies(path, first)]
        if rivals:
            raise CheckpointError(
                f"Different files called {first.name} could be the {name} of {self._file.label}. Take one of them, or "
                "the base's own:"
                f"{self._flags(name, [first, *rivals])}"
            )

    def _named(self, name: str) -> list[Path]:
        """The most usual first, and of one model's files the largest, which is the most exact."""
        globs, ranks = self._usual_names.get(name, ()), {}
        for path, _ in self._neighbours if globs else ():
            usualness = file_names.usualness(path.name, globs)
            if usualness is not None and not _is_vision_tower(path):
                size = os.path.getsize(path) if os.path.exists(path) else 0
                ranks[path] = (usualness, len(file_names.plain_name(path.name)), -size)
        return sorted(ranks, key=ranks.__getitem__)

    def _first_that_fills(self, name: str, paths: Iterable[Path]) -> Files:
        for path in paths:
            for files in [(path,), *((path, tower) for tower in self._vision_towers(path))]:
                if self._fills(name, files):
                    return files
            fault = self._faults.get(path, f"{self._label(path)} does not have its shapes.")
            self.notes.append(f"Passed over for {name}: {fault}")
        return ()

    def _vision_towers(self, encoder: Path) -> list[Path]:
        """llama.cpp keeps an encoder's vision tower in a second file, which bears the encoder's name or none."""
        if not is_gguf(encoder.name):
            return []
        towers = [path for path, _ in self._neighbours if _is_vision_tower(path)]
        named = [path for path in towers if file_names.plain_name(path.name) == file_names.plain_name(encoder.name)]
        return named + [
            path for path in towers if path.parent == encoder.parent and not file_names.plain_name(path.name)
        ]

    def _look_alikes(self, name: str) -> Iterator[Path]:
        kind = Kind.VAE if "vae" in name else Kind.TEXT_ENCODER if name.startswith("text_encoder") else None
        others = [glob for other, globs in self._usual_names.items() if other != name for glob in globs]
        misfits = set()  # Fine-tunes of one model have the same layout, and one of them answers for all.
        for path, layout in self._possible_components if kind else ():
            if layout in misfits or file_names.usualness(path.name, others) is not None:
                continue
            tensors = self._tensors(path)
            if kind_of(tensors) is kind and self._fit(name)(tensors).is_whole:
                yield path
            elif tensors:
                misfits.add(layout)

    def _refuse_look_alikes(self, name: str, paths: Sequence[Path], lacked: str) -> None:
        if paths:
            raise CheckpointError(
                f"No file for the {name} of {self._file.label} {lacked}. Some have its shapes, but so do other "
                f"models', which would give wrong images. Take one of them, or the base's own:"
                f"{self._flags(name, paths)}"
            )

    def _flags(self, name: str, paths: Sequence[Path]) -> str:
        sources = [*map(self._label, paths), self._base.name]
        flags = listed([shlex.join(["--component", f"{name}={source}"]) for source in sources])
        return f"{flags}\nvllm serve and Python take the same in the components option."

    def _fills(self, name: str, files: Files) -> bool:
        parts = [self._tensors(path) for path in files]
        if not all(parts):
            return False
        fit = self._fit(name)({key: tensor for part in parts for key, tensor in part.items()})
        return fit.share >= _HOLDS if fit.is_whole is None else fit.is_whole

    def _tensors(self, path: Path) -> Checkpoint:
        """It is empty for a file that cannot be read."""
        if path not in self._read:
            try:
                self._read[path] = read_tensors(self._location(path))
            except CheckpointError as error:
                self._read[path], self._faults[path] = {}, str(error)
        return self._read[path]

    def _location(self, path: Path) -> Location:
        repository = self._file.location.repository
        if repository.hub and path.is_relative_to(repository.folder):
            return Location(repository, str(path.parent.relative_to(repository.folder)), file=path.name)
        return Location(Repository(path.parent), file=path.name)

    def _source(self, path: Path) -> str:
        return pinned_source(self._location(path))

    def _label(self, path: Path) -> str:
        repository = self._location(path).repository
        return f"{repository.name}/{path.relative_to(repository.folder)}" if repository.hub else str(path)

    @functools.cached_property
    def _neighbours(self) -> list[models_dir.Neighbour]:
        if self._folder is not None:
            found = models_dir.under(self._folder)
        else:
            found = [] if self._file.location.repository.hub else models_dir.around(self._path)
        return [neighbour for neighbour in found if neighbour.path != self._path]

    @functools.cached_property
    def _possible_components(self) -> list[tuple[Path, Hashable]]:
        """Each with its layout. Checking the headers of hundreds of files in full would take seconds."""
        paths = [path for path, may_be_a_component in self._neighbours if may_be_a_component]
        return [(path, layout) for path in paths if (layout := layout_of(path))]


def _is_vision_tower(path: Path) -> bool:
    return "mmproj" in path.name.lower()
