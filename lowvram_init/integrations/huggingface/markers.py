"""Single files say how they were trained, with empty tensors or in their headers. The base's configs must agree."""

import json
from typing import NamedTuple

from lowvram_init.checkpoint.header import parse_header
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.checkpoint.suffixes import is_safetensors
from lowvram_init.errors import CheckpointError

_SCHEDULER = "scheduler/scheduler_config.json"
_PREDICTION_KEYS = ("modelspec.predict_key", "modelspec.prediction_type")  # ComfyUI writes one, and kohya the other.


class _Setting(NamedTuple):
    file: str | None  # None stands for the component's own config.
    key: str
    value: object


_MARKERS = {
    "v_pred": _Setting(_SCHEDULER, "prediction_type", "v_prediction"),
    "ztsnr": _Setting(_SCHEDULER, "rescale_betas_zero_snr", True),
    "__index_timestep_zero__": _Setting(None, "zero_cond_t", True),
}


def without_markers(tensors: Checkpoint, repository: Repository, subfolder: str, class_name: str) -> Checkpoint:
    markers = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] in _MARKERS}
    found = {name.rpartition(".")[2]: tensor.file for name, tensor in markers.items()}
    if "UNet" in class_name:
        for file in {tensor.file for tensor in tensors.values()}:
            header = parse_header(file).metadata if is_safetensors(file.path.name) else {}
            if "v" in (header.get(key) for key in _PREDICTION_KEYS):
                found["v_pred"] = file
    # An all-in-one file's markers are about its denoiser, and say nothing of its encoders or its VAE.
    is_denoiser = "UNet" in class_name or "Transformer" in class_name
    for marker, file in found.items() if is_denoiser else ():
        setting = _MARKERS[marker]
        path = repository.folder / (setting.file or f"{subfolder}/config.json".lstrip("/"))
        if path.exists() and repository.read_json(path).get(setting.key) != setting.value:
            raise CheckpointError(
                f"{file.path} is marked {marker}, so its images would be wrong under {path}. Use a base model whose "
                f'{path.name} has "{setting.key}": {json.dumps(setting.value)}, or set that in a copy of this one.'
            )
    return {name: tensor for name, tensor in tensors.items() if name not in markers}
