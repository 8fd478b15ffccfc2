"""Serve one file of weights: vLLM-Omni is given its base's folder, and each stage a source for each component."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from lowvram_init.errors import OptionError
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.integrations.single_files.opening import open_configs, refuse_options_for_a_file, with_components
from lowvram_init.planning.options import Options

NOTES_KEY = "lowvram_notes"
# Upstream's calls lie between the place that opens the file and the one that sees its stages, and carry only a folder.
_starting: list["ServedFile"] = []


class ServedFile:
    """The base and the components of a file, chosen once for all ranks."""

    def __init__(self, model: str, engine_arguments: Mapping[str, Any]) -> None:
        self._given = Options.parse((engine_arguments.get("additional_config") or {}).get(LOAD_FORMAT))
        self.base, file = open_configs(model, engine_arguments.get("revision"), self._given.base)
        self._components = with_components(self._given, self.base, file).components
        self.folder = str(self.base.readable_folder)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """The stages that are resolved inside load this file."""
        _starting.append(self)
        try:
            yield
        finally:
            _starting.pop()

    def stage_config(self, model: str, extra: Mapping[str, Any], options: Options) -> dict[str, Any]:
        if model != self.folder:
            raise patch_points.refusal([f"the engine resolves {model}, where it was given {self.folder}"])
        for name in ("base", "models_dir", "components"):
            if getattr(options, name) != getattr(self._given, name):
                raise OptionError(
                    f"For a model that is one file, {name} is needed before any stage is read. Give it in "
                    "--additional-config, and not in a deploy file or in stage overrides."
                )
        chosen = {name: list(sources) for name, sources in self._components.items()}
        own = {**(extra.get(LOAD_FORMAT) or {}), "components": chosen, "base": None, "models_dir": None}
        return {**extra, LOAD_FORMAT: own, NOTES_KEY: list(self.base.notes)}


def stage_config(model: str, extra: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """A stage's `additional_config`, with the sources of the file that is being started, if there is one."""
    if _starting:
        return _starting[-1].stage_config(model, extra, options)
    refuse_options_for_a_file(options, model)
    return dict(extra)
