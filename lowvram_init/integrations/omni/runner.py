"""The diffusion stage's model runner: upstream's, with our loader under it and our care around its requests."""

import contextlib
import dataclasses
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import Any, ClassVar

from vllm.config import LoadConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm_omni.diffusion import registry
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.diffusion.worker import diffusion_model_runner as upstream
from vllm_omni.errors import OmniClientError

from lowvram_init.checkpoint.repository import Repository
from lowvram_init.checkpoint.sources import exported
from lowvram_init.errors import BudgetError, CheckpointError, NonFiniteError, UnsupportedError
from lowvram_init.integrations import patch_points
from lowvram_init.integrations.attention import fused_attention
from lowvram_init.integrations.huggingface.components import open_checkpoints
from lowvram_init.integrations.module_state import keeps_state, own_hooks
from lowvram_init.integrations.omni import closing, distilled_lora, entry, graphs, settings
from lowvram_init.integrations.omni.build import build, move_tables
from lowvram_init.integrations.omni.linears import QuantizeLater
from lowvram_init.integrations.omni.progress import Progress
from lowvram_init.integrations.omni.request_scope import RequestScope
from lowvram_init.integrations.omni.sleep import Sleep
from lowvram_init.integrations.request_sizes import read_request
from lowvram_init.loading.cache import rebuilding_damaged_entries
from lowvram_init.loading.model_loader import Loader, LoadResult
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.loading.recompiles import raised_recompile_limit
from lowvram_init.loading.request_watch import Findings
from lowvram_init.model.kinds import Granularity, Role
from lowvram_init.model.model import Model
from lowvram_init.offload.request_runner import Job
from lowvram_init.offload.snapshot import CallSnapshot
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.quantization import Quantization
from lowvram_init.planning.request import PhaseBytes, Request
from lowvram_init.system.log import logger
from lowvram_init.system.patching import patched

_NOTHING_QUANTIZED = "auto chose no quantization: the model fits as it is."


