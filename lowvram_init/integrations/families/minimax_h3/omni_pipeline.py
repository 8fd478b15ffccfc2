"""Build vLLM-Omni's pipeline from the release's folder, from diffusers' or from an export of either.

Upstream reads only a folder that is called FL2VA or Ref2VA, and takes diffusers' for FastH3's. So its constructor gets
a temporary folder of links in that layout, and the weights are then read from where the links lead. The DiT always
loads under diffusers' names, because with the original ones upstream reorders whole tensors, whatever their row order.
"""

import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_omni.diffusion.models.minimax_h3 import minimax_h3_transformer as upstream_dit
from vllm_omni.diffusion.models.minimax_h3 import pipeline_minimax_h3 as upstream
from vllm_omni.model_executor.models.minimax_h3.checkpoint import resolve_minimax_h3_partition

from lowvram_init.checkpoint.location import Location
from lowvram_init.checkpoint.sources import Checkpoint
from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.integrations.families.minimax_h3 import dit_files, omni_vaes
from lowvram_init.integrations.families.minimax_h3.release import INDEX, RELEASE, SCHEDULERS, description
from lowvram_init.integrations.huggingface import converters
from lowvram_init.model.assembly import BuildContext
from lowvram_init.model.checkpoints import CheckpointSet
from lowvram_init.system.device import CPU
from lowvram_init.system.patching import patched

_FOLDERS = {"fl2va": ("FL2VA",), "ref2va": ("Ref2VA",), "combined": ("FL2VA", "Ref2VA")}
_PARTS = ("transformer", "text_encoder", "tokenizer", "processor", "video_vae", "audio_vae")
_FAST_H3 = "fastvideo_inference.json"


def build_pipeline(context: BuildContext, config: Any, construct: Callable[[], Any]) -> Any:
    checkpoints = context.checkpoints
    if not config.model_class_name.startswith("MiniMaxH3"):
        return _build_derived(checkpoints, config, construct)
    is_fast_h3 = _FAST_H3 in checkpoints.repository.names()
    with contextlib.nullcontext() if is_fast_h3 else _as_the_release(checkpoints, config), _our_parts(context):
        pipeline = construct()
        pipeline.weights_sources = [_behind_its_link(source) for source in pipeline.weights_sources]
    if pipeline._fasth3 is not None or pipeline._vdn is not None:
        raise UnsupportedError(
            f"{config.lora_path} is a FastH3 or VDN adapter, which vLLM-Omni adds to whole tensors in the release's "
            "order. Use the stock loader, or a turbo LoRA in the loras option."
        )
    for source in pipeline.weights_sources:
        if source.prefix.removesuffix(".") in pipeline._dit_modules:
            repository, subfolder = checkpoints.locate(source.model_or_path, source.subfolder)
            folder = repository.folder / subfolder
            checkpoints.readers[folder] = functools.partial(_read_dit, folder, config)
            getattr(pipeline, source.prefix.removesuffix("."))._diffusers_weights = True
    if isinstance(pipeline.video_vae, omni_vaes.AutoencoderKLMiniMaxH3):
        pipeline.video_vae.use_tiling = True  # Upstream has just turned it off, and this decoder knows only tiles.
    # Upstream would move the whole encoder to the card, and then pass by the hooks of its call.
    pipeline._encode_text_hidden = functools.partial(_call_encoder, pipeline.text_encoder)
    pipeline._prepare_request_inputs = functools.partial(_with_a_ratio, pipeline._prepare_request_inputs)
    return pipeline


def _build_derived(checkpoints: CheckpointSet, config: Any, construct: Callable[[], Any]) -> Any:
    """A pipeline that upstream has built on this one loads as upstream wrote it, from the release's files alone."""
    pipeline = construct()
    sources = [source for source in pipeline.weights_sources if source.prefix == "transformer."]
    opened = [checkpoints.open(*checkpoints.locate(source.model_or_path, source.subfolder)) for source in sources]
    is_changed = any(not (tensor.is_plain or tensor.file.trusted) for own in opened for tensor in own.values())
    if is_changed or checkpoints.replaced or checkpoints.changes:
        raise UnsupportedError(
            f"{config.model_class_name} takes the release's order of the DiT's rows for granted. Give it the release's "
            "own files, with no components or loras."
        )
    return pipeline


def _with_a_ratio(prepare: Callable[[Any, Any], Any], prompt: Any, sampling: Any) -> Any:
    """Upstream refuses a request from text that names no aspect ratio, even where its size makes one needless."""
    sampling.extra_args = {"aspect_ratio": "16:9"} | dict(sampling.extra_args or {})
    return prepare(prompt, sampling)


def _call_encoder(encoder: Any, ids: Any, vision: dict[str, Any]) -> Any:
    return encoder(ids, **vision)


def _complete_dit_config(settings: dict[str, Any], checkpoints: CheckpointSet, folder: Path) -> None:
    """Upstream finds none in a folder above FL2VA, and diffusers' leaves out what follows from the width."""
    if not settings:
        settings.update(checkpoints.repository.read_config(folder / "config.json"))
    if "hidden_size" in settings:
        settings.setdefault("adaln_out_features", 18 * settings["hidden_size"])
        settings.setdefault("final_adaln_out_features", 2 * settings["hidden_size"])


def _read_dit(folder: Path, config: Any, tensors: Checkpoint) -> Checkpoint:
    """Tensors that have diffusers' names already pass unchanged."""
    settings = vars(upstream_dit.MiniMaxH3DiTArchConfig.from_mapping(config.tf_model_config.params))
    stacked = dit_files.read_dit(tensors, settings | {"_name_or_path": folder})
    return converters.convert(stacked, dit_files.to_diffusers, settings) or stacked


