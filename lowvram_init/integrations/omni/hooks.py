"""Wrap the engine's and the HTTP server's own functions. Another loader's stages pass through them unchanged.

A function that has moved is left alone here, and is reported when somebody asks for lowvram.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from lowvram_init.integrations.omni.entry import RUNNER


def _is_ours(config: Any) -> bool:
    return getattr(config, "diffusion_model_runner_cls", None) == RUNNER


def _wrap(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the stock function, and then its arguments."""
    if hasattr(module, name):
        wrapt.wrap_function_wrapper(module, name, lambda stock, _, args, kwargs: wrapper(stock, *args, **kwargs))


def wrap_diffusion_engine(module: ModuleType) -> None:
    def preparing(stock: Callable[[Any], Any], od_config: Any) -> Any:
        if not _is_ours(od_config):
            return stock(od_config)
        from lowvram_init.integrations.omni.admission import Admission

        return Admission(module, od_config, stock(od_config))

    def can_cancel(stock: Callable[[Any], bool], od_config: Any) -> bool:
        if not _is_ours(od_config):
            return stock(od_config)
        from lowvram_init.integrations.omni import admission

        return stock(od_config) or admission.can_cancel(od_config)

    _wrap(module, "get_diffusion_pre_process_func", preparing)
    _wrap(module, "supports_request_cancellation", can_cancel)


def wrap_api_server(module: ModuleType) -> None:
    def serve_http(stock: Callable[..., Any], app: Any, *args: Any, **kwargs: Any) -> Any:
        stages = getattr(app.state, "stage_configs", None) or ()
        if stages and all(_is_ours(getattr(stage, "diffusion_config", None)) for stage in stages):
            from lowvram_init.integrations.server.app import extend

            extend(app)
        return stock(app, *args, **kwargs)

    _wrap(module, "serve_http", serve_http)