class LowVramRunner(upstream.DiffusionModelRunner):
    """Loads through our loader, and plans the card for each request."""

    # For `lowvram verify`, whose engine hides its runner.
    live: ClassVar["weakref.WeakSet[LowVramRunner]"] = weakref.WeakSet()

    def __init__(self, vllm_config: Any, od_config: Any, device: Any) -> None:
        patch_points.check()
        settings.refuse_unsupported(od_config)
        self.options = settings.read_options(od_config)
        self._mode = settings.take_over_offloading(od_config)
        super().__init__(vllm_config=vllm_config, od_config=od_config, device=device)
        self.repository: Repository | None = None  # set it where the config's model is only a folder of links
        self.loaded: LoadResult | None = None
        self._steps: dict[str, Any] = {}  # the requests that are being run in steps
        self._is_alone = (od_config.num_gpus or 1) == 1
        self._findings: Findings = {}  # of the steps since a request last finished
        self._progress: Progress
        self._scope: RequestScope
        self._sleep: Sleep | None = None
        self.live.add(self)

    def prepare(
        self, load_format: str = "default", custom: str | None = None, plan_only: bool = False
    ) -> tuple[Any, Loader, LoadPlan]:
        """The pipeline's skeleton, its loader and its plan."""
        started, config = time.perf_counter(), self.od_config
        repository = self.repository or entry.open_repository(config)
        checkpoints = open_checkpoints(repository, self.options.components, self.options.loras, plan_only)
        graphs.turn_off(config)
        runtime = dataclasses.replace(settings.read_runtime(config, self.device, self._mode), plan_only=plan_only)

        def built(is_quantized: bool) -> tuple[Any, Any, Model]:
            config.quantization_config = QuantizeLater() if is_quantized else None
            loader = DiffusersPipelineLoader(LoadConfig(), config)
            return loader, *build(loader, checkpoints, self.options, load_format, custom)

        is_stored_so = exported.MANIFEST in repository.names() or checkpoints.has_quantized
        options = self.options
        loader, pipeline, model = built(bool(options.quantization) or is_stored_so)
        if config.quantization_config is None and checkpoints.has_quantized:  # only the tensors showed it
            loader, pipeline, model = built(is_quantized=True)
        load = Loader(distilled_lora.fuse_distilled(loader, pipeline, model), options, runtime, started)
        planned = load.plan()
        if options.quantization.automatic and not plan_only and not any(w.format for w in planned.model.weights()):
            # Built for quantizing, a DiT avoids its fused paths, and its image would not be the stock loader's.
            loader, pipeline, model = built(is_quantized=False)
            model = distilled_lora.fuse_distilled(loader, pipeline, model).with_notes(_NOTHING_QUANTIZED)
            load = Loader(model, dataclasses.replace(options, quantization=Quantization()), runtime, started)
            planned = load.plan()
        if runtime.mode is Mode.WHOLE and not planned.plan.fits_card:
            raise UnsupportedError(
                "Whole-model compilation (--diffusion-compile-granularity full) needs every weight to stay on the "
                "card, and here some must stream. Use regional, the default."
            )
        if planned.granularity is not Granularity.BLOCKS and not config.enforce_eager:
            logger.info("Whole blocks are too large to stream here, so they stream in parts, and are not compiled.")
            config.enforce_eager = True
        loader._apply_skip_softmax_calibration(pipeline)
        return pipeline, load, planned

    def load_model(
        self,
        memory_pool_context_fn: Callable[..., Any] | None = None,
        load_format: str = "default",
        custom_pipeline_name: str | None = None,
        initialize_lora: Callable[[], None] | None = None,
    ) -> None:
        if load_format == "dummy":
            return
        loader = _Loader(self)
        try:
            with patched(upstream, "DiffusersPipelineLoader", lambda *args, **kwargs: loader):
                super().load_model(None, load_format, custom_pipeline_name, initialize_lora)
            if loader.planned is None or self.loaded is None:
                raise patch_points.refusal(["the runner no longer loads through DiffusersPipelineLoader"])
        except BaseException:
            if self.loaded is not None:
                self.loaded.cap.lift()
            self.pipeline = self.loaded = None
            raise
        planned, loaded = loader.planned, self.loaded
        self._progress = Progress(self.od_config, self.pipeline, planned.model, self.device)
        self._scope = RequestScope(self.pipeline, planned, loaded, self.prompt_embed_cache, self._is_alone)
        if loaded.requests is not None and memory_pool_context_fn is not None:
            worker = getattr(memory_pool_context_fn, "__self__")  # noqa: B009
            self._sleep = Sleep(worker, loaded.requests, self._scope, self._progress)
        closing.announce(closing.lines(planned, loaded.plan) + (self._sleep.warnings() if self._sleep else []))

    def _execute_request_list(self, reqs: list[Any], **kwargs: Any) -> Any:
        if self.loaded is None or not reqs:
            return super()._execute_request_list(reqs, **kwargs)
        is_typical = not all(req.is_dummy_run() for req in reqs)

        def attempt() -> Any:
            steps = reqs[0].sampling_params.num_inference_steps
            with self._progress.following(len(reqs), steps), self._watched({}, outputs=is_typical):
                output = super(LowVramRunner, self)._execute_request_list(reqs, **kwargs)
            if all(one.result.aborted for one in output.runner_outputs):
                raise _CancelledError(output)
            return output

        self._progress.show_running(len(reqs))
        try:
            adapters = self._scope.select(reqs[0])
            with self._scope.entered(encodes=is_typical):
                return self._serve(reqs, attempt, adapters, is_typical)
        except _CancelledError as cancelled:
            logger.info("Stopped after step %s, since the client has gone.", self._progress)
            return cancelled.args[0]
        finally:
            self._progress.show_idle()

    def _serve(self, reqs: list[Any], attempt: Callable[[], Any], adapters: PhaseBytes, is_typical: bool) -> Any:
        requests = self.loaded.requests if self.loaded else None
        if requests is None:
            return attempt()
        for req in reqs:
            if req.is_dummy_run():
                self._shrink_warm_up(req.sampling_params)
        generators = [req.sampling_params.generator for req in reqs]
        snapshot = CallSnapshot(generators, self.device)

        def rewind() -> bool:
            for req, generator in zip(reqs, generators, strict=True):
                req.sampling_params.generator = generator  # None makes upstream seed a new one.
            snapshot.rewind()
            return self.cache_backend is None

        with _as_a_bad_request():
            return requests.serve(self._job(reqs, adapters, is_typical), attempt, rewind)

    def _job(self, reqs: Sequence[Any], adapters: PhaseBytes, is_typical: bool = True) -> Job:
        request = _together([self._request(req) for req in reqs])
        return Job(request, keeps_state, own_hooks, is_typical=is_typical, is_alone=self._is_alone, adapters=adapters)

    def _shrink_warm_up(self, params: Any) -> None:
        """Upstream's 512x512 would stop the start where only a smaller size was planned for, and fits."""
        planned = self.loaded.plan.request if self.loaded else None
        if planned and planned.width * planned.height < (params.width or 0) * (params.height or 0):
            params.width, params.height = planned.width, planned.height

    def execute_stepwise(self, scheduler_output: Any) -> Any:
        # A request that cannot run in steps comes back through `_execute_request_list`.
        new = {one.request_id: one.req for one in scheduler_output.scheduled_new_reqs if one.req.use_step_execution}
        self._steps |= new
        scheduled = [self._steps[name] for name in scheduler_output.scheduled_request_ids if name in self._steps]
        if self.loaded is None or not self._steps:
            return super().execute_stepwise(scheduler_output)
        requests = self.loaded.requests

        def step() -> Any:
            with self._watched(self._findings, is_over=lambda: not self._steps.keys() <= self.state_cache.keys()):
                return super(LowVramRunner, self).execute_stepwise(scheduler_output)

        try:
            if not scheduled:
                return step()
            state = self.state_cache.get(scheduled[0].request_id)
            steps = state.total_steps if state else scheduled[0].sampling_params.num_inference_steps
            self._progress.show_running(len(scheduled), state.step_index + 1 if state else 1, steps)
            adapters = self._scope.select(scheduled[0])
            with self._scope.entered(encodes=bool(new)), _as_a_bad_request():
                return (
                    requests.serve_step(self._job(list(self._steps.values()), adapters), step) if requests else step()
                )
        finally:
            self._steps = {name: req for name, req in self._steps.items() if name in self.state_cache}
            if not self._steps:
                self._findings.clear()
                if requests is not None:
                    requests.finish()
                self._progress.show_idle()

    @contextlib.contextmanager
    def _watched(
        self, findings: Findings, outputs: bool = True, is_over: Callable[[], bool] = lambda: True
    ) -> Iterator[None]:
        if self.loaded is None:
            yield
            return
        try:
            with self.loaded.watch.observing(findings, outputs), raised_recompile_limit(), fused_attention(self.device):
                yield
            if is_over():
                self.loaded.watch.judge(findings)
        except (NonFiniteError, CheckpointError) as error:
            logger.error("%s", error)
            self._scope.forget_prompts()  # or the next request with this prompt would get the bad embedding
            raise

    def _request(self, req: Any) -> Request:
        assert self.loaded is not None and self.loaded.plan.request is not None
        params, usual = req.sampling_params, self.loaded.plan.request
        prompt = req.prompt if isinstance(req.prompt, dict) else {}
        names = ("width", "height", "num_frames", "true_cfg_scale", "guidance_scale")
        arguments = {name: getattr(params, name) for name in names}
        arguments["negative_prompt"] = prompt.get("negative_prompt")
        arguments["image"] = (prompt.get("multi_modal_data") or {}).get("image")
        return read_request(arguments | {"num_images_per_prompt": params.num_outputs_per_prompt}, usual, self.pipeline)