@contextlib.contextmanager
def _our_parts(context: BuildContext) -> Iterator[None]:
    """diffusers' VAEs, and no cache of the AdaLNs' outputs, which would keep 256 MiB of the card outside the plan."""
    cache = upstream_dit.MiniMaxH3RuntimeAdalnCache
    video = functools.partial(_vae, context, omni_vaes.AutoencoderKLMiniMaxH3, upstream.MiniMaxH3VideoVAE)
    audio = functools.partial(_vae, context, omni_vaes.AutoencoderKLMiniMaxH3Audio, upstream.MiniMaxH3AudioVAE)
    with (
        patched(upstream_dit, "MiniMaxH3RuntimeAdalnCache", lambda **ignored: cache(max_bytes=0)),
        patched(upstream, "MiniMaxH3VideoVAE", video),
        patched(upstream, "MiniMaxH3AudioVAE", audio),
    ):
        yield


def _vae(context: BuildContext, ours: type, stock: type, path: str, trust_remote_code: bool, **options: Any) -> Any:
    folder = _target(Path(path))
    repository, subfolder = context.checkpoints.locate(folder.parent, folder.name)
    if (vae := omni_vaes.build_vae(context, ours, repository, subfolder)) is not None:
        return vae
    if not trust_remote_code:
        raise CheckpointError(
            f"{repository.folder / subfolder} holds a VAE that only its own code can build. If you trust that code, "
            "add --trust-remote-code. Or give ComfyUI's file for it in the components option."
        )
    context.checkpoints.fetch_everything(subfolder)
    with context.skeleton.paused():  # That code reads its own files, whole.
        return stock(str(folder), trust_remote_code=True, **options | {"device": CPU, "load_device": CPU})


def _target(path: Path) -> Path:
    """Only our own links are followed, so that the path stays inside the model's folder."""
    return path.readlink() if path.is_symlink() and path.parents[1].name.startswith("lowvram-h3-") else path


def _behind_its_link(source: Any) -> Any:
    folder = _target(Path(source.model_or_path, source.subfolder))
    return dataclasses.replace(source, model_or_path=str(folder.parent), subfolder=folder.name)


@contextlib.contextmanager
def _as_the_release(checkpoints: CheckpointSet, config: Any) -> Iterator[None]:
    partition = resolve_minimax_h3_partition("", config.task_type, auto_partition=_usual_partition(checkpoints))
    partition = "combined" if config.task_type == "combined" else partition
    with tempfile.TemporaryDirectory(prefix="lowvram-h3-") as root:
        for name in _FOLDERS[partition]:
            find = _diffusers_parts if _has_diffusers_dit(checkpoints) else _release_parts
            release, parts = find(checkpoints, name)
            Path(root, name).mkdir()
            Path(root, name, INDEX).write_text(json.dumps({RELEASE: release}))
            _complete_dit_config(config.tf_model_config.params, checkpoints, parts["transformer"])
            for part, folder in parts.items():
                Path(root, name, part).symlink_to(folder)
        with (
            patched(upstream, "is_minimax_h3_modular", lambda *args: False),
            patched(upstream, "_minimax_h3_partition_for_task", lambda *args: partition),
            patched(upstream, "_resolve_minimax_h3_model_root", lambda *args, **kwargs: Path(root)),
        ):
            yield


def _usual_partition(checkpoints: CheckpointSet) -> str:
    """One DiT, where upstream would load both. Only their names tell ComfyUI's two files apart."""
    replacement = checkpoints.replaced.get(checkpoints.repository.folder / "transformer", {})
    is_for_references = any("ref2va" in tensor.path.name.lower() for tensor in replacement.values())
    by_name = "ref2va" if is_for_references else "fl2va"
    return str(description(checkpoints.repository).get("partition", by_name)).lower()


def _has_diffusers_dit(checkpoints: CheckpointSet) -> bool:
    """The published repository has both layouts, and somebody may have downloaded the weights of only one."""
    repository = checkpoints.repository
    if description(repository) or "config.json" not in repository.names("transformer"):
        return False
    has_weights = Location(repository, "transformer").has_safetensors
    return has_weights or bool(checkpoints.replaced) or not Location(repository, "FL2VA/transformer").has_safetensors


def _diffusers_parts(checkpoints: CheckpointSet, name: str) -> tuple[dict[str, Any], dict[str, Path]]:
    repository = checkpoints.repository
    folders = {part: part for part in _PARTS} | {"video_vae": "vae"}
    replaced = {folder.name for folder in checkpoints.replaced}
    if name == "Ref2VA" and ("transformer_ref" in replaced or "transformer" not in replaced):
        folders["transformer"] = "transformer_ref"
    shifts = {}
    for kind, scheduler in SCHEDULERS.items():
        shifts[kind] = repository.read_json(repository.folder / scheduler / "scheduler_config.json")["shift"]
    release = {"partition": name.lower(), "sigma_shift_scales": shifts}
    return release, {part: repository.readable_folder / folder for part, folder in folders.items()}


def _release_parts(checkpoints: CheckpointSet, name: str) -> tuple[dict[str, Any], dict[str, Path]]:
    repository, own = checkpoints.repository, description(checkpoints.repository).get("partition")
    if own is None:
        folder = repository.readable_folder / name
    else:
        folder = repository.readable_folder if own.lower() == name.lower() else repository.folder.parent / name
    return repository.read_json(folder / INDEX).get(RELEASE) or {}, {part: folder / part for part in _PARTS}
