"""Carry `load_format="lowvram"` to the diffusion stages. vLLM-Omni drops it on the way."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lowvram_init.errors import LowVramError, OptionError, UnsupportedError
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.planning.quantization import read_quantization

if TYPE_CHECKING:
    from lowvram_init.checkpoint.repository import Repository

RUNNER = "lowvram_init.integrations.omni.runner.LowVramRunner"
# The stage's own field has a default, which hides whether the user gave the flag.
UTILIZATION_KEY = "lowvram_gpu_memory_utilization"
_ORIGINAL_KEY = "lowvram_original_model"
_MARK = "lowvram_wrapper"
_DOWNLOAD_SECONDS = 7 * 24 * 3600
_originals: dict[str, list[str]] = {}  # the model and commit behind each placeholder folder that upstream was given


def wrap_resolver(module: ModuleType) -> None:
    stock = getattr(module, "resolve_omni_config", None)
    if stock is None or hasattr(stock, _MARK):
        return  # the guard reports a missing patch point, and only to those who ask for lowvram

    @functools.wraps(stock)
    def resolve_omni_config(*args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("cli_overrides") or {}
        if given.get("load_format") == LOAD_FORMAT and given.get("quantization") is not None:
            kwargs["cli_overrides"] = {
                **given,
                "quantization": in_upstream_form(read_quantization(given["quantization"])),
            }
        resolution = stock(*args, **kwargs)
        formats = []
        for stage in getattr(resolution, "stage_configs", ()):
            own = (kwargs.get("stage_overrides") or {}).get(str(getattr(stage, "stage_id", 0)), {})
            from_file = getattr(getattr(stage, "load_config", None), "load_format", None)
            formats.append(own.get("load_format") or _unless_auto(given.get("load_format")) or from_file)
            if formats[-1] == LOAD_FORMAT:
                _claim(stage, str(args[0] if args else kwargs.get("model")))
        path = kwargs.get("deploy_config_path")
        meant = _asks_for_lowvram({"load_format": given.get("load_format"), "deploy_config": path})
        if meant and LOAD_FORMAT not in formats and "load_format" not in str(kwargs.get("stage_overrides")):
            raise OptionError(
                f"{path or 'load_format'} seems to ask for lowvram, but no stage gets it, so the stock loader would "
                "run. Write it exactly as lowvram, and in a deploy file under a stage_id that is a bare number."
            )
        if path and LOAD_FORMAT in formats:
            from lowvram_init.integrations.omni.spelling import check_deploy_file

            check_deploy_file(str(path))
        return resolution

    setattr(resolve_omni_config, _MARK, True)
    for name, other in list(sys.modules.items()):  # some modules hold it by name
        if name.startswith("vllm_omni") and getattr(other, "__dict__", {}).get("resolve_omni_config") is stock:
            vars(other)["resolve_omni_config"] = resolve_omni_config


def _unless_auto(load_format: object) -> object:
    return None if load_format == "auto" else load_format


def in_upstream_form(value: Any) -> Any:
    from lowvram_init.quant.formats.torchao import is_torchao_config

    def one(item: Any) -> Any:
        if is_torchao_config(item):
            from torchao.core.config import config_to_dict

            # As text: upstream flattens any dataclass on its way to the stage.
            return {"method": "torchao", "torchao_config": json.dumps(config_to_dict(item))}
        if isinstance(item, str):
            return None if item.lower() == "none" else {"method": item}
        return item

    if isinstance(value, Mapping) and not {"method", "quant_method"} & set(value):
        return {name: one(item) for name, item in value.items()}
    return value if isinstance(value, str) else one(value)


def _claim(stage: Any, model: str) -> None:
    from lowvram_init.integrations.omni import served_file
    from lowvram_init.integrations.omni.spelling import refuse_misplaced
    from lowvram_init.planning.options import Options

    if not hasattr(stage, "stage_type"):
        raise patch_points.refusal(["a resolved stage has no stage_type"])
    if stage.stage_type != "diffusion":
        return  # the other stages load through vLLM's own registry
    patch_points.check()
    try:
        config, utilization = stage.diffusion_config, stage.cache_config.gpu_memory_utilization
        runner, extra = config.diffusion_model_runner_cls, dict(config.additional_config or {})
    except AttributeError as error:
        raise patch_points.refusal([f"a resolved diffusion stage has no {error.name}"]) from error
    if runner not in (None, RUNNER):
        raise UnsupportedError(f"diffusion_model_runner_cls={runner!r} replaces lowvram's runner. Leave one out.")
    given = {
        key: value for key, value in extra.items() if key not in (UTILIZATION_KEY, _ORIGINAL_KEY, served_file.NOTES_KEY)
    }
    refuse_misplaced(given, "additional_config", "additional_config")
    options = Options.parse(extra.get(LOAD_FORMAT), gpu_memory_utilization=utilization)  # before any worker starts
    extra = served_file.stage_config(model, extra, options)
    config.diffusion_model_runner_cls = RUNNER
    config.additional_config = extra | {UTILIZATION_KEY: utilization, _ORIGINAL_KEY: _originals.get(model)}


def open_repository(config: Any) -> "Repository":
    """In a worker: the model that the user named, which `config.model` may only stand in for."""
    from lowvram_init.checkpoint.repository import Repository
    from lowvram_init.integrations.omni.served_file import NOTES_KEY

    if original := config.additional_config.get(_ORIGINAL_KEY):
        repository = Repository(*original)
        config.model = str(repository.readable_folder)  # a worker on another host has its own cache
    else:
        repository = Repository(config.model, config.revision)
    repository.notes = tuple(config.additional_config.get(NOTES_KEY, ()))
    return repository


def guard_engine(module: ModuleType) -> None:
    for name in ("Omni", "AsyncOmni"):
        cls = vars(module).get(name)
        if isinstance(cls, type) and cls.__module__ == module.__name__:
            _guard(cls)


def _guard(cls: Any) -> None:
    stock = cls.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if not _asks_for_lowvram(kwargs):
            stock(self, *args, **kwargs)
            return
        patch_points.check()
        if not hasattr(sys.modules["vllm_omni.engine.omni_engine_base"].resolve_omni_config, _MARK):
            raise patch_points.refusal(["the engine no longer resolves its config through resolve_omni_config"])
        # Downloads, and the writing of a cache entry, are part of a stage's start.
        kwargs = {"init_timeout": _DOWNLOAD_SECONDS, "stage_init_timeout": _DOWNLOAD_SECONDS} | kwargs
        with _opened(args[0] if args else kwargs.get("model"), kwargs) as model:
            if args:
                args = (model, *args[1:])
            elif "model" in kwargs:
                kwargs["model"] = model
            try:
                stock(self, *args, **kwargs)
            except RuntimeError as error:
                if isinstance(error.__cause__, LowVramError):  # the engine wraps whatever its thread raised
                    raise error.__cause__ from None
                raise

    cls.__init__ = __init__


def _asks_for_lowvram(kwargs: Mapping[str, Any]) -> bool:
    """Read loosely, and without upstream's parsers, which may be what has moved."""
    if _unless_auto(kwargs.get("load_format")) is not None:
        return str(kwargs["load_format"]).strip().lower() == LOAD_FORMAT
    text = str(kwargs.get("stage_overrides"))
    with contextlib.suppress(OSError, TypeError):
        text += "\n" + Path(kwargs.get("deploy_config")).read_text(errors="replace")  # type: ignore[arg-type]
    return any("load_format" in line and LOAD_FORMAT in line.partition("#")[0].lower() for line in text.splitlines())


