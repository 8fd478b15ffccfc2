"""The release's FL2VA and Ref2VA folders, in the terms of diffusers' classes."""

import contextlib
import hashlib
import inspect
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers

from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.repository import Repository
from lowvram_init.integrations.families.family import Components
from lowvram_init.system.folders import user_cache

INDEX, RELEASE = "model_index.json", "_minimax_h3"
SCHEDULERS = {"video": "scheduler", "audio": "audio_scheduler"}
_SHIFTS = {"video": 12.0, "audio": 3.0}
# The keys of the release's configs, and diffusers' for the same.
_DIT_SETTINGS = {
    "token_refiner_num_layers": "num_refiner_layers", "ffn_hidden_size": "ffn_dim", "latents_dim": "in_channels",
    "audio_latents_dim": "audio_in_channels", "timestep_input_dim": "freq_dim",
    "time_embed_hidden_size": "time_embed_hidden_dim", "rope_inv_freq_len": "rope_freq_dim",
}  # fmt: skip
_VAE_SETTINGS = {
    "num_res_blocks": "layers_per_block", "space_down": "spatial_downsample_factors",
    "time_down": "temporal_downsample_factors", "padding_mode": "spatial_padding_mode",
    "vae_clip_length": "clip_length", "vae_token_drop": "token_drop", "sample_rate": "sampling_rate",
    "num_layers": "decoder_num_layers", "heads": "decoder_num_attention_heads",
    "dim_head": "decoder_attention_head_dim", "rope_theta": "decoder_rope_theta",
    "rope_dim_ratio": "decoder_rope_dim_ratio",
}  # fmt: skip
_LINKED = {"tokenizer": "Qwen2TokenizerFast", "processor": "Qwen3VLProcessor"}


def description(repository: Repository) -> dict[str, Any]:
    """What the index says of its partition. It is empty unless the model's folder is one."""
    index = repository.read_json(repository.folder / INDEX) if INDEX in repository.names() else {}
    return dict(index.get(RELEASE) or {})


def vae_settings(cls: Any, repository: Repository, subfolder: str) -> dict[str, Any]:
    """The release spreads them over a wrapper's config and the wrapped model's."""
    found: dict[str, Any] = {}
    for name in ("metadata.json", "source/config.json"):
        if (path := repository.folder / subfolder / name).exists():
            values = repository.read_json(path)
            found |= values | values.get("metadata", {}).get("kwargs", {}) | values.get("vit_decoder_kwargs", {})
    found |= repository.read_json(repository.folder / subfolder / "config.json")
    if "ch_mult" in found:
        found["block_out_channels"] = [found["ch"] * factor for factor in found["ch_mult"]]
    return _settings(cls, found, _VAE_SETTINGS)


def vae_weights(repository: Repository, subfolder: str) -> str:
    """The subfolder that has them."""
    is_wrapped = repository.names(f"{subfolder}/source") and not Location(repository, subfolder).has_safetensors
    return f"{subfolder}/source" if is_wrapped else subfolder


def _settings(cls: Any, config: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    known = inspect.signature(cls.__init__).parameters
    settings = {names.get(key, key): value for key, value in config.items()}
    return {key: value for key, value in settings.items() if key in known and value is not None}


def for_diffusers(repository: Repository, components: Components) -> tuple[Repository, Components]:
    """diffusers has no pipeline for these folders. It gets one of configs in the cache, and their weights from here."""
    release, folder = description(repository), repository.folder
    if not release or "_blocks_class_name" in repository.read_json(folder / INDEX):
        return repository, components
    dit = "transformer_ref" if str(release.get("partition")).lower() == "ref2va" else "transformer"
    files = _configs(repository, dit, _SHIFTS | (release.get("sigma_shift_scales") or {}))
    key = hashlib.sha256(json.dumps([str(folder), files]).encode()).hexdigest()[:16]
    layout = user_cache() / "layouts" / key / folder.name
    if not layout.exists():
        _write(layout, files, folder)
    own = {dit: "transformer", "text_encoder": "text_encoder"}
    own |= {"vae": vae_weights(repository, "video_vae"), "audio_vae": vae_weights(repository, "audio_vae")}
    given = {{"video_vae": "vae", "transformer": dit}.get(name, name): found for name, found in components.items()}
    return Repository(layout), {name: (str(folder / subfolder),) for name, subfolder in own.items()} | given


def _configs(repository: Repository, dit: str, shifts: Mapping[str, float]) -> dict[str, Any]:
    """By the path of each file."""
    dit_config = repository.read_json(repository.folder / "transformer/config.json")
    cls = diffusers.MiniMaxH3Transformer3DModel
    models: dict[str, tuple[Any, dict[str, Any]]] = {dit: (cls, _settings(cls, dit_config, _DIT_SETTINGS))}
    for name, own, vae in (
        ("vae", "video_vae", diffusers.AutoencoderKLMiniMaxH3),
        ("audio_vae", "audio_vae", diffusers.AutoencoderKLMiniMaxH3Audio),
    ):
        models[name] = (vae, vae_settings(vae, repository, own))
    files = {"text_encoder/config.json": repository.read_config(repository.folder / "text_encoder/config.json")}
    classes = _LINKED | {"text_encoder": "Qwen3VLForConditionalGeneration"}
    index: dict[str, Any] = {name: ["transformers", class_name] for name, class_name in classes.items()}
    for name, (model, settings) in models.items():
        files[f"{name}/config.json"] = {"_class_name": model.__name__} | settings
        index[name] = ["diffusers", model.__name__]
    for kind, name in SCHEDULERS.items():
        files[f"{name}/scheduler_config.json"] = {"_class_name": "MiniMaxH3Scheduler", "shift": shifts[kind]}
        index[name] = ["diffusers", "MiniMaxH3Scheduler"]
    return files | {INDEX: {"_class_name": "MiniMaxH3ModularPipeline"} | index}


def _write(layout: Path, files: Mapping[str, Any], release: Path) -> None:
    layout.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=layout.parent) as scratch:
        staged = Path(scratch, layout.name)
        for name, values in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_text(json.dumps(values, indent=1))
        for name in _LINKED:
            (staged / name).symlink_to(release / name)
        with contextlib.suppress(OSError):  # Another process has just written the same.
            staged.rename(layout)
