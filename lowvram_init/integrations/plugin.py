"""The entry point. It imports neither vLLM nor torch, and only waits for the modules that it must reach."""

import functools
import sys
from types import ModuleType

import wrapt

LOAD_FORMAT = "lowvram"
ANY_MODEL = "*"  # With this among its --served-model-name, a server of ours answers to every name.


def _register_loader(module: ModuleType) -> None:
    from lowvram_init.integrations.vllm.loader import LowVramLoader

    module.register_model_loader(LOAD_FORMAT)(LowVramLoader)


def _wrap_resolver(module: ModuleType) -> None:
    from lowvram_init.integrations.omni import entry

    entry.wrap_resolver(module)


def _guard_engine(module: ModuleType) -> None:
    from lowvram_init.integrations.omni import entry

    entry.guard_engine(module)


def _register_formats(module: ModuleType) -> None:
    from lowvram_init.integrations.omni import methods

    methods.register_formats(module)


def _wrap_diffusion_engine(module: ModuleType) -> None:
    from lowvram_init.integrations.omni import hooks

    hooks.wrap_diffusion_engine(module)


def _wrap_api_server(module: ModuleType) -> None:
    from lowvram_init.integrations.omni import hooks

    hooks.wrap_api_server(module)


def check_command_line() -> None:
    """Called as one of vLLM's platform plugins, which load first. Returning None means "not a platform"."""
    if sys.argv[1:2] == ["serve"]:
        from lowvram_init.integrations.command_line import refuse_missing_model

        refuse_missing_model(LOAD_FORMAT, sys.argv[1:])


@functools.cache
def register() -> None:
    """Also called as one of vLLM-Omni's platform plugins, where returning None means "not a platform"."""
    wrapt.register_post_import_hook(_register_loader, "vllm.model_executor.model_loader")
    wrapt.register_post_import_hook(_wrap_resolver, "vllm_omni.config.resolver")
    wrapt.register_post_import_hook(_register_formats, "vllm_omni.quantization.factory")
    wrapt.register_post_import_hook(_wrap_diffusion_engine, "vllm_omni.diffusion.diffusion_engine")
    wrapt.register_post_import_hook(_wrap_api_server, "vllm_omni.entrypoints.openai.api_server")
    # The public classes are the least likely to move, so they are where a moved patch point is noticed.
    wrapt.register_post_import_hook(_guard_engine, "vllm_omni.entrypoints.omni")
    wrapt.register_post_import_hook(_guard_engine, "vllm_omni.entrypoints.async_omni")
