"""vLLM-Omni's real HTTP server on loopback, in a thread of the test's process. It spares importing vLLM again."""

import asyncio
import contextlib
import gc
import socket
import threading
import time
from unittest import mock

import httpx


def _arguments(words):
    from vllm_omni.entrypoints.cli.serve import OmniServeCommand
    from vllm_omni.utils.tracking_parser import TrackingArgumentParser

    parser = TrackingArgumentParser()
    OmniServeCommand().subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", *map(str, words)])
    arguments.model = arguments.model_tag
    return arguments


@contextlib.contextmanager
def threaded_server(model, *flags):
    """Gives a client. There is no warm-up request."""
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine
    from vllm_omni.entrypoints.openai.api_server import omni_run_server_worker

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    arguments = _arguments([model, "--omni", "--enforce-eager", "--host", "127.0.0.1", "--port", port, *flags])
    loop, on_signal = asyncio.new_event_loop(), []
    loop.add_signal_handler = lambda number, handler: on_signal.append(handler)  # Only the main thread gets signals.
    task = loop.create_task(omni_run_server_worker(f"http://127.0.0.1:{port}", listener, arguments))
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])], daemon=True)
    with (
        listener,
        mock.patch.object(DiffusionEngine, "_dummy_run", lambda self: None),
        mock.patch.object(gc, "freeze"),  # It would keep the model for good.
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        thread.start()
        try:
            while not on_signal and not task.done():
                time.sleep(0.05)
            if task.done():
                task.result()
            yield client
        finally:
            if on_signal:
                loop.call_soon_threadsafe(on_signal[0])
            thread.join(60)
