"""Take over `from_pretrained` while somebody else's constructor runs."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from lowvram_init.errors import CheckpointError
from lowvram_init.integrations.huggingface.models import build_deferred
from lowvram_init.model.assembly import BuildContext
from lowvram_init.system.dtypes import parse_dtype
from lowvram_init.system.patching import patched

# Arguments of `from_pretrained` that say how to fetch or where to put weights, which is our business now.
_NOT_FOR_THE_MODEL = (
    "cache_dir", "force_download", "local_files_only", "token", "proxies", "use_safetensors", "low_cpu_mem_usage",
    "device_map", "trust_remote_code", "weights_only", "disable_mmap", "adapter_kwargs", "_from_auto", "_from_pipeline",
    "_commit_hash", "tqdm_class",
)  # fmt: skip
# And those that change how tensors are matched. Such a model loads the ordinary way.
_ONLY_STOCK = {
    "pretrained_model_name_or_path", "state_dict", "key_mapping", "ignore_mismatched_sizes", "output_loading_info",
    "quantization_config", "_adapter_model_path", "gguf_file", "generation_config", "use_kernels",
}  # fmt: skip


@contextlib.contextmanager
def refusing_remote_code() -> Iterator[None]:
    """Some constructors pass `trust_remote_code=True` whatever the user said."""
    from diffusers.utils import dynamic_modules_utils
    from transformers import dynamic_module_utils

    def refuse(class_name: str, module_path: object, **options: object) -> NoReturn:
        raise CheckpointError(
            f"The model asks to run its own code, {class_name} in {Path(str(module_path)).name}. "
            "If you trust it, add --trust-remote-code, or trust_remote_code=True in Python."
        )

    with contextlib.ExitStack() as patches:
        for module in (dynamic_modules_utils, dynamic_module_utils):
            patches.enter_context(patched(module, "get_class_in_module", refuse))
        yield


@contextlib.contextmanager
def deferring_from_pretrained(context: BuildContext) -> Iterator[None]:
    """Inside, `from_pretrained` of any diffusers or transformers model gives a skeleton.

    That of a scheduler follows the markers in the model's files.
    """
    from diffusers import ModelMixin, SchedulerMixin
    from transformers import PreTrainedModel

    thread = threading.get_ident()

    def replacement(base: Any) -> Any:
        stock = vars(base)["from_pretrained"].__func__

        def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
            given = {key for key, value in (kwargs | (kwargs.get("adapter_kwargs") or {})).items() if value}
            plain = len(args) == 1 and args[0] is not None and not _ONLY_STOCK & given
            if threading.get_ident() != thread or context.skeleton.is_paused:
                return stock(cls, *args, **kwargs)
            if not plain:
                context.checkpoints.fetch_everything(kwargs.get("subfolder") or "")
                with context.skeleton.paused():
                    return stock(cls, *args, **kwargs | {"use_safetensors": True})
            kwargs = {key: value for key, value in kwargs.items() if key not in (*_NOT_FOR_THE_MODEL, *_ONLY_STOCK)}
            where = context.checkpoints.locate(args[0], kwargs.pop("subfolder", None), kwargs.pop("revision", None))
            dtypes = [parse_dtype(kwargs.pop(key, None)) for key in ("dtype", "torch_dtype")]
            fallback = None if base is PreTrainedModel else torch.get_default_dtype()
            return build_deferred(context, cls, *where, dtypes[0] or dtypes[1] or fallback, **kwargs)

        return classmethod(from_pretrained)

    stock_scheduler = vars(SchedulerMixin)["from_pretrained"].__func__

    def scheduler_from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        repository = context.checkpoints.repository
        path = repository.folder / (kwargs.get("subfolder") or "") / cls.config_name
        return stock_scheduler(cls, *args, **repository.amendments.get(path, {}) | kwargs)

    with contextlib.ExitStack() as patches:
        patches.enter_context(patched(SchedulerMixin, "from_pretrained", classmethod(scheduler_from_pretrained)))
        for base in (ModelMixin, PreTrainedModel):
            patches.enter_context(patched(base, "from_pretrained", replacement(base)))
        yield
