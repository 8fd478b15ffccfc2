"""Single files say how they were trained, with empty tensors or in their headers. The base's configs then follow."""

import inspect
import json
from typing import Any, NamedTuple

from lowvram_init.checkpoint.files import WeightFile
from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.suffixes import is_safetensors
from lowvram_init.errors import CheckpointError, OptionError
from lowvram_init.system.log import logger

_SCHEDULER = "scheduler/scheduler_config.json"
_PREDICTION_KEYS = ("modelspec.predict_key", "modelspec.prediction_type")  # ComfyUI writes one, and kohya the other.


class _Setting(NamedTuple):
    file: str | None  # None stands for the component's own config.
    key: str
    value: object
    with_it: tuple[tuple[str, object], ...] = ()


_MARKERS = {
    "v_pred": _Setting(_SCHEDULER, "prediction_type", "v_prediction"),
    # SDXL's usual spacing starts below the last timestep, which is the only one with no signal.
    "ztsnr": _Setting(_SCHEDULER, "rescale_betas_zero_snr", True, (("timestep_spacing", "trailing"),)),
    "__index_timestep_zero__": _Setting(None, "zero_cond_t", True),
}


def without_markers(tensors: Checkpoint) -> Checkpoint:
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in _MARKERS}


def apply_markers(tensors: Checkpoint, repository: Repository, subfolder: str, class_name: str, alone: bool) -> None:
    """A model that is loaded `alone` will meet a scheduler that is not ours to set, so there the base must agree."""
    for marker, file in _markers(tensors, class_name).items():
        setting = _MARKERS[marker]
        path = repository.folder / (setting.file or f"{subfolder}/config.json".lstrip("/"))
        if not path.exists() or repository.read_config(path).get(setting.key) == setting.value:
            continue
        in_index = (repository.pipeline_index() or {}).get("scheduler") if setting.file else None
        owner = str(in_index[1] if in_index else repository.read_json(path).get("_class_name"))
        if (alone and setting.file) or not _takes(owner, setting.key):
            raise CheckpointError(
                f"{file.path} is marked {marker}, so its images would be wrong under the {owner} of {path}. Use a base "
                f'model whose {path.name} has "{setting.key}": {json.dumps(setting.value)}, in a class that takes it.'
            )
        values = {setting.key: setting.value, **dict(setting.with_it)}
        repository.amend(path, values)
        logger.info("%s is marked %s, so %s gets %s.", file.path.name, marker, owner, json.dumps(values))


def refuse_other_scheduler(repository: Repository, scheduler: Any) -> None:
    """One that the user has built must follow the markers too."""
    amended = repository.amendments.get(repository.folder / _SCHEDULER, {}) if scheduler is not None else {}
    for marker, setting in _MARKERS.items():
        if setting.key in amended and scheduler.config.get(setting.key) != setting.value:
            raise OptionError(
                f"The UNet's file is marked {marker}, so its images would be wrong under this scheduler. Build that "
                f"with {setting.key}={setting.value!r}, or leave it out."
            )


def _markers(tensors: Checkpoint, class_name: str) -> dict[str, WeightFile]:
    # An all-in-one file's markers are about its denoiser, and say nothing of its encoders or its VAE.
    if "UNet" not in class_name and "Transformer" not in class_name:
        return {}
    found = {leaf: tensor.file for name, tensor in tensors.items() if (leaf := name.rpartition(".")[2]) in _MARKERS}
    if "UNet" in class_name:
        for file in {tensor.file for tensor in tensors.values()}:
            header = parse_header(file).metadata if is_safetensors(file.path.name) else {}
            if any(header.get(key) in ("v", "v_prediction") for key in _PREDICTION_KEYS):
                found["v_pred"] = file
    return found


def _takes(class_name: str, key: str) -> bool:
    """diffusers passes over a setting that the class does not have."""
    import diffusers

    cls = getattr(diffusers, class_name, None)
    return cls is not None and key in inspect.signature(cls.__init__).parameters
