"""One vLLM-Omni worker in this process, with no engine or server, for the commands."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, first_line
from lowvram_init.hosts.omni import entry, seams
from lowvram_init.loading import Load


def stay_local() -> None:
    """A command serves nobody: keep vLLM's sockets on loopback, and its usage reporting off."""
    for name, value in {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def open_worker(repository: Repository, stock: bool = False, **config: Any) -> Iterator[Any]:
    """A worker that has not loaded its model yet. `config` is for `OmniDiffusionConfig`."""
    stay_local()
    seams.check()
    from vllm_omni.diffusion.data import OmniDiffusionConfig
    from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker

    repository.read_json(repository.folder / next((n for n in repository.names() if n.endswith("model_index.json")), "config.json"))
    runner = None if stock else entry.RUNNER
    model = repository.name if stock and repository.hub else str(repository.readable_folder)
    try:
        od_config = OmniDiffusionConfig(model=model, num_gpus=1, diffusion_model_runner_cls=runner, **config)
        od_config.enrich_config()
    except ValueError as error:
        raise CheckpointError(
            f"vLLM-Omni cannot read {repository.folder} ({first_line(error)}). Try --backend diffusers."
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/store"  # a TCP store would listen on every interface
        worker = DiffusionWorker(0, 0, od_config, True, rendezvous, set_proc_title=False)
        try:
            if not stock:
                worker.model_runner.repository = repository
            yield worker
        finally:
            worker.shutdown()


def prepare(worker: Any, imagined: bool) -> Load:
    from vllm.config import set_current_vllm_config
    from vllm_omni.diffusion.forward_context import set_forward_context

    context = set_forward_context(vllm_config=worker.vllm_config, omni_diffusion_config=worker.od_config)
    with context, set_current_vllm_config(worker.vllm_config):
        load: Load = worker.model_runner.prepare(imagined=imagined)[1]
    return load