def _opened(model: Any, kwargs: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    if is_our_file(model, kwargs):
        return serving_file(os.fspath(model), kwargs)
    return contextlib.nullcontext(None if model is None else _readable(model, kwargs))


def is_our_file(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """With a class's name, upstream opens a single file in its own way."""
    from lowvram_init.integrations.single_files.model_file import is_model_file

    return bool(model) and _asks_for_lowvram(kwargs) and not kwargs.get("model_class_name") and is_model_file(model)


@contextlib.contextmanager
def serving_file(model: str, kwargs: Mapping[str, Any]) -> Iterator[str]:
    """Gives the folder to start an engine with."""
    from lowvram_init.integrations.omni.folder_check import refuse_quantized_components
    from lowvram_init.integrations.omni.served_file import ServedFile

    file = ServedFile(model, kwargs)
    base = file.base
    refuse_quantized_components(base)
    _originals[file.folder] = [base.name, base.hub.commit] if base.hub else [str(base.folder)]
    with file.starting():
        yield file.folder


def _readable(model: Any, kwargs: Mapping[str, Any]) -> Any:
    """Folders that lowvram takes and upstream's own readers do not: `~`, a cache entry, byte-order marks."""
    from lowvram_init.integrations.omni.folder_check import refuse_quantized_components
    from lowvram_init.integrations.single_files import open_model

    local = os.path.exists(os.path.expanduser(model)) or str(model).startswith(("/", ".", "~"))
    if not local:
        return _without_weights(model, kwargs)
    if os.path.isfile(model) and kwargs.get("model_class_name"):
        return model
    repository = open_model(model, kwargs.get("revision"))
    refuse_quantized_components(repository)
    folder = repository.readable_folder
    if folder != repository.folder:
        _originals[str(folder)] = [str(repository.folder)]
    return model if folder == Path(os.path.abspath(model)) else str(folder)


def _without_weights(model: str, kwargs: Mapping[str, Any]) -> str:
    """A Hub pipeline's snapshot, with its small files only.

    Given the id, upstream would download every file of `main`, in silence, before we could say that it does not fit.
    """
    from vllm import envs

    from lowvram_init.integrations.omni.folder_check import refuse_quantized_components
    from lowvram_init.integrations.single_files import open_model

    if "://" in model or envs.VLLM_USE_MODELSCOPE:
        return model
    repository = open_model(model, kwargs.get("revision"))
    if repository.hub is None or "model_index.json" not in repository.names():
        return model  # other layouts are opened in ways that only their own code knows
    refuse_quantized_components(repository)
    _originals[str(repository.readable_folder)] = [model, repository.hub.commit]
    return str(repository.readable_folder)
