"""Add our routes to a server whose stages are ours, and wrap the routes that generate."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute, request_response
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from lowvram_init.adapters.folder import LoraFolder
from lowvram_init.integrations.omni import status_board
from lowvram_init.integrations.plugin import ANY_MODEL, LOAD_FORMAT
from lowvram_init.integrations.server.engine_client import EngineClient, read_defaults
from lowvram_init.integrations.server.fields import CompletedRequest, ServerSettings
from lowvram_init.planning.options import Options
from lowvram_init.system import host_memory

Handler = Callable[[Request], Awaitable[Response]]
_SYNC_VIDEO = "/v1/videos/sync"
_GENERATING = ("/v1/images/generations", "/v1/images/edits", "/v1/chat/completions", "/v1/videos", _SYNC_VIDEO)


def extend(app: Any) -> None:
    """Call it once the app has its engine. vLLM asks for the API key on every path under /v1, and so on ours."""
    state = app.state
    options = Options.parse(state.stage_configs[0].diffusion_config.additional_config.get(LOAD_FORMAT))
    defaults = read_defaults(state.args.default_sampling_params)
    client = EngineClient(state.diffusion_engine, defaults)
    models = state.openai_serving_models.base_model_paths
    names = [model.name for model in models]
    models[1:] = [model for model in models[1:] if model.name != ANY_MODEL]
    settings = ServerSettings(options, names, defaults.get("0", {}).get("seed"))
    for route in app.routes:
        if isinstance(route, APIRoute) and route.path in _GENERATING and "POST" in route.methods:
            route.app = request_response(_wrapped(route.get_route_handler(), settings, route.path))

    @app.get("/v1/loras")
    def list_loras() -> dict[str, object]:
        """The names that a request's `lora` can give."""
        names = LoraFolder(options.lora_dir).names() if options.lora_dir else []
        return {"object": "list", "data": [{"name": name} for name in names]}

    @app.get("/v1/status")
    async def show_status() -> dict[str, object]:
        """The queue, the running step and the memory."""
        return _status(client.unfinished)


def _status(unfinished: int) -> dict[str, object]:
    board = status_board.latest()
    status = {"unfinished": unfinished, "host_mib": host_memory.resident()[0] >> 20}
    if board is None:
        return status | dict.fromkeys(("running", "waiting", "step", "steps", "card"))
    sizes = {f"{name}_mib": getattr(board, name) >> 20 for name in ("allocated", "reserved", "free", "total")}
    return status | {
        "running": board.running,
        "waiting": max(0, unfinished - board.running),
        "step": board.step if board.running else None,
        "steps": (board.steps or None) if board.running else None,
        "card": sizes | {"released": bool(board.released)},
    }


def _wrapped(stock: Handler, settings: ServerSettings, path: str) -> Handler:
    @with_cancellation
    async def until_the_client_goes(raw_request: Request) -> Response:
        return await stock(raw_request)

    async def handle(original: Request) -> Response:
        request = CompletedRequest(original, settings)
        if path == _SYNC_VIDEO:  # Upstream's other routes already end when their client goes.
            await request.form()
            response = await until_the_client_goes(raw_request=request) or Response()
        else:
            response = await stock(request)
        return _with_seeds(response, request) if response.status_code == 200 else response

    return handle


def _with_seeds(response: Response, request: CompletedRequest) -> Response:
    """Every response has the first in a header. One in JSON also has each image's beside the image."""
    if request.seed is None:
        return response
    if response.media_type == JSONResponse.media_type and (answer := json.loads(bytes(response.body))):
        contents = [choice["message"]["content"] for choice in answer.get("choices", ())]
        images = answer.get("data") or [part for content in contents if isinstance(content, list) for part in content]
        for index, image in enumerate(images):  # A layered model gives several for each seed.
            image["seed"] = request.seed + index * request.count // len(images)
        headers = {name: value for name, value in response.headers.items() if name != "content-length"}
        response = JSONResponse(answer | {"seed": request.seed}, headers=headers, background=response.background)
    response.headers["X-Seed"] = str(request.seed)
    return response