@contextlib.contextmanager
def _as_a_bad_request() -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        raise OmniClientError(str(error), status_code=HTTPStatus.BAD_REQUEST) from None


def _together(requests: Sequence[Request]) -> Request:
    largest = max(requests, key=lambda request: (request.references, request.width * request.height * request.frames))
    return dataclasses.replace(largest, images=sum(request.images for request in requests))


class _CancelledError(Exception):
    """Carries a stopped request's output past the review of its peaks, which would be too low."""


class _Loader:
    """Takes the place of upstream's loader during one `load_model`."""

    def __init__(self, runner: LowVramRunner) -> None:
        self._runner = runner
        self.planned: LoadPlan | None = None

    def load_model(self, load_format: str, custom_pipeline_name: str | None, **placement: Any) -> Any:
        runner = self._runner

        def attempt() -> tuple[Any, LoadPlan, LoadResult]:
            pipeline, load, planned = runner.prepare(load_format or "default", custom_pipeline_name)
            return pipeline, planned, load.execute(planned)

        pipeline, planned, runner.loaded = rebuilding_damaged_entries(attempt)
        self.planned = planned
        move_tables(pipeline, runner.device)
        for module in pipeline.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, QuantizeMethodBase) and not isinstance(module, LinearBase):  # such as experts
                method.process_weights_after_loading(module)
        registry._apply_wan_vae_fastpath_if_enabled(pipeline, runner.od_config)
        for vae in (component.module for component in planned.model.components if component.role is Role.VAE):
            if hasattr(vae, "_tiled_decode_adaptive"):  # it would hide running out of memory, and change pixels
                vae._tiled_decode_adaptive = vae.tiled_decode
        return pipeline.eval()
