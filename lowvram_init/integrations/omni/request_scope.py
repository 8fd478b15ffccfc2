"""What is on a served pipeline for one request: its LoRAs, and the cache of prompts."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from vllm_omni.diffusion.cache.exact_projection_cache import ExactProjectionCache
from vllm_omni.errors import OmniClientError

from lowvram_init.errors import CheckpointError, UnsupportedError
from lowvram_init.integrations.huggingface.request_loras import RequestLoras
from lowvram_init.integrations.omni import named_loras
from lowvram_init.integrations.prompt_cache import PromptCache
from lowvram_init.loading.model_loader import LoadResult
from lowvram_init.loading.planner import LoadPlan
from lowvram_init.planning.layouts import Mode
from lowvram_init.planning.options import Lora
from lowvram_init.planning.request import PhaseBytes


class RequestScope:
    """Keeps all that outlives a request true to the next one's LoRAs.

    Our cache of prompts has the LoRAs in its keys. Upstream's caches know nothing of them, and so are emptied whenever
    the LoRAs change.
    """

    def __init__(
        self, pipeline: Any, planned: LoadPlan, loaded: LoadResult, upstreams_prompts: Any, is_alone: bool
    ) -> None:
        self._pipeline, self._options, self._upstreams_prompts = pipeline, loaded.options, upstreams_prompts
        self._is_one_graph = planned.plan.mode is Mode.WHOLE and loaded.requests is not None
        self._loras = RequestLoras(planned, loaded.requests.residency if loaded.requests else None)
        self._prompts = PromptCache(loaded)
        self._is_alone = is_alone  # A rank that skipped a sharded encoder would leave the others waiting for it.
        self._selected: tuple[Hashable, Hashable] = (), None  # our LoRAs, and upstream's own

    def select(self, request: Any) -> PhaseBytes:
        """Read the LoRAs of this request, which are those of its whole batch. Gives what they take of the card."""
        try:
            self._read(named_loras.read_batch_key(request, self._options))
        except (CheckpointError, UnsupportedError) as error:
            raise OmniClientError(str(error)) from None
        params, own = request.sampling_params, request.sampling_params.lora_request
        selected = self._loras.key, own and (own.lora_int_id, own.lora_path, params.lora_scale)
        if selected != self._selected:
            self._selected = selected
            self.clear_upstreams_caches()
        return self._loras.adapters.card_bytes if self._loras.adapters else PhaseBytes()

    def _read(self, loras: tuple[Lora, ...]) -> None:
        if loras and self._is_one_graph:
            raise UnsupportedError(
                "A request's LoRA cannot enter a model that is compiled whole. Give it in the loras option, or start "
                "the server without --diffusion-compile-granularity full."
            )
        self._loras.select(loras)

    @contextlib.contextmanager
    def entered(self, encodes: bool = True) -> Iterator[None]:
        """With the selected LoRAs on the model. Enter it before any weight moves."""
        with contextlib.ExitStack() as undo:
            if encodes and self._is_alone:
                adapters = self._loras.key if self._loras.change_more_than_the_denoisers else (), self._selected[1]
                undo.enter_context(self._prompts.request(self._pipeline, adapters))
            if self._loras.adapters is not None:
                undo.enter_context(self._loras.adapters.applied())
            yield

    def forget_prompts(self) -> None:
        self._prompts.clear()
        self.clear_upstreams_caches()

    def clear_upstreams_caches(self) -> None:
        """They hold what the weights have computed, on the card."""
        if self._upstreams_prompts is not None:
            self._upstreams_prompts.clear()
        getattr(self._pipeline, "_prompt_embedding_cache", {}).clear()
        for module in self._pipeline.modules():
            for value in vars(module).values():
                if isinstance(value, ExactProjectionCache):
                    value.clear()
