"""One vLLM-Omni worker in this process, with no engine or server, for the commands."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.errors import CheckpointError, UnsupportedError, first_line
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.omni import entry
from lowvram_init.integrations.omni.cardless import cpu_as_platform
from lowvram_init.integrations.omni.folder_check import refuse_quantized_components
from lowvram_init.integrations.plugin import LOAD_FORMAT
from lowvram_init.loading.model_loader import Loader
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.planning.request import Request


def stay_local() -> None:
    """Keep vLLM's inner sockets on loopback, and its usage reporting off."""
    for name, value in {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}.items():
        os.environ.setdefault(name, value)


def run_command_line(command: list[str]) -> None:
    """As the `vllm` program would."""
    stay_local()
    sys.argv[:] = command
    from vllm.entrypoints.cli.main import main

    main()


def import_worker() -> None:
    stay_local()
    patch_points.check()


@contextlib.contextmanager
def open_worker(repository: Repository, stock: bool = False, **config: Any) -> Iterator[Any]:
    """A worker that has not loaded its model yet. `config` is for `OmniDiffusionConfig`."""
    import_worker()
    from vllm_omni.diffusion.data import OmniDiffusionConfig
    from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker

    if not stock:
        refuse_quantized_components(repository)
    runner = None if stock else entry.RUNNER
    model = repository.name if stock and repository.hub else str(repository.readable_folder)
    try:
        od_config = OmniDiffusionConfig(model=model, num_gpus=1, diffusion_model_runner_cls=runner, **config)
        od_config.enrich_config()
    except ValueError as error:
        raise CheckpointError(
            f"vLLM-Omni cannot read {repository.folder} ({first_line(error)}). Try --backend diffusers."
        ) from error
    with tempfile.TemporaryDirectory() as folder, cpu_as_platform():
        rendezvous = f"file://{folder}/store"  # a TCP store would listen on every interface
        worker = DiffusionWorker(0, 0, od_config, True, rendezvous, set_proc_title=False)
        try:
            if not stock:
                worker.model_runner.repository = repository
            yield worker
        finally:
            worker.shutdown()


def prepare(worker: Any, plan_only: bool) -> tuple[Any, Loader, LoadPlan]:
    from vllm.config import set_current_vllm_config
    from vllm_omni.diffusion.forward_context import set_forward_context

    context = set_forward_context(vllm_config=worker.vllm_config, omni_diffusion_config=worker.od_config)
    with context, set_current_vllm_config(worker.vllm_config):
        pipeline, load, planned = worker.model_runner.prepare(plan_only=plan_only)
    return pipeline, load, planned


@contextlib.contextmanager
def open_engine(repository: Repository, **config: Any) -> Iterator[tuple[Any, Callable[[str, Request, int, int], Any]]]:
    """The whole engine, whose pre- and post-processing make images. Gives its runner, and a way to generate."""
    import_worker()
    from vllm_omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    from lowvram_init.integrations.omni.runner import LowVramRunner

    others = set(LowVramRunner.live)
    if repository.hub:
        omni = Omni(repository.name, revision=repository.hub.commit, load_format=LOAD_FORMAT, **config)
    else:
        omni = Omni(str(repository.readable_folder), load_format=LOAD_FORMAT, **config)

    def generate(prompt: str, size: Request, steps: int, seed: int) -> Any:
        shape = {"width": size.width, "height": size.height, "num_frames": size.frames}
        params = OmniDiffusionSamplingParams(num_inference_steps=steps, seed=seed, **shape)
        return omni.generate(prompt, params, use_tqdm=False)[0].images

    try:
        runners = set(LowVramRunner.live) - others
        if len(runners) != 1:
            raise UnsupportedError(
                f"{repository.name} runs in several stages or processes, which verify cannot follow."
            )
        yield runners.pop(), generate
    finally:
        omni.close()
